"""Each row's share of the information, from which a resample's follows by one matrix product."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.quick.batch import Curvatures, Prepared
from jaxlik.solvers.quick.centred import Centred, Frame, Parts
from jaxlik.tracing.compiler import sized_jit

# A direction carried by rows that each hold less than this share cannot vanish from a resample.
_LEVERAGE = 0.04
_CHEAP_TRIANGLE = 80
_MOST_CELLS = 2**24

Exposure = Callable[[np.ndarray], np.ndarray]


def _between(centred: Centred, frame: Frame, shared: Parts, a: Array, b: Array) -> Array:
    """Each row's information between two directions, in one block."""

    def slope(v: Array) -> Array:
        return jax.jvp(lambda v: centred.terms(v, frame, shared), (v,), (a,))[1]

    return -jax.jvp(slope, (jnp.zeros_like(a),), (b,))[1]


@sized_jit
def _leverages(centred: Centred, frame: Frame, shared: Parts) -> Array:
    def block(shared: Parts) -> Array:
        diagonal = jax.vmap(lambda a: _between(centred, frame, shared, a, a))
        return jnp.abs(diagonal(jnp.eye(len(frame.centre), dtype=centred.dtype))).sum(axis=0)

    return lax.map(block, shared).ravel()


@sized_jit
def _tabulate(centred: Centred, frame: Frame, shared: Parts, rows: Array) -> Array:
    size = len(frame.centre)
    axes = jnp.eye(size, dtype=centred.dtype)

    def against(a: Array) -> Array:
        def block(shared: Parts) -> Array:
            return jax.vmap(partial(_between, centred, frame, shared, a), out_axes=1)(axes)

        return lax.map(block, shared).reshape(-1, size)[rows]

    first, second = np.triu_indices(size)
    return lax.map(against, axes)[first, :, second].T


def rows_to_tabulate(
    problem: Problem, centred: Centred, prepared: Prepared, exposure: Exposure
) -> np.ndarray | None:
    """All rows if that is cheap, else those of high leverage; None if even they are too many."""
    n, size = problem.table.n_rows, len(prepared.frame.centre)
    cells, rows = size * (size + 1) // 2, np.arange(n)
    if cells > _CHEAP_TRIANGLE or centred.blocks > 1:
        shares = exposure(np.asarray(_leverages(centred, prepared.frame, prepared.shared))[:n])
        count = int(np.sum(~(shares < _LEVERAGE)))
        # A power of two, so that similar data share compiled code.
        count = count and max(64, 1 << (count - 1).bit_length())
        rows = np.sort(np.argsort(-shares)[:count]) if 2 * count < n else rows
    return rows if len(rows) * cells <= _MOST_CELLS else None


def tabulate(
    problem: Problem, centred: Centred, prepared: Prepared, rows: np.ndarray
) -> Curvatures:
    """The table for these rows."""
    n, size = problem.table.n_rows, len(prepared.frame.centre)
    table = np.asarray(_tabulate(centred, prepared.frame, prepared.shared, rows))
    usual = np.ones(n) if problem.table.weights is None else problem.table.weights
    rest = np.eye(size)[np.triu_indices(size)] - usual[rows] @ table
    return Curvatures(None if len(rows) == n else rows, table, rest.astype(table.dtype))
