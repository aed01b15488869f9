"""What the incomplete gamma and beta functions share.

Each is a density-like factor over a continued fraction, on the side where the fraction converges,
and one minus that on the other. The arithmetic is float64 whatever the arguments; their type sets
only the depth of the fraction.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlik.special import kernels
from jaxlik.special.derivatives import differentiable
from jaxlik.special.elementary import as_floats

# Reached only by shapes beyond 1e15, and only near their mean. The result there is NaN.
MAX_DEPTH = 1_000_000


def evaluate(tail: Callable, density: Callable, *arguments: ArrayLike) -> Array:
    """Apply `tail`, whose derivative in its last argument is `density`; each takes a `finfo`."""
    arrays = jnp.broadcast_arrays(*as_floats(*arguments))
    info = np.finfo(arrays[0].dtype)
    function = differentiable(lambda *xs: tail(info, *xs), lambda *xs: density(info, *xs))
    return function(*(x.astype(np.float64) for x in arrays)).astype(info.dtype)


@jax.custom_jvp
def reciprocal(x: Array) -> Array:
    """1 / x, with no division in its derivatives: XLA compiles a kernel for each division."""
    return 1 / x


reciprocal.defjvps(lambda dx, value, _: -(value * dx) * value)


@jax.custom_jvp
def _log_ratio(top: Array, bottom: Array, difference: Array) -> Array:
    """log(top / bottom), given top - bottom as well."""
    inverse = 1 / bottom
    return jnp.where(top < bottom / 2, jnp.log(top * inverse), jnp.log1p(difference * inverse))


@_log_ratio.defjvp
def _log_ratio_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple:
    (top, bottom, difference), (d_top, d_bottom, d_difference) = primals, tangents
    inverse = reciprocal(bottom)
    apart = d_top - top * inverse * d_bottom
    close = d_difference - difference * inverse * d_bottom
    return _log_ratio(*primals), jnp.where(top < bottom / 2, apart, close) * reciprocal(top)


@jax.custom_jvp
def log_poisson(count: Array, count_plus_one: Array, mean: Array, gap: Array) -> Array:
    """log(mean^count exp(-mean) / count!), without the cancellation of large terms.

    `count_plus_one` and `gap`, which is mean - count, come from the caller, who knows them better.
    """
    small = count < kernels.STIRLING_FROM
    log_ratio = _log_ratio(mean, jnp.where(small, 1, count), jnp.where(small, mean - 1, gap))
    stirling = gap + 0.5 * jnp.log(2 * math.pi * count) + kernels.stirling_remainder(count)
    return count * log_ratio - jnp.where(small, mean + kernels.lgamma(count_plus_one), stirling)


@log_poisson.defjvp
def _log_poisson_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple:
    (count, z, mean, gap), (d_count, _, d_mean, _) = primals, tangents
    top, bottom = kernels.digamma_shortfall(z)
    by_count = _log_ratio(mean, z + 0.5, gap - 1.5) + top * reciprocal(bottom)
    by_mean = jnp.where(count < kernels.STIRLING_FROM, count - mean, -gap) * reciprocal(mean)
    return log_poisson(*primals), by_count * d_count + by_mean * d_mean


def exp_or_zero(x: Array) -> Array:
    """exp(x), whose derivatives underflow with it however steep x is."""
    return jnp.where(x < -750, 0, jnp.exp(x))


def power_at_zero(info: np.finfo, x: Array, shape: Array) -> Array:
    """x^(shape - 1) at x = 0, with its derivative where that is finite.

    A huge number stands for infinity, so that a limit of `rate * 0` adds zero to a score, not NaN.
    """
    steep = jnp.where(shape < 1, math.sqrt(info.max), 0)
    return jnp.where(shape == 1, 1, jnp.where(shape == 2, x, steep))


def depth(info: np.finfo, variance: Array, gap: Array, slowness: Array) -> Array:
    """Terms of the fraction that are enough for it and its derivatives to converge.

    The orders of growth follow from the ratio of the roots of the fraction's recurrence; the
    constants were checked against fractions three times as deep, over wide ranges. A test of
    convergence would not do: at whole shapes the value is exact after a few terms, but its
    derivatives are not.

    Args:
        info: The precision that is wanted.
        variance: About the variance of the distribution, in the units of `gap`.
        gap: The distance from the mean.
        slowness: About 1 / x for an upper gamma tail, whose fraction is slow at small x.
    """
    digits = 5 - math.log(info.eps)
    at_mean = (0.6 * digits**2 * variance) ** (1 / 3)
    in_tail = 0.25 * digits**2 * variance / (gap * gap)
    return jnp.fmin(at_mean, in_tail) + digits**2 / 16 * slowness + 7


def continued_fraction(term: Callable[[Array], tuple[Array, Array]], needed: Array) -> Array:
    """b(1) + a(2) / (b(2) + a(3) / ...), from the bottom up; `term(n)` is b(n), a(n + 1)."""
    needed = lax.stop_gradient(needed)
    levels = jnp.ceil(jnp.max(jnp.where(needed < MAX_DEPTH, needed, 1), initial=1))

    def climb(state: tuple[Array, Array]) -> tuple[Array, Array]:
        n, below = state
        whole, top = term(n)
        return n - 1, whole + top * reciprocal(below)

    # Starting from infinity would cut the fraction off exactly, but spoil its derivatives.
    start = (levels, jnp.full_like(needed, 1e100))
    _, value = lax.while_loop(lambda state: state[0] > 0, climb, start)
    return jnp.where(needed < MAX_DEPTH, value, jnp.nan)
