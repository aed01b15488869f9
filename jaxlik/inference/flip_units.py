"""What the sign-flip test flips: the effective score of each row or cluster under the null."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxlik.errors import InputError
from jaxlik.inference.efficient import on_users_scale
from jaxlik.inference.null import Null, tangents
from jaxlik.likelihood.function import Inputs, Likelihood
from jaxlik.likelihood.objective import FIRST_LANE
from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.matrices import invert, outer, units
from jaxlik.solvers.status import BOUNDARY, is_converged
from jaxlik.solvers.verdict import Solution
from jaxlik.tracing.compiler import jit_for

_MOST_REPEATED_ROWS = 100_000
_MOST_TANGENT_CELLS = 2**22
_CONCORDANCE = 0.98
_LEAST_F = 10


class Units(NamedTuple):
    """What is flipped: rows or clusters, in whitened coordinates.

    Attributes:
        scores: The effective scores, with shape (units, tested).
        links: Each unit's information between those and the other parameters' scores, with shape
            (units, tested, others).
        counts: How many identical units each stands for, or None.
    """

    scores: Any
    links: Any
    counts: Any


def _row_derivatives(
    likelihood: Likelihood, point: Array, inputs: Inputs, a: Array, bs: Array
) -> Any:
    """Each row's score along `a`, and its information between `a` and each of `bs`."""

    def slope(x: Array) -> Array:
        return jax.jvp(lambda x: likelihood.terms(x, inputs), (x,), (a,))[1]

    score, change = jax.linearize(slope, point)
    together = max(1, _MOST_TANGENT_CELLS // likelihood.n_terms)
    return score, -jax.lax.map(change, bs, batch_size=together).T


@lru_cache(maxsize=256)
def _compiled(likelihood: Likelihood) -> Any:
    cells = likelihood.n_terms * likelihood.coordinates.size
    return jit_for(cells)(partial(_row_derivatives, likelihood))


def _along(problem: Problem, point: np.ndarray, some: np.ndarray, basis: np.ndarray) -> Any:
    """Row scores (rows, some) and information (rows, some, basis) for columns of directions."""
    parts = [_compiled(problem.likelihood)(point, problem.inputs, a, basis.T) for a in some.T]
    return [np.stack(each, axis=1) for each in zip(*parts, strict=True)]


def _basis(null: Null, under: Solution, information: np.ndarray) -> np.ndarray:
    """On the user's scale, columns that each raise one restriction, then ones within the null."""
    from scipy.linalg import qr

    moving = ~null.problem.coordinates.held
    moves = tangents(null.problem)
    # Another parameter that lies on an edge cannot follow the score.
    pinned = under.concerned[0] & (under.status[0] == BOUNDARY)
    gradients = null.jacobian(under.theta)[0] @ moves
    kept = gradients.any(axis=0) | ~moves[pinned].any(axis=0)
    moves, gradients = moves[moving][:, kept], gradients[:, kept]
    scaled = gradients / units(moves.T @ information @ moves)
    scaled /= np.abs(scaled).max(axis=1, keepdims=True, initial=1e-300)
    rows = qr(scaled.T, mode="r", pivoting=True)[1][: null.df]
    others = np.sort(qr(scaled[rows], mode="r", pivoting=True)[1][null.df :])
    return moves @ np.linalg.inv(np.vstack([gradients[rows], np.eye(kept.sum())[others]]))


def _echoes(scores: np.ndarray, cross: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each other parameter, the multiple of the tested scores that its cross information is.

    That of a scale parameter follows the score's sign in every row, so it is all noise. Left in, it
    would make the variance shrink as the score grows. For other parameters the multiple is zero.
    """
    scaled = scores * weights[:, None] / np.maximum(weights @ scores**2, 1e-300)
    products = scaled[:, :, None] * cross
    total = products.sum(axis=(0, 1))
    is_echo = np.abs(total) > _CONCORDANCE * np.abs(products).sum(axis=(0, 1))
    return np.where(is_echo, total / scores.shape[1], 0.0)


def _without_bends(links: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The links, less the part that is a combination of the other parameters' scores.

    Writing a rate in place of its logarithm adds such a part to each row's information. It sums to
    zero but its flips do not, so the test would depend on how those parameters are written. A
    resemblance that may be chance is left in, which keeps the published test of a canonical GLM.
    """
    root, size = np.sqrt(weights)[:, None], scores.shape[1]
    flat = links.reshape(len(links), -1)
    bends = scores @ np.linalg.lstsq(root * scores, root * flat)[0]
    explained, rest = np.sum((root * bends) ** 2), np.sum((root * (flat - bends)) ** 2)
    is_bent = explained > rest and explained * (weights.sum() - size) > _LEAST_F * size * rest
    return links - bends.reshape(links.shape) if is_bent else links


def _root(matrix: np.ndarray) -> np.ndarray | None:
    """R such that R' matrix R is the identity in all directions that are not flat; else None."""
    scale = units(matrix)
    values, vectors = np.linalg.eigh(matrix / outer(scale, scale))
    kept = values > 1e-10
    return (
        None
        if (values < -1e-8).any()
        else vectors[:, kept] / np.sqrt(values[kept]) / scale[:, None]
    )


@np.errstate(all="ignore")
def _effective(null: Null, solution: Solution, under: Solution) -> Units:
    """The rows, with what the other parameters could explain taken out of their scores."""
    problem = on_users_scale(null.problem)
    moving = ~problem.coordinates.held
    point, tested, weights = under.theta[0, moving], null.df, problem.table.weights
    weights = np.ones(problem.likelihood.n_terms) if weights is None else weights
    observed = problem.objective()(point[None], FIRST_LANE).information[0]
    if not np.isfinite(observed).all():
        raise InputError("The likelihood has no derivatives under this null, so it has no score.")
    basis = _basis(null, under, observed)
    free, others = basis[:, tested:], slice(tested, None)
    scores, information = _along(problem, point, basis[:, :tested], basis)
    echoes = _echoes(scores, information[:, :, others], weights) * is_converged(solution.status)
    if echoes.any():  # a strong effect can mimic one under the null, but not at the estimate
        there = _along(problem, solution.theta[0, moving], basis[:, :tested], basis)
        echoes *= _echoes(there[0], there[1][:, :, others], weights) != 0
    cross = np.einsum("n,nqr->qr", weights, information[:, :, others] - outer(scores, echoes))
    nuisance = free.T @ observed @ free
    directions = basis[:, :tested] - free @ invert(nuisance)[0] @ cross.T
    scores, information = _along(problem, point, directions, basis)
    links = information[:, :, others] - outer(scores, echoes)

    spread = scores.T * weights @ scores
    is_lost = (
        np.diagonal(spread) <= 1e-13 * np.abs(np.diagonal(basis.T @ observed @ basis))[:tested]
    )
    by_model, by_scores = _root(directions.T @ observed @ directions), _root(spread)
    if is_lost.any() or by_scores is None or by_scores.shape[1] < tested:
        raise InputError(
            "Under this null the tested scores are zero, or are explained by the other parameters, "
            "so there is nothing to flip. Drop a redundant term, or use jl.bootstrap_test."
        )
    if by_model is None or by_model.shape[1] < tested or (root := _root(nuisance)) is None:
        # Where the likelihood curves upward it says nothing of the variance.
        by_model, root = by_scores, np.zeros((free.shape[1], 0))
    by_model = by_model * np.sign(by_model[0, 0]) if tested == 1 else by_model
    links = by_model.T @ links @ root
    if root.size:
        links = _without_bends(links, problem.row_scores(point) @ free @ root, weights)
    return Units(scores @ by_model, links, problem.table.weights)


def _independent(rows: Units, problem: Problem) -> Units:
    """Clusters as one unit each, or else a row of weight w as w units."""
    table, weights = problem.table, rows.counts
    if table.clusters is not None:
        sums = [np.zeros((table.clusters.max() + 1, *x.shape[1:])) for x in rows[:2]]
        for total, x in zip(sums, rows[:2], strict=True):
            np.add.at(total, table.clusters, x if weights is None else (x.T * weights).T)
        return Units(sums[0], sums[1], None)
    if weights is None:
        return rows
    if (fractional := np.flatnonzero(weights % 1)).size:
        raise InputError(
            "The sign-flip test flips each of the w rows that a weight w stands for, but the "
            f"weights are not whole numbers in {table.describe_rows(fractional)}. To flip each row "
            "as a whole, fit with cluster=np.arange(n)."
        )
    if weights.sum() > _MOST_REPEATED_ROWS:
        return rows
    repeated = np.repeat(np.arange(len(weights)), weights.astype(int))
    return Units(rows.scores[repeated], rows.links[repeated], None)


def units_to_flip(null: Null, solution: Solution, under: Solution) -> Units:
    """The independent units of a fit, given its `solution` and the one `under` the null."""
    return _independent(_effective(null, solution, under), null.problem)
