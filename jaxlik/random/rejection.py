"""Rejection sampling: one attempt for every element, then more for the few that need them."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxlik.lanes import read, write
from jaxlik.random.bits import Stream
from jaxlik.random.elementwise import tabulate

REJECTED = -1.0
WORDS_PER_ATTEMPT = 3
RETRY_BLOCK = 256

# Takes a function that gives the attempt's k-th random word, and the distribution's parameter.
# Returns a draw or REJECTED. It must accept, with NaN, where the parameter is NaN.
Attempt = Callable[[Callable[[int], Array], Array], Array]


def rejection_sample(attempt: Attempt, streams: Stream, parameters: Array, size: int) -> Array:
    """Draw `size` values for each of a vector of streams, from rows of 1 or `size` parameters.

    Each element and attempt has words of its own, so no draw depends on the fate of another.
    """

    def try_once(stream: Stream, column: Array, parameter: Array, number: Array | int) -> Array:
        first = (number * size + column) * WORDS_PER_ATTEMPT
        return attempt(lambda k: stream.words(first + k), parameter)

    def retry(values: Array, stream: Stream, column: Array, parameter: Array) -> Array:
        def again(state: tuple[Array, Array]) -> tuple[Array, Array]:
            number, values = state
            fresh = try_once(stream, column, parameter, number)
            return number + 1, jnp.where(values == REJECTED, fresh, values)

        start = (jnp.int64(1), values)
        return lax.while_loop(lambda state: jnp.any(state[1] == REJECTED), again, start)[1]

    by_row = Stream(streams.seed[:, None], streams.step[:, None])
    columns = jnp.arange(size, dtype=jnp.int64)[None]
    return lax.platform_dependent(
        tabulate(partial(try_once, number=0), streams, parameters, size),
        cpu=partial(_retry_in_blocks, retry, streams, parameters),
        default=lambda values: retry(values, by_row, columns, parameters),
    )


def spare_word(stream: Stream, column: Array) -> Array:
    """A word for each element that no attempt uses: theirs count up from 0, and these down."""
    return stream.words(-2 - column)


def _retry_in_blocks(
    retry: Callable[..., Array], streams: Stream, parameters: Array, values: Array
) -> Array:
    """Gather the rejected elements of all rows into small blocks, and finish each block."""
    size, flat = values.shape[1], values.ravel()
    block = min(RETRY_BLOCK, len(flat))
    count, queue = _rejected_places(flat, padding=block)

    def finish_block(i: Array, flat: Array) -> Array:
        places = lax.dynamic_slice_in_dim(queue, i * block, block)
        is_real = i * block + jnp.arange(block) < count
        rows, columns = jnp.divmod(places, size)
        drawn = retry(
            jnp.where(is_real, REJECTED, 0.0),
            Stream(streams.seed[rows], streams.step[rows]),
            columns.astype(jnp.int64),
            parameters[rows, columns % parameters.shape[1]],
        )
        return flat.at[jnp.where(is_real, places, len(flat))].set(drawn, mode="drop")

    return lax.fori_loop(0, -(-count // block), finish_block, flat).reshape(values.shape)


def _rejected_places(values: Array, padding: int) -> tuple[Array, Array]:
    """How many values are rejected, and their places first in an array; a quick `nonzero`."""
    dtype = jnp.uint32 if len(values) + padding < 2**31 else jnp.uint64

    def note(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        count, queue = state
        return count + (read(values, i) == REJECTED), write(queue, count, i.astype(dtype))

    start = (jnp.int64(0), jnp.zeros(len(values) + padding, dtype))
    return lax.fori_loop(0, len(values), note, start, unroll=2)
