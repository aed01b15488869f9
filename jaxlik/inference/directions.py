"""Which directions the likelihood still pins down in a lane that has no ordinary maximum."""

from typing import NamedTuple

import numpy as np

from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.matrices import apply, diagonal, outer
from jaxlik.solvers.verdict import Solution

_NEGLIGIBLE = 0.1  # the curvature along a long step, below which its direction is lost
_LONG = 1e3


class Directions(NamedTuple):
    """A split of each lane's free coordinates. Columns that belong to the other part are zero.

    Attributes:
        kept: Columns that span the directions which have an ordinary variance.
        lost: Long steps that cost no likelihood: along a ridge, to an edge or to infinity.
        heading: The part of the point that is on its way to an edge or to infinity.
        wobble: A long lost step in the coordinates that have no limit.
    """

    kept: np.ndarray
    lost: np.ndarray
    heading: np.ndarray
    wobble: np.ndarray


@np.errstate(all="ignore")
def directions(problem: Problem, solution: Solution) -> Directions:
    """Split the coordinates of lanes that all have a finite supremum."""
    point, loose, size = solution.point, solution.loose, problem.coordinates.size
    moves = problem.coordinates.jacobian(point, problem.anchor) != 0
    idle = loose & (moves & np.isnan(solution.limit)[:, :, None]).any(axis=1)
    moving = loose & ~idle & (point != 0)
    error = np.minimum(np.abs(diagonal(solution.information)) ** -0.5, 1 + np.abs(point))
    reach = np.where(moving, np.abs(point), _LONG * error)

    curvature = np.nan_to_num(solution.information * outer(reach, reach))
    curvature = np.where(outer(loose, loose), curvature, 0.0)
    firm = 1 + 2 * np.abs(curvature).sum(axis=(1, 2))
    values, vectors = np.linalg.eigh(curvature + np.eye(size) * (firm[:, None] * ~loose)[:, None])
    is_lost = values < _NEGLIGIBLE
    is_lost[:, 0] |= loose.any(axis=1)
    lost = vectors * is_lost[:, None, :] * loose[:, :, None]

    def lost_part(scaled_step: np.ndarray) -> np.ndarray:
        return reach * apply(lost, apply(lost.mT, scaled_step))

    uneven = np.sqrt(np.arange(2, size + 2)) % 1 + 0.5  # so that no contrast cancels it
    return Directions(
        reach[:, :, None] * vectors * ~is_lost[:, None, :],
        reach[:, :, None] * lost,
        lost_part(moving * np.sign(point)),
        lost_part(idle * uneven),
    )
