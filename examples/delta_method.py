"""The standard error of p(1 - p), by the delta method and by the bootstrap."""

import jax.numpy as jnp
import pandas as pd

import jaxlik as jl


def loglik(p, data):
    return jnp.where(data["event"], jnp.log(p), jnp.log1p(-p))


def quantities(p):
    return {"p": p, "variance": p * (1 - p)}


model = jl.Model(loglik, start=0.5, constraints=jl.unit_interval)

# Two weighted rows stand for 1,000 patients, in the bootstrap too.
fit = model.fit(pd.DataFrame({"event": [True, False], "count": [411, 589]}), weights="count")
boot = jl.bootstrap(fit, of=quantities, n_resamples=100_000, seed=0)
table = fit.table(of=quantities)[["estimate", "se"]].assign(bootstrap_se=boot.table()["se"])
print("411 deaths among 1,000", table, sep="\n")

births = model.fit({"event": jl.datasets.birthwt()["low"] == 1})
print("\n59 low birth weights among 189", births.table(of=quantities)[["estimate", "se"]], sep="\n")

jl.plot.bootstrap(boot, "variance").figure.savefig("delta_method.png")
