"""The logarithm of the beta function, and the regularised incomplete beta function."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlik.special import kernels, tails
from jaxlik.special.derivatives import differentiable
from jaxlik.special.elementary import as_floats, lgamma, log, log1p
from jaxlik.special.tails import reciprocal


@differentiable
def _betaln(a: Array, b: Array) -> Array:
    # One comparison orders both; `minimum` and `maximum` would average the derivatives at a tie.
    small, large = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    total = a + b
    stirling = (large - 0.5) * log1p(small / large) + small * (log(total) - 1)
    stirling += kernels.stirling_remainder(total) - kernels.stirling_remainder(large)
    use_stirling = (large >= kernels.STIRLING_FROM) & (small > 0)
    growth = jnp.where(use_stirling, stirling, lgamma(total) - lgamma(large))
    return jnp.where(use_stirling & jnp.isinf(large), -jnp.inf, lgamma(small) - growth)


@jax.jit
def betaln(a: ArrayLike, b: ArrayLike) -> Array:
    """The logarithm of the absolute value of the beta function.

    Args:
        a: The first shape.
        b: The second shape.

    Returns:
        `lgamma(a) + lgamma(b) - lgamma(a + b)`, accurate also where one shape dwarfs the other.

    Examples:
        >>> round(float(jax.grad(jax.grad(betaln))(2.0, 2.0)), 6)
        0.361111
    """
    return _betaln(*jnp.broadcast_arrays(*as_floats(a, b)))


def _nan_outside_domain(a: Array, b: Array, x: Array) -> Array:
    """A factor, so that the derivatives become NaN along with the value."""
    shapes = (a >= 0) & (b >= 0) & (a + b > 0) & (jnp.minimum(a, b) < jnp.inf)
    return jnp.where(shapes & (x >= 0) & (x <= 1), 1.0, jnp.nan)


def _log_binomial(a: Array, b: Array, x: Array, y: Array, less: int) -> Array:
    """For less = 0, log(x^a y^b (a + b)! / (a! b!)); for 1, the log of the density over a + b."""
    total, gap = a + b, b * x - a * y
    first, second, both = tails.log_poisson(
        jnp.stack([a - less, b - less, total]),
        jnp.stack([a + (1 - less), b + (1 - less), total + 1]),
        jnp.stack([total * x, total * y, total]),
        jnp.stack([less + gap, less - gap, jnp.zeros_like(gap)]),
    )
    return first + second - both


def _tail(info: np.finfo, a: Array, b: Array, x: Array) -> Array:
    """The continued fraction of DiDonato and Morris (1992), ACM TOMS 18, 360-373."""
    domain = _nan_outside_domain(a, b, x)
    at_limit = (x == 0) | (x == 1) | jnp.isinf(a + b)
    flip = (x == 1) | (x * (b + 1) > (1 - x) * (a + 1))
    a, b = jnp.where(flip, b, a), jnp.where(flip, a, b)
    x, y = jnp.where(flip, 1 - x, x), jnp.where(flip, x, 1 - x)
    total, gap = a + b, a * y - b * x

    def term(n: Array) -> tuple[Array, Array]:
        before, after = reciprocal(a + (2 * n - 1)), reciprocal(a + (2 * n + 1))
        whole = n + n * (b - n) * x * before + (a + n) * after * (gap + 1 + n * (1 + y))
        return whole, (n + 1) * (a + n) * after * ((total + n) * x * after) * ((b - (n + 1)) * x)

    slowness = x / ((total + 10) * y)
    rest = tails.continued_fraction(term, tails.depth(info, a * (b / total), gap, slowness))
    # The first level stands apart so that a factor of `a` cancels exactly.
    first = (gap + 1) * (a + 1) + total * x * ((b - 1) * x) * reciprocal(rest)
    ratio = (a + 1) * (a + 1) * reciprocal(first)
    near_side = tails.exp_or_zero(_log_binomial(a, b, x, y, 0)) * b * reciprocal(total) * ratio
    near_side = jnp.where(at_limit, 0, near_side)
    return jnp.where(flip, 1 - near_side, near_side) * domain


def _density(info: np.finfo, a: Array, b: Array, x: Array) -> Array:
    density = (a + b) * tails.exp_or_zero(_log_binomial(a, b, x, 1 - x, 1))
    near, far = jnp.where(x == 0, a, b), jnp.where(x == 0, b, a)
    distance = jnp.where(x == 0, x, 1 - x)
    # 1 / B(1, far) and 1 / B(2, far): no other shape has a finite, non-zero slope or curvature.
    scale = jnp.where(near == 2, far * (far + 1), far) * (1 - (far - 1) * distance)
    at_end = tails.power_at_zero(info, distance, near) * jnp.where(near < 1, 1, scale)
    density = jnp.where(distance == 0, at_end, density)
    return jnp.where(jnp.isinf(a + b), 0, density) * _nan_outside_domain(a, b, x)


@jax.jit
def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The regularised incomplete beta function, differentiable in all three arguments.

    Args:
        a: The first shape, at least 0.
        b: The second shape, at least 0.
        x: The upper limit of the integral, from 0 to 1.

    Returns:
        The probability that a beta variable is below `x`; NaN outside the domain. For a small upper
        tail use `betainc(b, a, 1 - x)`. The infinite slope at an end whose shape is below 1 is
        given as a huge finite number, so that a limit that does not move adds nothing to a score.

    Examples:
        >>> round(float(jax.grad(betainc)(2.0, 3.0, 0.4)), 7)
        -0.2408694
    """
    return tails.evaluate(_tail, _density, a, b, x)
