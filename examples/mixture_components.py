"""How many normal components? BIC, and a bootstrap of the likelihood ratio. Simulated data."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.scipy import stats

import jaxlik as jl

rng = np.random.default_rng(0)
y = rng.normal(np.where(rng.random(200) < 0.35, 2.8, 0.0))


def joint(params, y):
    return jnp.log(params["weight"]) + stats.norm.logpdf(y[:, None], params["mean"], params["sd"])


def normal(params, y):
    return stats.norm.logpdf(y, params["mean"], params["sd"])


def mixture(k):
    """The components share one SD, which keeps the likelihood bounded."""
    means = np.quantile(y, (np.arange(k) + 0.5) / k)
    start = {"weight": np.full(k, 1 / k), "mean": means, "sd": 1.0}
    constraints = {"weight": jl.simplex, "sd": jl.positive}
    return jl.Model(jl.mixture(joint), start, constraints=constraints, response=jl.real)


single = jl.Model(normal, {"mean": 0, "sd": 1}, constraints={"sd": jl.positive}, response=jl.real)
one, two, three = single.fit(y), mixture(2).fit(y, n_starts=4), mixture(3).fit(y, n_starts=4)
print("Simulated from two components", jl.compare(one, two, three), two, sep="\n\n")

# With one component the second mean is not identified, so the ratio is not chi-squared.
test = jl.bootstrap_test(two, one, n_resamples=199, seed=0)
print("", test, sep="\n")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
grid = np.linspace(y.min() - 1, y.max() + 1, 200)
left.hist(y, 25, density=True, color="0.8")
for k, fit in enumerate([one, two, three], start=1):
    left.plot(grid, np.exp(fit.model.loglik(fit.params, grid)), label=f"{k}: BIC {fit.bic:.1f}")
left.set(xlabel="simulated value", ylabel="density")
left.legend(title="components")
jl.plot.permutation(test, ax=right)
figure.savefig("mixture_components.png")
