"""Power curves of a binomial test and a t test, and the sample sizes that give a power of 0.95."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import jaxlik as jl


def ten_trials(key, p):
    return jax.random.bernoulli(key, p, (10,))


def binomial_test(successes):
    """The exact p-value for p = 0.2 against a larger p."""
    k = jnp.arange(11)
    return jnp.sum(jax.scipy.stats.binom.pmf(k, 10, 0.2) * (k >= successes.sum()))


def two_groups(key, n, difference=10.0):
    x, y = 15 * jax.random.normal(key, (2, n))
    return jl.Samples(x + difference, y)


def two_sample_t(samples):
    x, y = samples
    t = (x.mean() - y.mean()) / jnp.sqrt((x.var(ddof=1) + y.var(ddof=1)) / len(x))
    return jl.stats.t_cdf(-t, 2 * len(x) - 2)


def one_group(key, n):
    return 1.5 + 3 * jax.random.normal(key, (n,))


def one_sample_t(x):
    return jl.stats.t_cdf(-x.mean() / x.std(ddof=1) * jnp.sqrt(len(x)), len(x) - 1)


options = {"n_simulations": 50_000, "seed": 0}
grid = {"p": [0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]}
binomial = jl.power(ten_trials, binomial_test, grid=grid, **options)
grid = {"difference": [0.0, 2.5, 5.0, 7.5, 10.0, 12.5, 15.0], "n": [20, 50]}
student = jl.power(two_groups, two_sample_t, grid=grid, alpha=0.01, **options)
print(binomial, student, sep="\n\n")

for generate, test in [(two_groups, two_sample_t), (one_group, one_sample_t)]:
    size = jl.sample_size(generate, test, between=(20, 200), power=0.95, alpha=0.01, **options)
    print(f"\n{test.__name__}: n = {size.n} has power {size.power:.4f} ± {size.power_mcse:.4f}")

figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
jl.plot.power(binomial, ax=axes[0]).set_title("Binomial test of p = 0.2", pad=24)
jl.plot.power(student, ax=axes[1]).set_title("Two-sample t test", pad=24)
figure.savefig("power_curve.png")
