"""Choosing how to refit a model quickly, by measuring it at its centre."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlik.likelihood.function import Likelihood
from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.matrices import FLAT
from jaxlik.solvers.quick.batch import Prepared, Quick, Wanted
from jaxlik.solvers.quick.centred import Centred, Frame, Parts
from jaxlik.solvers.quick.precision import is_too_coarse
from jaxlik.solvers.quick.tables import Exposure, rows_to_tabulate, tabulate
from jaxlik.tracing.compiler import sized_jit
from jaxlik.tracing.graph import to_single

_BLOCK_ROWS = 2048
_MOST_FREE = 300


def _whitening(information: np.ndarray) -> np.ndarray | None:
    scale = np.sqrt(np.abs(np.diagonal(information))) + 1e-300
    values, vectors = np.linalg.eigh(information / scale / scale[:, None])
    return vectors / np.sqrt(values) / scale[:, None] if (values > FLAT).all() else None


def _in_blocks(column: Array, blocks: int) -> Array:
    """Split the rows into equal blocks, filling the last with copies. A constant is repeated."""
    if not column.ndim:
        return jnp.broadcast_to(column, (blocks,))
    padding = [(0, -len(column) % blocks)] + [(0, 0)] * (column.ndim - 1)
    return jnp.pad(column, padding, mode="edge").reshape(blocks, -1, *column.shape[1:])


@sized_jit
def _shared(centred: Centred, frame: Frame, columns: tuple[Array, ...]) -> tuple[Parts, Parts]:
    """The shared parts of each block, in float64 and in float32."""
    if centred.blocks == 1:
        parts = jax.tree.map(lambda x: x[None], centred.parts(frame, columns, own=False))
    else:
        split = tuple(_in_blocks(column, centred.blocks) for column in columns)
        parts = lax.map(lambda block: centred.parts(frame, block, own=False), split)
    return parts, jax.tree.map(to_single, parts)


def plan(
    problem: Problem,
    centre: np.ndarray,
    information: np.ndarray,
    varying: tuple[int, ...],
    wanted: Wanted,
    exposure: Exposure | None = None,
) -> tuple[Quick, Prepared] | None:
    """Prepare quick refits about a point, or give None if the problem does not suit them.

    Args:
        problem: Its own data must be typical of the lanes'.
        centre: A typical optimum.
        information: The information there.
        varying: The positions of the columns that differ between lanes.
        wanted: What the caller will read.
        exposure: Given only if lanes have their own weights. From each row's leverage, it gives
            that of the unit, such as a cluster, with which the row is drawn.
    """
    if len(centre) > _MOST_FREE or (basis := _whitening(information)) is None:
        return None
    if problem.has_open_loop:
        return None  # the quick path needs both forward and reverse mode
    n, columns = problem.table.n_rows, problem.table.columns
    exposure = None if varying or not len(centre) else exposure
    centred = Centred(problem.likelihood, 1, varying, single=False)
    if exposure is not None and n > 4 * _BLOCK_ROWS:
        blocks = -(-n // _BLOCK_ROWS)
        if (graph := problem.reading.for_rows(-(-n // blocks))) is not None:
            block = Likelihood(graph, problem.coordinates)
            centred = replace(centred, likelihood=block, blocks=blocks)
    frame = Frame(centre, basis, problem.anchor)
    precise, rough = _shared(centred, frame, columns)
    single, prepared = (
        replace(centred, single=True),
        Prepared(frame, problem.inputs, rough, precise),
    )
    if len(centre) and not is_too_coarse(problem, single, prepared):
        centred = single
    else:
        prepared = Prepared(frame, problem.inputs, precise)

    rows = None if exposure is None else rows_to_tabulate(problem, centred, prepared, exposure)
    if rows is not None and len(rows):
        prepared = prepared._replace(curvatures=tabulate(problem, centred, prepared, rows))
        return Quick(centred, "table", wanted), prepared
    is_guarded = rows is not None or wanted == "information"
    return Quick(centred, "identity" if is_guarded else "derivatives", wanted), prepared
