"""Two nested logistic regressions of low birth weight: odds ratios, profiles and a sandwich."""

import jax.numpy as jnp
import pandas as pd

import jaxlik as jl


def loglik(beta, data):
    eta = data["X"] @ beta
    return data["y"] * eta - jnp.logaddexp(0.0, eta)


births = jl.datasets.birthwt().assign(intercept=1)
births = pd.get_dummies(births, columns=["race"], drop_first=True)


def regress(columns, **options):
    X = births[["intercept", *columns]]
    model = jl.Model(loglik, start=jl.coefficients(X))
    return model.fit({"X": X, "y": births["low"]}, **options)


small = regress(["smoke"])
print(small, small.table(of=lambda beta: {"odds ratio": jnp.exp(beta[1])}), sep="\n\n")
for method in ("wald", "score", "lr"):
    print(f"\n{small.test({small.names[1]: 0.0}, method)}")

columns = ["age", "lwt", "race_2", "race_3", "smoke", "ptl", "ht", "ui"]
full = regress(columns)
table = full.table()[["estimate", "se"]].join(full.confint(method="profile"))
table["sandwich se"] = regress(columns, cov_type="sandwich").table()["se"]
print("\nThe full model, with profile limits", table, sep="\n")
print("", jl.compare(small, full, nested=True), sep="\n")

jl.plot.surface(small).figure.savefig("logistic_regression.png")
