"""GARCH(1, 1) on simulated returns with heavy tails, and a block bootstrap of the fit."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxlik as jl

returns, variance = np.empty(1500), 1.0
for day, shock in enumerate(np.random.default_rng(0).standard_t(8, 1500) * np.sqrt(6 / 8)):
    returns[day] = np.sqrt(variance) * shock
    variance = 0.05 + 0.15 * returns[day] ** 2 + 0.8 * variance


def variances(params, returns):
    def step(variance, today):
        return params["omega"] + params["alpha"] * today**2 + params["beta"] * variance, variance

    return jax.lax.scan(step, jnp.var(returns), returns)[1]


def loglik(params, returns):
    return jax.scipy.stats.norm.logpdf(returns, 0, jnp.sqrt(variances(params, returns)))


model = jl.Model(
    loglik,
    start={"omega": 0.2, "alpha": 0.1, "beta": 0.7},
    constraints={"omega": jl.positive, "alpha": jl.unit_interval, "beta": jl.unit_interval},
)
fit = model.fit(returns, cov_type="sandwich")  # the shocks are not normal
print("Simulated with omega 0.05, alpha 0.15 and beta 0.8", fit, sep="\n\n")

# Each day depends on those before it, so whole stretches of days are resampled.
boot = jl.bootstrap(fit, kind="block", block_length=75, n_resamples=499, seed=0)
print("", boot, sep="\n")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
left.plot(returns, color="0.6", linewidth=0.5)
left.plot(2 * np.sqrt(variances(fit.params, returns)), label="two fitted standard deviations")
left.set(xlabel="day", ylabel="simulated return")
left.legend()
jl.plot.bootstrap(boot, "alpha", ax=right)
figure.savefig("garch.png")
