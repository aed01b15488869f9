"""Time bootstraps of statistics, by every scheme, beside `scipy.stats.bootstrap`.

SciPy gets a vectorised statistic, a NumPy Generator and the best of several batch sizes. Times are
for the whole call with a percentile interval, or with BCa in the rows that say so. jaxlik's first
call includes tracing and compiling.
"""

import argparse
import time
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxlik as jl

BATCH_ELEMENTS = (2**14, 2**17, 2**20)
SIZES = ((30, 200_000), (1_000, 9_999), (100_000, 299))
MOST_ROWS_FOR_QUADRATIC = 1_000


class Case(NamedTuple):
    statistic: Any
    data: Any
    options: Any = None
    theirs: Any = None  # SciPy's samples, statistic and `paired`
    method: str = "percentile"


def correlation(x, y, axis=-1):
    x, y = (z - z.mean(axis, keepdims=True) for z in (x, y))
    return (x * y).sum(axis) / ((x * x).sum(axis) * (y * y).sum(axis)) ** 0.5


def gap(x, y, axis=-1):
    return x.mean(axis) - y.mean(axis)


def cases(n):
    rng = np.random.default_rng(0)
    x, y = rng.exponential(size=(2, n))
    halves, rows = np.split(x, 2), np.arange(n)
    quartile = partial(np.quantile, q=0.25)
    found = {
        "mean": Case(jnp.mean, x, theirs=([x], np.mean, False)),
        "sd": Case(jnp.std, x, theirs=([x], np.std, False)),
        "correlation": Case(lambda d: correlation(*d), (x, y), theirs=([x, y], correlation, True)),
        "two samples": Case(lambda s: gap(*s), jl.Samples(*halves), theirs=(halves, gap, False)),
        "median": Case(jnp.median, x, theirs=([x], np.median, False)),
        "quartile": Case(lambda x: jnp.quantile(x, 0.25), x, theirs=([x], quartile, False)),
        "strata": Case(jnp.mean, x, {"strata": rows % 5}),
        "equal clusters": Case(jnp.mean, x, {"cluster": rows // 5}),
        "unequal clusters": Case(jnp.mean, x, {"cluster": rng.integers(0, n // 5, n)}),
        "bayesian": Case(jnp.average, x, {"kind": "bayesian"}),
        "block": Case(jnp.mean, x, {"kind": "block", "block_length": 5}),
        "stationary": Case(jnp.mean, x, {"kind": "stationary", "block_length": 5}),
        "mean, BCa": Case(jnp.mean, x, method="bca"),
    }
    if n <= MOST_ROWS_FOR_QUADRATIC:
        found["mean, BCa"] = found["mean"]._replace(method="bca")
        found["mean, studentized"] = Case(jnp.mean, x, method="studentized")
    return found


def timed(function, **options):
    start = time.perf_counter()
    function(**options)
    return time.perf_counter() - start


def compare(name, case, n, count):
    def ours():
        options = {"n_resamples": count, "seed": 0, "progress": False, **(case.options or {})}
        return jl.bootstrap(case.statistic, case.data, **options).confint(method=case.method)

    first, own = timed(ours), min(timed(ours) for _ in range(3))
    line = f"{name:18}{n:8}{count:10}{first:9.3f}{own:10.4f}"
    if case.theirs is None:
        return print(f"{line}{'-':>9}{'-':>7}")
    samples, statistic, paired = case.theirs
    peer = partial(stats.bootstrap, samples, statistic, paired=paired, method=case.method)
    theirs = min(
        timed(peer, vectorized=True, n_resamples=count, batch=batch, rng=np.random.default_rng(0))
        for batch in {max(1, elements // n) for elements in BATCH_ELEMENTS}
    )
    return print(f"{line}{theirs:9.3f}{theirs / own:7.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="run the rows with these names")
    only = parser.parse_args().only
    jl.bootstrap(jnp.sum, [1.0, 2.0], n_resamples=9).confint()  # loads pandas and starts XLA
    print(f"{'statistic':18}{'n':>8}{'resamples':>10}{'first, s':>9}{'again, s':>10}", end="")
    print(f"{'SciPy, s':>9}{'ratio':>7}")
    for n, count in SIZES:
        for name, case in cases(n).items():
            if only is None or name in only:
                compare(name, case, n, count)


if __name__ == "__main__":
    main()
