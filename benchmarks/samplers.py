"""Time jaxlik's samplers and order statistics beside NumPy and SciPy, in nanoseconds an element.

Each jaxlik job is one `jit(vmap(...))` over a cache-sized batch of keys, as the engine runs it on
each core. To compare one core with one core: `taskset -c 0 python benchmarks/samplers.py`.
Arguments choose the jobs whose names start with them, as in `gamma poisson`.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats
from timing import compile_for, least_seconds, timed

import jaxlik as jl
from jaxlik.lanes import tally
from jaxlik.random import indices, multinomial

SIZES = (15, 1_000, 1_000_000)
BATCH_ELEMENTS = 60_000


def jobs(lanes, n):
    """Name: (jaxlik's job for one key, the peer's job for a whole batch)."""
    rng = np.random.default_rng(0)
    size = (lanes, n)
    x = rng.normal(size=n)
    shares = rng.dirichlet(np.full(n, 5.0))
    levels = rng.uniform(size=size)
    in_first = np.arange(n) < n // 2
    contrast = np.where(in_first, 1 / in_first.sum(), -1 / (~in_first).sum())

    def sampler(ours, theirs, *parameters):
        return lambda key: ours(key, *parameters, (n,)), lambda: theirs(*parameters, size)

    def three_estimators(key):
        sample = jl.random.t(key, 3, (n,))
        return sample.mean(), jl.stats.trim_mean(sample, 0.2), jl.stats.median(sample)

    def three_estimators_by_one_sort():
        ordered = np.sort(rng.standard_t(3, size))
        return ordered.mean(1), ordered[:, n // 5 : n - n // 5].mean(1), ordered[:, n // 2]

    def tallies():
        return np.bincount((rng.integers(0, n, size) + n * np.arange(lanes)[:, None]).ravel())

    return {
        "gamma(2.5)": sampler(jl.random.gamma, rng.standard_gamma, 2.5),
        "gamma(0.3)": sampler(jl.random.gamma, rng.standard_gamma, 0.3),
        "beta(2, 3)": sampler(jl.random.beta, rng.beta, 2, 3),
        "t(3)": sampler(jl.random.t, rng.standard_t, 3),
        "poisson(0.5)": sampler(jl.random.poisson, rng.poisson, 0.5),
        "poisson(12)": sampler(jl.random.poisson, rng.poisson, 12),
        "poisson(1e6)": sampler(jl.random.poisson, rng.poisson, 1e6),
        "indices": sampler(indices, rng.choice, n),
        "counts": (lambda key: tally(indices(key, n, (n,)), n, jnp.int32), tallies),
        "multinomial(1e9)": (
            lambda key: multinomial(key, 10**9, shares),
            lambda: rng.multinomial(10**9, shares, lanes),
        ),
        "permuted contrast": (
            lambda key: jl.random.permutation(key, x) @ contrast,
            lambda: rng.permuted(np.broadcast_to(x, size), axis=1) @ contrast,
        ),
        "resampled median": (
            lambda key: jl.stats.median(jnp.asarray(x)[indices(key, n, (n,))]),
            lambda: np.median(x[rng.integers(0, n, size)], axis=1),
        ),
        "three estimators": (three_estimators, three_estimators_by_one_sort),
        "t_cdf": (
            lambda key: jl.stats.t_cdf(jax.random.uniform(key, (n,)) * 5, 7),
            lambda: stats.t.cdf(levels * 5, 7),
        ),
        "t_ppf": (
            lambda key: jl.stats.t_ppf(jax.random.uniform(key, (n,)), 7),
            lambda: stats.t.ppf(levels, 7),
        ),
    }


def main(prefixes):
    print(f"{'job':20}{'n':>9}{'jaxlik':>9}{'peer':>9}{'ratio':>7}{'compile, s':>12}")
    for n in SIZES:
        lanes = max(1, BATCH_ELEMENTS // n)
        keys = jax.random.split(jax.random.key(0, impl="threefry2x32"), lanes)
        for name, (ours, theirs) in jobs(lanes, n).items():
            if not name.startswith(prefixes):
                continue
            compiling, compiled = timed(compile_for, jax.vmap(ours), keys)
            own = least_seconds(compiled, keys) * 1e9 / (lanes * n)
            peer = least_seconds(theirs) * 1e9 / (lanes * n)
            print(f"{name:20}{n:9}{own:9.1f}{peer:9.1f}{peer / own:7.1f}{compiling:12.2f}")


if __name__ == "__main__":
    main(tuple(sys.argv[1:]) or "")
