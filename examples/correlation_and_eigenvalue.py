"""Bootstraps of a correlation and of the first principal component's share. Simulated data."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxlik as jl

rng = np.random.default_rng(3)
schools = pd.DataFrame(rng.multivariate_normal([0, 0], [[1, 0.78], [0.78, 1]], 15))
schools.columns = ["admission_test", "grades"]
marks = 50 + 11 * rng.normal(size=(88, 1)) + 10 * rng.normal(size=(88, 5))


def correlation(data):
    return {"correlation": jnp.corrcoef(data["admission_test"], data["grades"])[0, 1]}


def share(marks):
    variances = jnp.linalg.eigvalsh(jnp.cov(marks, rowvar=False))
    return {"share": variances[-1] / variances.sum()}


figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
analyses = [("15 simulated schools", correlation, schools), ("88 simulated students", share, marks)]
for (title, statistic, data), ax in zip(analyses, axes, strict=True):
    boot = jl.bootstrap(statistic, data, n_resamples=40_000, seed=0)
    intervals = {name: boot.confint(method=name).iloc[0] for name in ("percentile", "bca", "basic")}
    print(title, boot, pd.DataFrame(intervals).T, "", sep="\n")
    jl.plot.bootstrap(boot, ax=ax).set_title(title)
figure.savefig("correlation_and_eigenvalue.png")
