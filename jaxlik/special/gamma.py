"""The regularised incomplete gamma functions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlik.special import tails
from jaxlik.special.tails import reciprocal


def _nan_outside_domain(a: Array, x: Array) -> Array:
    """A factor, so that the derivatives become NaN along with the value."""
    return jnp.where((a >= 0) & (x >= 0) & ((a != x) | ((a > 0) & (a < jnp.inf))), 1.0, jnp.nan)


def _tail(upper: bool, info: np.finfo, a: Array, x: Array) -> Array:
    """Legendre's fraction above x = a + 1; below it, the limit of the beta function's."""
    gap = x - a
    above = gap > 1

    def term(n: Array) -> tuple[Array, Array]:
        before, after = reciprocal(a + (2 * n - 1)), reciprocal(a + (2 * n + 1))
        whole = n + n * x * before + (a + n) * after * ((2 * n + 1) - gap)
        top = (a + n) * (x * after) ** 2
        return (
            jnp.where(above, gap + (2 * n + 1), whole),
            (n + 1) * jnp.where(above, a - (n + 1), top),
        )

    needed = tails.depth(info, a, gap, jnp.where(above, 1 / x, 0))
    rest = tails.continued_fraction(term, needed)
    # The first level stands apart so that a factor of `a` cancels exactly.
    first = jnp.where(above, gap + 1, (1 - gap) * (a + 1))
    first += jnp.where(above, a - 1, x * x) * reciprocal(rest)
    ratio = jnp.where(above, a, (a + 1) * (a + 1)) * reciprocal(first)
    near_side = tails.exp_or_zero(tails.log_poisson(a, a + 1, x, gap)) * ratio
    near_side = jnp.where((x == 0) | jnp.isinf(gap), 0, near_side)
    return jnp.where(above == upper, near_side, 1 - near_side) * _nan_outside_domain(a, x)


def _slope(upper: bool, info: np.finfo, a: Array, x: Array) -> Array:
    density = tails.exp_or_zero(tails.log_poisson(a - 1, a, x, x - (a - 1)))
    density = jnp.where(x == 0, tails.power_at_zero(info, x, a) * (1 - x), density)
    density = jnp.where(jnp.isinf(x - a), 0, density) * _nan_outside_domain(a, x)
    return -density if upper else density


@jax.jit
def gammainc(a: ArrayLike, x: ArrayLike) -> Array:
    """The regularised lower incomplete gamma function, differentiable in both arguments.

    Args:
        a: The shape, at least 0.
        x: The upper limit of the integral, from 0 to infinity.

    Returns:
        The probability that a gamma variable of unit scale is below `x`; NaN outside the domain.
        The infinite slope at `x = 0` for `a < 1` is given as a huge finite number, so that a limit
        of `rate * 0` adds nothing to a score.

    Examples:
        >>> round(float(jax.grad(jax.grad(gammainc))(2.0, 1.0)), 6)
        0.205119
    """
    return tails.evaluate(partial(_tail, False), partial(_slope, False), a, x)


@jax.jit
def gammaincc(a: ArrayLike, x: ArrayLike) -> Array:
    """The regularised upper incomplete gamma function, differentiable in both arguments.

    Args:
        a: The shape, at least 0.
        x: The lower limit of the integral, from 0 to infinity.

    Returns:
        `1 - gammainc(a, x)`, accurate in relative terms far into the upper tail.
    """
    return tails.evaluate(partial(_tail, True), partial(_slope, True), a, x)
