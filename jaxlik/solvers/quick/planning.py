"""Choosing how to refit a model quickly, by measuring it at its centre."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlik.likelihood.function import Likelihood
from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.quick.batch import Curvatures, Prepared, Quick, in_blocks
from jaxlik.solvers.quick.centred import Centred, Frame, Shared

_BLOCK_ROWS = 4096
_MOST_FREE = 300
_PROBES = 4
_SINGLE_ERROR = 1e-5  # standard errors
# A direction carried by rows that each hold less than this share cannot vanish from a resample.
_LEVERAGE = 0.04
_CHEAP_TRIANGLE = 80
_MOST_TABLE_CELLS = 2**24


def _whitening(information: np.ndarray) -> np.ndarray | None:
    scale = np.sqrt(np.abs(np.diagonal(information))) + 1e-300
    values, vectors = np.linalg.eigh(information / scale / scale[:, None])
    return vectors / np.sqrt(values) / scale[:, None] if (values > 1e-13).all() else None


@partial(jax.jit, static_argnums=(0, 1))
def _shared(centred: Centred, blocks: int, frame: Frame, columns: tuple[Array, ...]) -> Shared:
    if blocks == 1:
        return jax.tree.map(lambda x: x[None], centred.shared(frame, columns))
    split = tuple(in_blocks(column, blocks) for column in columns)
    return lax.map(lambda block: centred.shared(frame, block), split)


def _second_derivatives(quick: Quick, frame: Frame, shared: Shared, a: Array, b: Array) -> Array:
    """Each row's information between two directions, in one block."""

    def slope(v: Array) -> Array:
        return jax.jvp(lambda v: quick.centred.terms(v, frame, shared, ()), (v,), (a,))[1]

    return -jax.jvp(slope, (jnp.zeros_like(a),), (b,))[1]


def _axes(quick: Quick, size: int) -> Array:
    return jnp.eye(size, dtype=np.float32 if quick.centred.single else float)


@partial(jax.jit, static_argnums=0)
def _leverages(quick: Quick, frame: Frame, shared: Shared) -> Array:
    def block(shared: Shared) -> Array:
        diagonal = jax.vmap(lambda a: _second_derivatives(quick, frame, shared, a, a))
        return jnp.abs(diagonal(_axes(quick, len(frame.centre)))).sum(axis=0)

    return lax.map(block, shared).ravel()


@partial(jax.jit, static_argnums=0)
def _tabulate(quick: Quick, frame: Frame, shared: Shared, rows: Array) -> Array:
    size = len(frame.centre)
    axes = _axes(quick, size)

    def against(a: Array) -> Array:
        def block(shared: Shared) -> Array:
            return jax.vmap(partial(_second_derivatives, quick, frame, shared, a), out_axes=1)(axes)

        return lax.map(block, shared).reshape(-1, size)[rows]

    first, second = np.triu_indices(size)
    return lax.map(against, axes)[first, :, second].T


@partial(jax.jit, static_argnums=0)
def _probe_scores(quick: Quick, prepared: Prepared, v: Array) -> Array:
    lanes, columns = v.shape[1], prepared.inputs.columns
    varying = tuple(
        jnp.broadcast_to(columns[k], (lanes, *columns[k].shape)) for k in quick.centred.varying
    )
    weights = None
    if quick.blocks > 1 and prepared.inputs.weights is None:
        weights = jnp.ones((lanes, next(len(column) for column in columns if column.ndim)))
    return quick.scorer(prepared, varying, weights, lanes)[0](v)


def _single_is_enough(problem: Problem, quick: Quick, prepared: Prepared) -> bool:
    """Compare float32 scores with exact ones, about as far out as replicates go."""
    frame = prepared.frame
    v = 1.5 * np.random.default_rng(0).standard_normal((len(frame.centre), _PROBES), np.float32)
    exact = problem.objective()(frame.centre + v.T @ frame.basis.T, np.zeros(_PROBES, int))
    scores = exact.score @ frame.basis
    errors = np.linalg.norm(np.asarray(_probe_scores(quick, prepared, v)).T - scores, axis=1)
    # Where a probe meets far steeper slopes than the centre has, its errors are larger in step.
    steepness = np.maximum(1, np.linalg.norm(scores, axis=1) / np.linalg.norm(2 * v, axis=0))
    inside = np.isfinite(exact.value + steepness)
    allowed = _SINGLE_ERROR * (1 if quick.exact is None else 3)
    return bool(inside.any() and (errors < allowed * steepness)[inside].all())


def _curvatures(
    problem: Problem, quick: Quick, prepared: Prepared, exposure: Callable[[np.ndarray], np.ndarray]
) -> tuple[Curvatures | None, bool]:
    """The table that gives each lane's information at the centre, and whether it is complete.

    With every high-leverage row in it, a resample that has lost a direction shows as singular.
    """
    n, size = problem.table.n_rows, len(prepared.frame.centre)
    cells = size * (size + 1) // 2
    rows = np.arange(n)
    if cells > _CHEAP_TRIANGLE or quick.blocks > 1:
        shares = exposure(np.asarray(_leverages(quick, prepared.frame, prepared.shared))[:n])
        count = int(np.sum(~(shares < _LEVERAGE)))
        if not count:
            return None, True
        count = max(64, 1 << (count - 1).bit_length())  # so that similar data share compiled code
        rows = np.sort(np.argsort(-shares)[:count]) if 2 * count < n else rows
    if len(rows) * cells > _MOST_TABLE_CELLS:
        return None, False
    table = np.asarray(_tabulate(quick, prepared.frame, prepared.shared, rows))
    usual = np.ones(n) if problem.table.weights is None else problem.table.weights
    rest = np.eye(size)[np.triu_indices(size)] - usual[rows] @ table
    return Curvatures(None if len(rows) == n else rows, table, rest.astype(table.dtype)), True


def plan(
    problem: Problem,
    centre: np.ndarray,
    information: np.ndarray,
    varying: tuple[int, ...],
    *,
    exact: bool,
    exposure: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[Quick, Prepared] | None:
    """Prepare quick refits about a point, or give None if the problem does not suit them.

    Args:
        problem: Its own data must be typical of the lanes'.
        centre: A typical optimum, and `information` the information there.
        varying: The positions of the columns that differ between lanes.
        exact: Whether each lane's log-likelihood and information are wanted.
        exposure: Given only if lanes have their own weights. From each row's leverage, it gives
            that of the unit, such as a cluster, with which the row is drawn.
    """
    if len(centre) > _MOST_FREE or (basis := _whitening(information)) is None:
        return None
    n, likelihood, blocks = problem.table.n_rows, problem.likelihood, 1
    by_weights = exposure is not None and not varying and len(centre) > 0
    if by_weights and n > 2 * _BLOCK_ROWS and problem.reading.is_rowwise:
        blocks = -(-n // _BLOCK_ROWS)
        likelihood = Likelihood(problem.reading.resized(-(-n // blocks)).graph, problem.coordinates)
    frame = Frame(centre, basis, problem.anchor)
    finish: Any = problem.exact if exact or not by_weights else None
    for single in (True, False) if len(centre) else (False,):
        quick = Quick(Centred(likelihood, varying, single), blocks, finish)
        shared = _shared(quick.centred, blocks, frame, problem.table.columns)
        prepared = Prepared(frame, problem.inputs, shared, None)
        if not single or _single_is_enough(problem, quick, prepared):
            break
    if exposure is not None and by_weights:
        curvatures, is_complete = _curvatures(problem, quick, prepared, exposure)
        prepared = prepared._replace(curvatures=curvatures)
        quick = quick if is_complete else replace(quick, exact=problem.exact)
    return quick, prepared
