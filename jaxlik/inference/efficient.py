"""The score for a null's restrictions, freed of the part that nuisance parameters explain."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxlik.inference.null import Null, Restricted, tangents
from jaxlik.inference.scores import select
from jaxlik.inputs.coordinates import Coordinates
from jaxlik.likelihood.function import Inputs
from jaxlik.likelihood.problem import Problem
from jaxlik.likelihood.response import expected_information, has_expectation
from jaxlik.solvers.matrices import apply, invert, transform, units
from jaxlik.solvers.status import BOUNDARY
from jaxlik.solvers.verdict import has_maximum


class Efficient(NamedTuple):
    """The efficient score in each lane; NaN where the fit under the null has no maximum.

    Attributes:
        problem: The unrestricted problem on the user's own scale, which `points` belong to.
        projection: Takes a gradient there to its efficient part: shape (lanes, free, restrictions).
        score: Positive where the likelihood rises with a residual of the null.
        information: The score's variance, if the model is right.
    """

    problem: Problem
    points: np.ndarray
    projection: np.ndarray
    score: np.ndarray
    information: np.ndarray

    def by_row(self) -> np.ndarray:
        """Each term's unweighted efficient score on the problem's own data, in the first lane."""
        return self.problem.row_scores(self.points[0]) @ self.projection[0]


def on_users_scale(problem: Problem) -> Problem:
    """Without its constraints, whose maps would bend the observed information away from a peak."""
    old = problem.coordinates
    held = tuple(np.flatnonzero(old.held).tolist())
    return replace(problem, coordinates=Coordinates.of(old.layout, (), held))


@np.errstate(all="ignore")
def efficient_score(null: Null, restricted: Restricted, inputs: Inputs | None = None) -> Efficient:
    """The efficient score at `restricted`, by the expected information if the model has one."""
    solution, problem = restricted.solution, on_users_scale(null.problem)
    moving, usable = ~problem.coordinates.held, has_maximum(solution)
    null.residuals(solution.theta[:1])  # refuses a null that is no restriction on this problem
    points = np.where(usable[:, None], solution.theta, problem.anchor)[:, moving]
    _, score, information = problem.objective(inputs)(points, np.arange(len(points)))
    if has_expectation(problem) and usable.any():
        information[usable] = expected_information(
            problem, points[usable], select(inputs, usable), strict=inputs is None
        )

    basis = tangents(null.problem)[moving]
    basis = basis / units(transform(basis.T, information))[:, None, :]
    scaled = transform(basis.mT, information)
    slopes = null.jacobian(solution.theta)[:, :, moving] @ basis
    count = slopes.shape[1]
    # A nuisance parameter on an edge cannot follow the score, so it is held like a restriction.
    if (on_edge := solution.status == BOUNDARY).any():
        pinned = (solution.concerned & on_edge[:, None])[:, moving, None] * basis
        slopes = np.concatenate([slopes, pinned], axis=1)
    across = slopes.mT @ invert(slopes @ slopes.mT)[0]
    within = np.eye(basis.shape[2]) - across @ slopes
    nuisance = invert(transform(within, scaled) + across @ slopes)[0] @ within
    projection = basis @ (across - within @ nuisance @ scaled @ across)[:, :, :count]
    projection[~usable] = np.nan
    variance = transform(projection.mT, information)
    return Efficient(problem, points, projection, apply(projection.mT, score), variance)
