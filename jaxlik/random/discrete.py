"""Poisson and multinomial counts."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxlik.errors import InputError
from jaxlik.lanes import unfolded
from jaxlik.random import variates
from jaxlik.random.arguments import Shape, result_shape
from jaxlik.random.bits import Stream, stream_of
from jaxlik.random.elementwise import sample, tabulate
from jaxlik.random.rejection import REJECTED, rejection_sample, spare_word

SMALLEST_MEAN_FOR_REJECTION = 10
# Below that mean, the mass beyond this count is less than the spacing of the uniform draws.
LARGEST_INVERTED_COUNT = 46
# log(m!) - log(sqrt(2 pi m) (m / e)**m) in odd powers of 1 / m, exact to rounding for m >= SHIFT.
STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
SHIFT = 8


def poisson(
    key: ArrayLike, lam: ArrayLike, shape: Shape = None, dtype: DTypeLike | None = None
) -> Array:
    """Draw from the Poisson distribution.

    Args:
        key: A random key.
        lam: The mean. One that is negative, NaN or too large for `dtype` gives -1, or NaN if
            `dtype` is a floating type.
        shape: The shape of the result; by default that of `lam`.
        dtype: By default int64.

    Examples:
        >>> poisson(jax.random.key(0), jnp.zeros(2)).tolist()
        [0, 0]
    """
    lam = jnp.asarray(lam, float)
    return _poisson(key, lam, result_shape(shape, lam), jnp.dtype(int if dtype is None else dtype))


@partial(jax.jit, static_argnums=(2, 3))
def _poisson(key: ArrayLike, lam: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    drawn = _poisson_floats(stream_of(key), unfolded(lam), shape)
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.where(drawn <= float(jnp.iinfo(dtype).max), drawn, -1).astype(dtype)
    return drawn.astype(dtype)


def _poisson_floats(stream: Stream, lam: Array, shape: tuple[int, ...]) -> Array:
    return sample(
        _poisson_rows, stream, jnp.where((lam >= 0) & (lam < jnp.inf), lam, jnp.nan), shape
    )


def _poisson_rows(streams: Stream, means: Array, size: int) -> Array:
    """Invert for small means and reject for large ones, skipping a method that no row needs."""
    is_small = means < SMALLEST_MEAN_FOR_REJECTION

    def invert() -> Array:
        return tabulate(_invert, streams, means, size)

    def reject() -> Array:
        large = jnp.where(is_small, jnp.nan, means)
        return rejection_sample(_transformed_rejection, streams, large, size)

    def skip() -> Array:
        return jnp.zeros((len(means), size))

    small = lax.cond(is_small.any(), invert, skip)
    return jnp.where(is_small, small, lax.cond(is_small.all(), skip, reject))


def _invert(stream: Stream, column: Array, mean: Array) -> Array:
    uniform = variates.uniform(spare_word(stream, column))
    term = cumulative = jnp.exp(-mean)
    count = jnp.zeros_like(uniform)
    for k in range(1, LARGEST_INVERTED_COUNT + 1):
        count += uniform > cumulative
        term *= mean * (1 / k)
        cumulative += term
    return count


def _transformed_rejection(word: Callable[[int], Array], mean: Array) -> Array:
    """One attempt of Hörmann's (1993) PTRS, for means from 10."""
    b = 0.931 + 2.53 * jnp.sqrt(mean)
    a = -0.059 + 0.02483 * b
    u = variates.uniform(word(0)) - 0.5
    inverse_margin = 1 / (0.5 - jnp.abs(u))
    whole = jnp.floor(mean)
    k = whole + jnp.floor((2 * a * inverse_margin + b) * u + (mean - whole + 0.43))
    height = variates.uniform(word(1)) * (1.1239 + 1.1328 / (b - 3.4)) / (a * inverse_margin**2 + b)
    # The mass at k by Stirling's series at k + SHIFT, in terms that stay small for a huge mean.
    m = k + SHIFT
    inverse_mean, inverse_m = 1 / mean, 1 / m
    mass_ratio = math.prod((k + j) * inverse_mean for j in range(1, SHIFT + 1))
    deviance = m * variates.log1p((m - mean) * inverse_mean) - (m - mean)
    stirling = inverse_m * variates.polynomial(STIRLING_SERIES, inverse_m**2)
    is_above = height * jnp.sqrt(2 * math.pi * m) > mass_ratio * jnp.exp(-deviance - stirling)
    return jnp.where((k < 0) | is_above, REJECTED, k)


@jax.jit
def multinomial(key: ArrayLike, total: ArrayLike, weights: ArrayLike) -> Array:
    """Share `total` draws among cells in proportion to a vector of weights, as int64 counts.

    Independent Poisson counts are multinomial given their sum. So rounds of them, each dropped if
    it overshoots, place all but a few draws, whatever the total; those few are placed one by one.
    Weights that are negative, not finite or all zero give -1 in every cell.
    """
    weights = jnp.asarray(weights, float)
    if weights.ndim != 1 or weights.size == 0:
        raise InputError(f"weights must be a vector of cells, but has shape {weights.shape}.")
    weights = unfolded(weights)
    shares = weights / weights.sum()
    is_valid = jnp.all((weights >= 0) & jnp.isfinite(shares))
    few = max(32, len(weights) // 4)
    stream = stream_of(key)

    def add_round(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        number, left, counts = state
        mean = left - 3 * jnp.sqrt(left.astype(float))
        own = stream.branch(few + number)
        drawn = _poisson_floats(own, mean * shares, shares.shape).astype(jnp.int64)
        drawn = jnp.where(drawn.sum() <= left, drawn, 0)
        return number + 1, left - drawn.sum(), counts + drawn

    left = jnp.where(is_valid, jnp.asarray(total).astype(jnp.int64), 0)
    start = (jnp.int64(0), left, jnp.zeros(len(weights), jnp.int64))
    _, left, counts = lax.while_loop(lambda state: state[1] > few, add_round, start)
    # Integer edges cannot fall out of order, so a cell of no weight is never hit.
    edges = jnp.cumsum((shares * 2.0**62).astype(jnp.int64))
    tickets = jnp.minimum((stream.words(jnp.arange(few)) >> 2).astype(jnp.int64), edges[-1] - 1)
    cells = jnp.searchsorted(edges, tickets, side="right")
    return jnp.where(is_valid, counts.at[cells].add(jnp.arange(few) < left), -1)
