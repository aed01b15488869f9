"""Integers that order as floats do, so that sorting and selecting meet no NaN or signed zero."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def to_ordinals(x: Array) -> Array:
    """Signed integers of the same width and in the same order as `x`, with NaN last."""
    signed = jnp.dtype(f"int{8 * x.dtype.itemsize}")
    if x.dtype == signed:
        return x
    bits = lax.bitcast_convert_type(x, signed)
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger):
        return bits ^ jnp.iinfo(signed).min
    return jnp.where(jnp.isnan(x), jnp.iinfo(signed).max, _reverse_negatives(bits))


def from_ordinals(ordinals: Array, dtype: DTypeLike) -> Array:
    """The inverse of `to_ordinals`."""
    if jnp.issubdtype(dtype, jnp.unsignedinteger):
        ordinals ^= jnp.iinfo(ordinals.dtype).min
    elif jnp.issubdtype(dtype, jnp.floating):
        ordinals = _reverse_negatives(ordinals)
    return lax.bitcast_convert_type(ordinals, dtype)


def _reverse_negatives(bits: Array) -> Array:
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
