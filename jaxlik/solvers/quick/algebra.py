"""Small matrix algebra with lanes as the last axis, so that it is vectorised across them."""

import jax
import jax.numpy as jnp
from jax import Array, lax

_LARGEST_SWEPT = 24


def total(parts: Array) -> Array:
    """The sum over the first axis, as a matrix product.

    XLA's CPU backend hands a plain sum, with all the arithmetic that feeds it, to a library that
    runs that arithmetic several times slower. The barrier stops XLA turning this back into one.
    """
    ones = lax.optimization_barrier(jnp.ones(len(parts), parts.dtype))
    return jnp.tensordot(ones, parts, 1, precision="highest")


def trace(matrices: Array) -> Array:
    size = len(matrices)
    return total(matrices.reshape(size**2, matrices.shape[-1])[:: size + 1])


def times(matrices: Array, vectors: Array) -> Array:
    """The product of symmetric matrices and vectors."""
    return total(matrices * vectors[:, None])


def invert(matrices: Array) -> Array:
    """The inverses of symmetric matrices; NaN for one that is not positive definite."""
    size = len(matrices)
    if not size:
        return matrices
    if size > _LARGEST_SWEPT:
        factors = jnp.linalg.cholesky(jnp.moveaxis(matrices, -1, 0))
        identity = jnp.broadcast_to(jnp.eye(size, dtype=matrices.dtype), factors.shape)
        return jnp.moveaxis(jax.scipy.linalg.cho_solve((factors, True), identity), 0, -1)

    # LAPACK takes too long to start on each tiny matrix.
    def sweep(k: Array, swept: Array) -> Array:
        row = lax.dynamic_index_in_dim(swept, k, keepdims=False)
        pivot = lax.dynamic_index_in_dim(row, k, keepdims=False)
        here = (jnp.arange(size) == k)[:, None]
        row = jnp.where(here, -1, row)
        cleared = jnp.where(here[:, None] | here, 0, swept)
        return cleared - row[:, None] * row * jnp.where(pivot > 0, 1 / pivot, jnp.nan)

    return -lax.fori_loop(0, size, sweep, matrices)
