"""Cheaper versions of special functions, for use near a known optimum.

Where one does not hold it gives NaN, and the lane goes on to the safeguarded loop.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxlik import special
from jaxlik.special import elementary, kernels

# These are finite only where the costly functions are.
FINITE_TWINS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(["softplus", "log_ndtr"], lambda x: x),
    "logaddexp": jnp.maximum,
    **dict.fromkeys(["log", "lgamma"], lambda x: jnp.where(x > 0, x, jnp.nan)),
    "log1p": lambda x: jnp.where(x > -1, x, jnp.nan),
    "xlogy": lambda x, y: jnp.where((y > 0) | (x == 0), x + y, jnp.nan),
    "xlog1py": lambda x, y: jnp.where((y > -1) | (x == 0), x + y, jnp.nan),
    "_betaln": lambda a, b: jnp.where((a > 0) & (b > 0), a + b, jnp.nan),
}


def _with_slopes(
    value: Callable[..., Array], *slopes: Callable[..., Array]
) -> Callable[..., Array]:
    """`value`, with a function of the same arguments for its derivative in each."""
    function = jax.custom_jvp(lambda *xs: value(*xs))

    def jvp(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        pairs = zip(slopes, tangents, strict=True)
        changes = [slope(*primals) * t for slope, t in pairs if not isinstance(t, SymbolicZero)]
        return function(*primals), sum(changes[1:], changes[0])

    function.defjvp(jvp, symbolic_zeros=True)
    return function


def _positive_digamma(x: Array) -> Array:
    top, bottom = kernels.digamma_shortfall(x)
    return kernels.log(x + 0.5) - jnp.where(x > 0, top, jnp.nan) / bottom


_digamma = _with_slopes(_positive_digamma, elementary.trigamma)


def _power_slope(x: Array, y: Array) -> Array:
    at_zero = jnp.where(y > 1, 0, jnp.where(y == 1, y, jnp.nan))
    return jnp.where(x == 0, at_zero, y * _power(x, y) / jnp.where(x == 0, 1, x))


_power: Callable[..., Array] = _with_slopes(
    kernels.power,
    _power_slope,
    lambda x, y: _power(x, y) * jnp.log(jnp.where(x == 0, 1, jnp.abs(x))),
)

IN_DOUBLE: dict[str, Callable[..., Array]] = {
    "_betaln": _with_slopes(
        special.betaln,
        lambda a, b: _digamma(a) - _digamma(a + b),
        lambda a, b: _digamma(b) - _digamma(a + b),
    ),
}
IN_SINGLE = IN_DOUBLE | {
    "lgamma": _with_slopes(kernels.lgamma, _digamma),
    "pow": lambda x, y: _power(*jnp.broadcast_arrays(x, y)),
}
