"""Time permutation tests of statistics beside `scipy.stats.permutation_test`.

SciPy gets a vectorised statistic, a NumPy Generator and the best of several batch sizes. Times are
for the whole call. jaxlik's first call includes tracing and compiling.
"""

import argparse
import time
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxlik as jl

BATCH_ELEMENTS = (2**14, 2**17, 2**20)
SIZES = ((40, 200_000), (1_000, 9_999), (100_000, 199))


class Case(NamedTuple):
    ours: Any  # the statistic, the data and the options
    theirs: Any  # the data, the statistic and the permutation type; None where SciPy has none


def gap(x, y, axis=-1):
    return x.mean(axis) - y.mean(axis)


def welch(x, y, axis=-1):
    variances = (z.var(axis, ddof=1) / z.shape[axis] for z in (x, y))
    return gap(x, y, axis) / sum(variances) ** 0.5


def between(*samples, axis=-1):
    return sum(z.shape[axis] * z.mean(axis) ** 2 for z in samples)


def correlation(x, y, axis=-1):
    x, y = (z - z.mean(axis, keepdims=True) for z in (x, y))
    return (x * y).sum(axis) / ((x * x).sum(axis) * (y * y).sum(axis)) ** 0.5


def median_gap(median, x, y, axis=-1):
    return median(x, axis=axis) - median(y, axis=axis)


def split(statistic, samples, for_scipy=None):
    ours = (lambda s: statistic(*s), jl.Samples(*samples), {})
    return Case(ours, (samples, for_scipy or statistic, "independent"))


def cases(n):
    x, y = np.random.default_rng(0).normal(size=(2, n))
    halves, table = np.split(x, 2), {"x": x, "y": y}

    def paired(d):
        return correlation(d["x"], d["y"])

    return {
        "means": split(gap, halves),
        "Welch's t": split(welch, halves),
        "medians": split(
            partial(median_gap, jl.stats.median), halves, partial(median_gap, np.median)
        ),
        "four samples": split(between, np.split(x, 4)),
        "correlation": Case(
            (paired, table, {"permute": "x"}), ([x], partial(correlation, y=y), "pairings")
        ),
        "within strata": Case((paired, table, {"permute": "x", "strata": np.arange(n) % 5}), None),
        "sign flips": Case((jnp.mean, x, {"flip": True}), ([x], np.mean, "samples")),
    }


def timed(function, *args, **options):
    start = time.perf_counter()
    result = function(*args, **options)
    return time.perf_counter() - start, result


def compare(name, case, n, count):
    statistic, data, options = case.ours
    call = partial(jl.permutation_test, statistic, data, n_resamples=count, seed=0, progress=False)
    first, test = timed(call, **options)
    own = min(timed(lambda: call(**options).pvalue)[0] for _ in range(3))
    line = f"{name:16}{n:8}{test.n_resamples:10}{first:9.3f}{own:10.4f}"
    if case.theirs is None:
        return print(f"{line}{'-':>9}{'-':>7}{test.pvalue:9.4f}")
    samples, statistic, kind = case.theirs
    peer = partial(stats.permutation_test, samples, statistic, permutation_type=kind)
    # SciPy flips signs in a Python loop over the rows, once for each batch.
    sizes = BATCH_ELEMENTS if kind != "samples" else (n * min(count, 20_000),)
    runs = [
        timed(peer, vectorized=True, n_resamples=count, batch=batch, rng=np.random.default_rng(0))
        for batch in {max(1, elements // n) for elements in sizes}
    ]
    theirs, result = min(runs, key=lambda run: run[0])
    return print(f"{line}{theirs:9.3f}{theirs / own:7.1f}{test.pvalue:9.4f}{result.pvalue:9.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the statistics whose name holds this")
    only = parser.parse_args().only
    jax.block_until_ready(jnp.zeros(1))
    print(f"{'statistic':16}{'n':>8}{'resamples':>10}{'first, s':>9}{'again, s':>10}", end="")
    print(f"{'SciPy, s':>9}{'ratio':>7}{'p':>9}{'SciPy p':>9}")
    for n, count in SIZES:
        for name, case in cases(n).items():
            if only in name:
                compare(name, case, n, count)
    for name in ("means", "sign flips"):
        if only in f"{name}, exact":
            n = 20 if name == "means" else 16
            compare(f"{name}, exact"[:16], cases(n)[name], n, 10**6)


if __name__ == "__main__":
    main()
