"""A logistic curve with its band, over grouped proportions. The patients are simulated."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit

import jaxlik as jl

rng = np.random.default_rng(1)
patients = pd.DataFrame({"age": rng.integers(20, 70, 100)})
patients["disease"] = rng.random(100) < expit(-5.3 + 0.11 * patients["age"])


def log_odds(params, age):
    return params["intercept"] + params["age"] * age


def loglik(params, data):
    eta = log_odds(params, data["age"])
    return data["disease"] * eta - jnp.logaddexp(0.0, eta)


fit = jl.Model(loglik, start={"intercept": 0.0, "age": 0.0}).fit(patients)
print("Simulated heart disease in 100 patients", fit, fit.cov, fit.test({"age": 0.0}), sep="\n\n")

# The band is made on the log odds and mapped back, so it stays between 0 and 1.
ages = np.linspace(20, 70, 51)
curve = expit(fit.table(of=lambda params: log_odds(params, ages)))
groups = patients.groupby(pd.cut(patients["age"], 8), observed=True)

figure, ax = plt.subplots(layout="constrained")
ax.fill_between(ages, curve["lower"], curve["upper"], alpha=0.2, label="pointwise 95% band")
ax.plot(ages, curve["estimate"], label="fit")
ax.scatter(*groups.mean().to_numpy().T, s=5 * groups.size(), color="0.2", label="age groups")
ax.set(xlabel="age", ylabel="proportion with disease", title="Simulated patients")
ax.legend()
figure.savefig("logistic_curve.png")
