"""Did the treatment prolong survival? A bootstrap, and an exact permutation test, on 16 mice."""

import jax.numpy as jnp
import matplotlib.pyplot as plt

import jaxlik as jl

mice = jl.datasets.mice()
treated, control = (mice.loc[mice["treated"] == group, "survival"] for group in (1, 0))


def centre(days):
    return {"mean": days.mean(), "median": jnp.median(days)}


boot = jl.bootstrap(centre, treated, n_resamples=100_000, seed=0)
print("Treated", boot, sep="\n")
print("\nControl", jl.bootstrap(centre, control, n_resamples=100_000, seed=0), sep="\n")


def difference(samples):
    x, y = samples
    return x.mean() - y.mean()


def welch(samples):
    x, y = samples
    return difference(samples) / jnp.sqrt(x.var(ddof=1) / len(x) + y.var(ddof=1) / len(y))


def test(statistic, alternative):
    """There are 11,440 ways to split the mice, so this lists them all."""
    samples = jl.Samples(treated, control)
    return jl.permutation_test(statistic, samples, alternative=alternative, n_resamples=20_000)


greater = test(difference, "greater")
print("", greater, sep="\n")
print("\nTwo-sided, doubling the smaller tail:", test(difference, "two-sided").pvalue)
print("Two-sided, by absolute value:", test(lambda s: abs(difference(s)), "greater").pvalue)
print("One-sided, by Welch's t:", test(welch, "greater").pvalue)

figure, axes = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
jl.plot.ecdf(treated, ax=axes[0])
jl.plot.bootstrap(boot, "mean", ax=axes[1])
jl.plot.permutation(greater, ax=axes[2])
figure.savefig("mice.png")
