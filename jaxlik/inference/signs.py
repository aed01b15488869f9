"""Signs for the units of a sign-flip test: drawn at random, or every pattern once."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.engine import replicate_key
from jaxlik.lanes import unfused
from jaxlik.random.bits import stream_of

_BITS = 32


@dataclass(frozen=True)
class Signs:
    """Gives n values of 1 or -1 for replicate `index`. Listed pattern 0 flips nothing."""

    n: int

    @staticmethod
    def of(matters: np.ndarray, limit: int) -> tuple["Signs", Any, int | None]:
        """Signs, their arrays, and the number of patterns if the limit allows listing them all.

        Args:
            matters: For each unit, whether its sign changes anything.
            limit: The most patterns to list.
        """
        if (count := int(matters.sum())) >= limit.bit_length():
            return Signs(len(matters)), None, None
        bits = np.where(matters, np.cumsum(matters) - 1, _BITS - 1).astype(np.uint32)
        return Signs(len(matters)), bits, 2**count

    def __call__(self, bits: Array | None, seed_words: Array, index: Array) -> Array:
        if bits is not None:
            flips = jnp.asarray(index).astype(jnp.uint32) >> bits
        else:
            stream = stream_of(replicate_key(seed_words, index))
            words = unfused(lambda: stream.words(jnp.arange(-(-self.n // _BITS))).astype(np.uint32))
            flips = (words[:, None] >> jnp.arange(_BITS, dtype=np.uint32)[None]).ravel()[: self.n]
        return 1 - 2 * (flips & 1).astype(jnp.int32)
