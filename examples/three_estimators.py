"""A simulation study: the mean, trimmed mean and median of 15 values with heavy tails."""

import jax
import jax.numpy as jnp

import jaxlik as jl


def generate(key, df):
    return 1 + jax.random.t(key, df, (15,))


def mean(x):
    se = x.std(ddof=1) / jnp.sqrt(len(x))
    margin = jl.stats.t_ppf(0.975, len(x) - 1) * se
    return jl.Estimate(x.mean(), se=se, lower=x.mean() - margin, upper=x.mean() + margin)


estimators = {"mean": mean, "trimmed": lambda x: jl.stats.trim_mean(x, 0.2), "median": jnp.median}
grid = {"df": [3.0, 5.0, 10.0, 30.0]}
study = jl.study(generate, estimators, truth=1.0, grid=grid, n_simulations=200_000, seed=0)
print(study)

jl.plot.study(study, "relative_efficiency").figure.savefig("three_estimators.png")
