"""Sorting on a CPU: a bitonic network across lanes for short rows, a radix sort for long ones."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlik.lanes import over_lanes, pick, read, tally, write
from jaxlik.stats.ordering import from_ordinals, to_ordinals

LONGEST_FOR_NETWORK = 256
# With this many rows the network is vectorised across them, and stays ahead for longer.
MANY_ROWS = 16
LONGEST_FOR_NETWORK_ON_MANY_ROWS = 1024
DIGIT_BITS = 8


@partial(jax.jit, static_argnames="axis")
def sort(x: ArrayLike, axis: int = -1) -> Array:
    """`jnp.sort(x, axis)`, except that -0.0 always comes before 0.0."""
    x = jnp.asarray(x)
    is_real = jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)
    if not is_real or x.dtype.itemsize < 4 or x.size < 2:
        return jnp.sort(x, axis)
    return jnp.moveaxis(_sort_last(jnp.moveaxis(x, axis, -1)), -1, axis)


@jax.custom_jvp
def _sort_last(x: Array) -> Array:
    rows = to_ordinals(x).reshape(-1, x.shape[-1])
    return from_ordinals(_sort_rows(rows), x.dtype).reshape(x.shape)


@_sort_last.defjvp
def _sort_last_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return jax.jvp(jnp.sort, primals, tangents)


@over_lanes
def _sort_rows(rows: Array) -> Array:
    longest = LONGEST_FOR_NETWORK if len(rows) < MANY_ROWS else LONGEST_FOR_NETWORK_ON_MANY_ROWS
    on_cpu = _network_sort if rows.shape[1] <= longest else _radix_sort
    return lax.platform_dependent(rows, cpu=on_cpu, default=jnp.sort)


def _network_sort(rows: Array) -> Array:
    """Loop over the stages of the network, since unrolled they take long to compile."""
    n = rows.shape[1]
    places = np.arange(n, dtype=np.int32)
    masks = []
    for level in range((n - 1).bit_length()):
        masks += [(2 << level) - 1, *(1 << bit for bit in reversed(range(level)))]
    partners = places ^ np.array(masks, np.int32)[:, None]
    partners = np.where(partners < n, partners, places)

    def exchange(columns: Array, partner: Array) -> tuple[Array, None]:
        other = pick(columns, partner)
        return jnp.where((other < columns) == (places < partner)[:, None], other, columns), None

    return lax.scan(exchange, rows.T, jnp.asarray(partners))[0].T


def _radix_sort(rows: Array) -> Array:
    """Sort stably by each digit in turn, the least significant first."""
    count, n = rows.shape
    radix = 1 << DIGIT_BITS
    first_bucket = radix * jnp.arange(count, dtype=jnp.int32)[:, None]
    sign = jnp.iinfo(rows.dtype).min

    def sort_by_digit(values: Array, shift: Array) -> tuple[Array, None]:
        digits = ((values.reshape(count, n) ^ sign) >> shift).astype(jnp.int32) & (radix - 1)
        buckets = (first_bucket + digits).ravel()
        sizes = tally(buckets, count * radix, jnp.int32)
        return _distribute(values, buckets, _starts(sizes)), None

    shifts = jnp.arange(0, 8 * rows.dtype.itemsize, DIGIT_BITS, dtype=rows.dtype)
    return lax.scan(sort_by_digit, rows.ravel(), shifts)[0].reshape(count, n)


def _starts(sizes: Array) -> Array:
    """The sum of the sizes before each; a scalar loop is quicker than XLA's `cumsum`."""
    return lax.scan(lambda total, size: (total + size, total), jnp.int32(0), sizes)[1]


def _distribute(values: Array, buckets: Array, starts: Array) -> Array:
    """Move each value to the next free place of its bucket."""

    def move(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        ends, moved = state
        bucket = read(buckets, i)
        # Reading the place back after the update spares XLA a copy of `ends` at every step.
        ends = write(ends, bucket, read(ends, bucket) + 1)
        return ends, write(moved, read(ends, bucket) - 1, read(values, i))

    return lax.fori_loop(0, len(values), move, (starts, jnp.empty_like(values)))[1]
