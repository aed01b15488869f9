"""Do 95% intervals cover 95% of the time? An exponential mean, in small samples."""

import jax
import jax.numpy as jnp

import jaxlik as jl


def generate(key, n):
    return 2.0 * jax.random.exponential(key, (n,))


def loglik(mean, x):
    return -jnp.log(mean) - x / mean


model = jl.Model(loglik, start=1.0, constraints=jl.positive)
estimators = {name: jl.estimator(model, name) for name in ("wald", "sandwich", "profile")}
study = jl.study(
    generate, estimators, truth=2.0, grid={"n": [5, 15, 50]}, n_simulations=2500, seed=0
)
print(study.table()[["n", "estimator", "coverage", "coverage_mcse", "n_failed"]])

jl.plot.study(study, "coverage").figure.savefig("coverage_study.png")
