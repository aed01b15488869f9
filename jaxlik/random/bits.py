"""Random bits addressed by position: SplitMix64, seeded from any JAX key.

`jax.random.bits` runs a whole block cipher for each word. SplitMix64 (Steele, Lea and Flood 2014;
Java's `SplittableRandom`) costs two multiplications and passes BigCrush. Any word can be had
without those before it, so a rejection sampler can redraw one element alone.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlik.errors import InputError

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


class Stream(NamedTuple):
    """An endless sequence of 64-bit words: the hashes of `seed + step`, `seed + 2 * step`, ..."""

    seed: Array
    step: Array

    def words(self, positions: ArrayLike) -> Array:
        """The words at these positions, counted from 0."""
        return mix(self.seed + self.step + self.step * jnp.asarray(positions).astype(jnp.uint64))

    def branch(self, number: ArrayLike) -> "Stream":
        """Another stream, seeded by the word at this position."""
        seed = self.words(number)
        return Stream(seed, jnp.broadcast_to(self.step, seed.shape))


def mix(z: Array) -> Array:
    """SplitMix64's hash, a bijection of 64-bit words."""
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)


def is_key(value: Any) -> bool:
    """Whether an array, or the description of one, holds typed JAX keys."""
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def stream_of(key: ArrayLike) -> Stream:
    """The stream of one typed or legacy key. Each has its own step, so streams do not overlap."""
    data = jax.random.key_data(key)
    if data.ndim != 1:
        raise InputError(
            f"key must be a single random key, but has shape {data.shape[:-1]}. "
            "Use jax.vmap to draw with several keys."
        )
    data = data.astype(jnp.uint64)
    seed = jnp.uint64(0)
    for first in range(0, len(data), 2):
        pair = data[first : first + 2]
        seed = mix(seed + GOLDEN_GAMMA + (pair[0] << 32 | pair[-1]))
    step = mix(seed + GOLDEN_GAMMA) | 1
    # Steps with long runs of equal bits hash poorly; the repair is SplittableRandom's.
    is_weak = lax.population_count(step ^ (step >> 1)) < 24
    step = jnp.where(is_weak, step ^ np.uint64(0xAAAAAAAAAAAAAAAA), step)
    # This reduction changes nothing, but stops XLA from repeating the seeding for every word.
    return Stream(*jnp.tile(jnp.stack([seed, step]), (2, 1)).max(axis=0))


def below(words: Array, n: ArrayLike) -> Array:
    """floor(n * words / 2**64) as int32: uniform on range(n), to a relative n / 2**64."""
    n = jnp.asarray(n).astype(jnp.uint32).astype(jnp.uint64)
    return (((words >> 32) * n + ((words & 0xFFFFFFFF) * n >> 32)) >> 32).astype(jnp.int32)
