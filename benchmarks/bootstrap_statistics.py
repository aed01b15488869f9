"""Time bootstraps of statistics, by every scheme, beside `scipy.stats.bootstrap`.

    python benchmarks/bootstrap_statistics.py [job ...] [--n N ...]

SciPy gets a vectorised statistic, a NumPy Generator and the best of several batch sizes. Times are
for the whole call with a percentile interval, unless the job names another. jaxlik's first call
includes compiling whatever an earlier job has not.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from beside_scipy import BATCH_ELEMENTS, correlation, gap, main, scipy_seconds
from scipy import stats

import jaxlik as jl

SIZES = {30: 200_000, 200: 50_000, 1_000: 9_999, 100_000: 199}
MOST_ROWS_FOR_QUADRATIC = 1_000


class Case(NamedTuple):
    statistic: Any
    data: Any
    options: Any = None
    theirs: Any = None  # SciPy's samples, statistic and `paired`
    method: str = "percentile"
    count: int | None = None


def cases(n):
    rng = np.random.default_rng(0)
    x, y = rng.exponential(size=(2, n))
    halves, rows = np.split(x, 2), np.arange(n)
    quartile = partial(np.quantile, q=0.25)
    found = {
        "mean": Case(jnp.mean, x, theirs=([x], np.mean, False)),
        "sd": Case(jnp.std, x, theirs=([x], np.std, False)),
        "correlation": Case(lambda d: correlation(*d), (x, y), theirs=([x, y], correlation, True)),
        "two-samples": Case(lambda s: gap(*s), jl.Samples(*halves), theirs=(halves, gap, False)),
        "jl.stats.median": Case(jl.stats.median, x, theirs=([x], np.median, False)),
        "jnp.median": Case(jnp.median, x, theirs=([x], np.median, False)),
        "jnp.quantile": Case(lambda x: jnp.quantile(x, 0.25), x, theirs=([x], quartile, False)),
        "strata": Case(jnp.mean, x, {"strata": rows % 5}),
        "equal-clusters": Case(jnp.mean, x, {"cluster": rows // 5}),
        "unequal-clusters": Case(jnp.mean, x, {"cluster": rng.integers(0, n // 5, n)}),
        "bayesian": Case(jnp.average, x, {"kind": "bayesian"}),
        "block": Case(jnp.mean, x, {"kind": "block", "block_length": 5}),
        "stationary": Case(jnp.mean, x, {"kind": "stationary", "block_length": 5}),
        "bca": Case(jnp.mean, x, method="bca"),
    }
    if n <= MOST_ROWS_FOR_QUADRATIC:
        found["bca"] = found["mean"]._replace(method="bca")
        found["studentized"] = Case(jnp.mean, x, method="studentized", count=1_999)
    return found


def ours(case, count):
    options = {"n_resamples": count, "seed": 0, "progress": False, **(case.options or {})}
    return jl.bootstrap(case.statistic, case.data, **options).confint(method=case.method)


def theirs(case, n, count):
    samples, statistic, paired = case.theirs
    peer = partial(stats.bootstrap, samples, statistic, paired=paired, method=case.method)
    return scipy_seconds(peer, count, {max(1, elements // n) for elements in BATCH_ELEMENTS})


if __name__ == "__main__":
    main(__doc__, SIZES, cases, ours, theirs)
