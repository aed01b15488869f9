"""One small analysis through each public function. Each gives a row for each replicate.

`shift` changes the data a little, and `bend` the model. The first analysis has a stored checkpoint.
"""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxlik as jl

COUNT = 120
X = np.linspace(-1.0, 1.0, 12)
Y = np.array([0, 0, 0, 1, 0, 0, 1, 0, 1, 1, 1, 1.0])  # some resamples are separated


def logistic(bend):
    def loglik(params, data):
        eta = params["a"] + bend * params["b"] * data["x"]
        return data["y"] * eta - jnp.logaddexp(0.0, eta)

    return jl.Model(loglik, {"a": 0.0, "b": 0.0})


def exponential(bend):
    return jl.Model(lambda rate, d: rate - jnp.exp(rate) * bend * d["t"], 0.0)


def waits(key, scale):
    return {"t": scale * jax.random.exponential(key, X.shape)}


def fit_bootstrap(count, shift=0.0, bend=1.0, **options):
    fit = logistic(bend).fit({"x": X + shift, "y": Y})
    result = jl.bootstrap(fit, n_resamples=count, **options)
    return result.replicates.assign(status=result.status.astype(str))


def statistic_bootstrap(count, shift=0.0, bend=1.0, **options):
    return jl.bootstrap(
        lambda x: bend * x.std(), X + shift, n_resamples=count, **options
    ).replicates


def permutation(count, shift=0.0, bend=1.0, **options):
    def product(data):
        return bend * data["x"] @ data["y"]

    data = {"x": X + shift, "y": Y}
    return jl.permutation_test(product, data, permute="y", n_resamples=count, **options).replicates


def study(count, shift=0.0, bend=1.0, **options):
    estimators = {"model": exponential(bend), "plain": lambda d: -jnp.log(d["t"].mean())}
    grid = {"scale": [1.0 + 10**6 * shift]}
    result = jl.study(waits, estimators, truth=0.0, grid=grid, n_simulations=count, **options)
    return result.replicates


def power(count, shift=0.0, bend=1.0, **options):
    def test(data):
        return jnp.exp(-bend * len(X) * data["t"].min())

    grid = {"scale": [1.0, 2.0 + 10**6 * shift]}
    found = jl.power(waits, test, grid=grid, n_simulations=count, **options).replicates
    return found.set_index(found.groupby("scale").cumcount()).sort_index(kind="stable")


def many(count, shift=0.0, bend=1.0, seed=None, **options):
    times = np.random.default_rng(0).exponential(size=(count, len(X)))
    times[-1] += shift
    return exponential(bend).fit_many({"t": times}, each="t", **options).table()


ANALYSES = {
    name: partial(analysis, seed=1, batch_size=16, progress=False)
    for name, analysis in {
        "bootstrap of a fit": fit_bootstrap,
        "bootstrap of a statistic": statistic_bootstrap,
        "permutation test": permutation,
        "study": study,
        "power": power,
        "fit_many": many,
    }.items()
}


@cache
def undisturbed(name):
    return ANALYSES[name](COUNT)


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found, expected, check_exact=True)


def assert_alike(found, expected):
    """Equal within the solver's tolerance, for estimates whose standard errors are near 1."""
    pd.testing.assert_frame_equal(found, expected, rtol=1e-4, atol=1e-4)
