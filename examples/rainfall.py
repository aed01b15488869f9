"""A gamma distribution for the rain in 227 storms, from the moment estimates. Simulated data."""

import matplotlib.pyplot as plt
import numpy as np
from jax.scipy import stats

import jaxlik as jl

inches = np.random.default_rng(0).gamma(shape=0.44, scale=1 / 1.96, size=227)


def loglik(params, x):
    return stats.gamma.logpdf(x, params["shape"], scale=1 / params["rate"])


def moments(x):
    return {"shape": x.mean() ** 2 / x.var(), "rate": x.mean() / x.var()}


fit = jl.Model(loglik, start=moments, response=jl.positive).fit(inches)
print("Simulated storms, with shape 0.44 and rate 1.96", fit, fit.history, fit.cov, sep="\n\n")
print("\nProfile intervals", fit.confint(method="profile"), sep="\n")
boot = jl.bootstrap(fit, kind="parametric", n_resamples=2000, seed=0)
print("", boot, sep="\n")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
jl.plot.surface(fit, ax=left)
jl.plot.bootstrap(boot, "shape", ax=right)
figure.savefig("rainfall.png")
