"""Uniform indices, by integer arithmetic that is the same on every device."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlik.errors import InputError
from jaxlik.lanes import unfused
from jaxlik.random.bits import below, stream_of

LARGEST_RANGE = 2**31 - 1
# Up to here 32 bits a draw keep each probability within a relative 2**-17 of 1 / n.
LARGEST_HALF_WORD_RANGE = 2**15
# Up to here the same holds of two draws together, taken as the first two base-n digits of a word.
LARGEST_SHARED_WORD_RANGE = 2**23


def indices(
    key: ArrayLike, n: ArrayLike, shape: Sequence[int], *, bound: int | None = None
) -> Array:
    """Draw int32 values uniformly from `range(n)`.

    Args:
        key: A random key.
        n: An integer, or an array of them that broadcasts to `shape`. Where it is 0, so is the
            draw.
        shape: The shape of the result.
        bound: An upper bound on an `n` that is a JAX array. A small one halves the bits used, and
            so changes the draws.

    Raises:
        InputError: If `n` does not fit an int32.
    """
    if bound is None:
        bound = LARGEST_RANGE if isinstance(n, Array) else int(np.max(n, initial=0))
    if not 0 <= bound <= LARGEST_RANGE:
        raise InputError(f"Indices can be drawn from at most {LARGEST_RANGE} rows, not {bound}.")
    size = math.prod(shape)
    half = (size + 1) // 2
    n = jnp.broadcast_to(jnp.asarray(n).astype(jnp.uint32), shape).ravel()
    stream = stream_of(key)
    positions = jnp.arange(half, dtype=jnp.uint64)
    if bound > LARGEST_SHARED_WORD_RANGE:
        first, second = stream.words(positions), stream.words(positions + half)
    else:
        words = unfused(lambda: stream.words(positions))  # or each half would hash it again
        if bound > LARGEST_HALF_WORD_RANGE:
            first, second = words, words * n[:half].clip(1)
        elif size % 2 == 0:  # read in place, the halves need no pass of their own
            cut = jax.lax.bitcast_convert_type(words, jnp.uint32).ravel()
            return below(cut.astype(jnp.uint64) << 32, n).reshape(shape)
        else:
            first, second = words >> 32 << 32, words << 32
    # Joining halves also keeps the hash out of a later gather, where it would not be vectorised.
    halves = [below(first, n[:half]), below(second[: size - half], n[half:])]
    return jnp.concatenate(halves).reshape(shape)
