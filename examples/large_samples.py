"""The law of large numbers and the central limit theorem, by simulating exponential means."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

import jaxlik as jl


def generate(key, n):
    return jax.random.exponential(key, (n,))


sizes = [2, 10, 50, 500]
grid = {"n": sizes}
study = jl.study(generate, {"mean": jnp.mean}, truth=1.0, grid=grid, n_simulations=20_000, seed=0)
print(study.table()[["n", "mean", "emp_se"]].assign(theory=1 / np.sqrt(sizes)))

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
count = np.arange(1, 501)
for i in range(-30, 0):  # the last data sets are those of the last scenario
    left.plot(count, np.cumsum(study.sample(i)) / count, color="C0", alpha=0.3, linewidth=0.8)
left.axhline(1, color="black")
left.set(xlabel="n", ylabel="running mean", ylim=(0, 2), title="Law of large numbers")

z = np.linspace(-4, 4, 49)
for n, means in study.replicates.groupby("n")["mean"]:
    right.hist(np.sqrt(n) * (means - 1), z, density=True, histtype="step", label=f"n = {n}")
right.plot(z, stats.norm.pdf(z), color="black", label="normal")
right.set(xlabel="standardised mean", ylabel="density", title="Central limit theorem")
right.legend()
figure.savefig("large_samples.png")
