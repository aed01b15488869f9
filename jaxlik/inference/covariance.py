"""The covariance of the estimates, in every lane of a solution.

Here and throughout the package's inference, `inputs` are those that the lanes were fitted to, with
`PerLane` leaves where lanes differ; by default they are the problem's own.
"""

import numpy as np

from jaxlik.errors import InputError
from jaxlik.inference.directions import directions
from jaxlik.inference.scores import Clusters, clusters_of, score_products, select
from jaxlik.inputs.checks import choice
from jaxlik.likelihood.function import Inputs
from jaxlik.likelihood.problem import Problem
from jaxlik.likelihood.response import expected_information, require_expectation
from jaxlik.solvers.matrices import invert, outer, transform
from jaxlik.solvers.verdict import Solution, has_maximum, is_degenerate
from jaxlik.solvers.whitening import is_blurred, sharp_inverse

COV_TYPES = ("hessian", "expected", "opg", "sandwich")


def resolve_cov_type(problem: Problem, cov_type: str) -> str:
    """The covariance that a fit of this problem uses. One that it cannot have is refused."""
    choice("cov_type", cov_type, COV_TYPES)
    if (codes := problem.table.clusters) is not None:
        if cov_type in ("expected", "opg"):
            raise InputError(
                f"cluster implies the clustered sandwich, so it cannot go with "
                f"cov_type={cov_type!r}. Leave out one of the two."
            )
        if not codes.any():
            raise InputError("cluster has the same label in every row. It needs at least two.")
        return "sandwich"
    if cov_type == "expected":
        require_expectation(problem, "cov_type='expected'")
    if cov_type in ("opg", "sandwich"):
        problem.require_terms(f"cov_type={cov_type!r}", by_row=False)
    return cov_type


def require_trust(cov_type: str, purpose: str, remedy: str) -> None:
    """Refuse `purpose`, which rests on the likelihood being right, for a fit with a sandwich."""
    if cov_type == "sandwich":
        raise InputError(
            f"{purpose} trusts the likelihood, which a sandwich or clustered fit does not. {remedy}"
        )


def _information(
    problem: Problem, solution: Solution, cov_type: str, inputs: Inputs | None
) -> np.ndarray:
    if cov_type == "expected":
        return expected_information(problem, solution.point, inputs, strict=inputs is None)
    if cov_type == "opg":
        return score_products(problem, solution.point, inputs)
    return solution.information


@np.errstate(all="ignore")
def free_covariance(
    problem: Problem,
    solution: Solution,
    cov_type: str,
    inputs: Inputs | None = None,
    clusters: Clusters | None = None,
) -> np.ndarray:
    """The covariance of the free coordinates, with shape (lanes, free, free).

    Directions that a lane has lost are held still, so its other variances are conditional on the
    edge or the limit that it has reached. A lane with no maximum, or whose information is singular
    otherwise, is NaN. `clusters` are by default the problem's own.
    """
    size = problem.coordinates.size
    result = np.full((len(solution), size, size), np.nan)
    if not size or not (usable := has_maximum(solution)).any():
        return result
    if not usable.all():
        solution, (inputs, clusters) = solution.take(usable), select((inputs, clusters), usable)
    information = _information(problem, solution, cov_type, inputs)
    rank = np.full(len(solution), size)
    if (odd := is_degenerate(solution)).any():
        kept = directions(problem, solution.take(odd)).kept
        information = information.copy()
        information[odd], rank[odd] = transform(kept.mT, information[odd]), kept.any(axis=1).sum(1)
    cov, found = invert(information)
    blurred = np.flatnonzero(is_blurred(information, cov) & ~odd)
    if cov_type == "hessian" and len(blurred):
        objective, points = problem.objective(inputs), solution.point[blurred]
        cov[blurred] = sharp_inverse(objective, points, blurred, information[blurred])
        found[blurred] = size
    if odd.any():
        cov[odd] = transform(kept, cov[odd])
    if cov_type == "sandwich":
        groups = clusters_of(problem) if clusters is None else clusters
        cov = transform(cov, score_products(problem, solution.point, inputs, groups))
    result[usable] = np.where((found == rank)[:, None, None], cov, np.nan)
    return result


@np.errstate(all="ignore")
def covariance(problem: Problem, solution: Solution, free: np.ndarray) -> np.ndarray:
    """The covariance of theta from that of the free coordinates; NaN for the entries concerned."""
    coordinates = problem.coordinates
    if not coordinates.is_identity:
        free = transform(coordinates.jacobian(solution.point, problem.anchor), free)
    known = ~solution.concerned & has_maximum(solution)[:, None]
    return np.where(outer(known, known), free, np.nan)
