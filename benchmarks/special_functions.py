"""Time jaxlik's elementary functions and their derivatives against JAX's.

Run on one core: `taskset -c 0 python benchmarks/special_functions.py [NAME ...]`.
"""

import sys

import jax
import jax.numpy as jnp
import jax.scipy.special as jsp
import numpy as np
from timing import compile_for, least_seconds, timed

from jaxlik.special import elementary

SHAPE = (200, 500)
REAL, POSITIVE = (-5, 5), (0.1, 20)
CASES = {
    "softplus": (jax.nn.softplus, elementary.softplus, REAL),
    "sigmoid": (jax.nn.sigmoid, elementary.sigmoid, REAL),
    "logaddexp": (lambda x: jnp.logaddexp(x, -x), lambda x: elementary.logaddexp(x, -x), REAL),
    "exp": (jnp.exp, elementary.exp, REAL),
    "power": (lambda x: x ** (x / 7), lambda x: elementary.power(x, x / 7), POSITIVE),
    "log": (jnp.log, elementary.log, POSITIVE),
    "log1p": (jnp.log1p, elementary.log1p, POSITIVE),
    "lgamma": (jsp.gammaln, elementary.lgamma, POSITIVE),
    "log_ndtr": (jsp.log_ndtr, elementary.log_ndtr, REAL),
    "erf": (jsp.erf, elementary.erf, REAL),
}


def derivative(function):
    return jax.grad(lambda x: function(x).sum())


def measure(function, x):
    """Milliseconds to compile, and the best nanoseconds an element."""
    compiling, compiled = timed(compile_for, function, x)
    return 1e3 * compiling, 1e9 * least_seconds(compiled, x, repeats=15) / x.size


def main(names):
    print(f"{'':26}{'ns an element':>16}{'ms to compile':>16}")
    print(f"{'function':10}{'type':9}{'order':7}" + f"{'JAX':>8}{'jaxlik':>8}" * 2)
    for name in names:
        for dtype in ("float32", "float64"):
            *pair, limits = CASES[name]
            x = jnp.asarray(np.random.default_rng(0).uniform(*limits, SHAPE), dtype)
            for order in range(3):
                (their_ms, their_ns), (our_ms, our_ns) = (measure(f, x) for f in pair)
                figures = f"{their_ns:8.2f}{our_ns:8.2f}{their_ms:8.0f}{our_ms:8.0f}"
                print(f"{name:10}{dtype:9}{order:<7}{figures}")
                pair = [derivative(f) for f in pair]


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
