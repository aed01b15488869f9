"""Time permutation tests of statistics beside `scipy.stats.permutation_test`.

    python benchmarks/permutation_tests.py [job ...] [--n N ...]

SciPy gets a vectorised statistic, a NumPy Generator and the best of several batch sizes. Times are
for the whole call. jaxlik's first call includes compiling. At n = 20 the tests are exact.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from beside_scipy import BATCH_ELEMENTS, correlation, gap, main, scipy_seconds
from scipy import stats

import jaxlik as jl

EXACT = 20
SIZES = {EXACT: math.comb(20, 10), 40: 50_000, 1_000: 9_999, 100_000: 99}


class Case(NamedTuple):
    ours: Any  # the statistic, the data and the options
    theirs: Any  # the data, the statistic and the permutation type; None where SciPy has none
    count: int | None = None


def welch(x, y, axis=-1):
    variances = (z.var(axis, ddof=1) / z.shape[axis] for z in (x, y))
    return gap(x, y, axis) / sum(variances) ** 0.5


def between(*samples, axis=-1):
    return sum(z.shape[axis] * z.mean(axis) ** 2 for z in samples)


def median_gap(median, x, y, axis=-1):
    return median(x, axis=axis) - median(y, axis=axis)


def split(statistic, samples, for_scipy=None):
    ours = (lambda s: statistic(*s), jl.Samples(*samples), {})
    return Case(ours, (samples, for_scipy or statistic, "independent"))


def paired(d):
    return correlation(d["x"], d["y"])


def cases(n):
    x, y = np.random.default_rng(0).normal(size=(2, n))
    halves, table = np.split(x, 2), {"x": x, "y": y}
    if n == EXACT:
        return {"means": split(gap, halves)}
    return {
        "means": split(gap, halves),
        "welch": split(welch, halves),
        "medians": split(partial(median_gap, jnp.median), halves, partial(median_gap, np.median)),
        "four-samples": split(between, np.split(x, 4)),
        "correlation": Case(
            (paired, table, {"permute": "x"}), ([x], partial(correlation, y=y), "pairings")
        ),
        "strata": Case((paired, table, {"permute": "x", "strata": np.arange(n) % 5}), None),
        "sign-flips": Case((jnp.mean, x, {"flip": True}), ([x], np.mean, "samples")),
    }


def ours(case, count):
    statistic, data, options = case.ours
    options = {"n_resamples": count, "seed": 0, "progress": False, **options}
    return jl.permutation_test(statistic, data, **options).pvalue


def theirs(case, n, count):
    samples, statistic, kind = case.theirs
    peer = partial(stats.permutation_test, samples, statistic, permutation_type=kind)
    if kind == "samples":  # SciPy flips signs in a Python loop over the rows, once for each batch
        return scipy_seconds(peer, count, [min(count, 20_000)])
    return scipy_seconds(peer, count, {max(1, elements // n) for elements in BATCH_ELEMENTS})


if __name__ == "__main__":
    main(__doc__, SIZES, cases, ours, theirs)
