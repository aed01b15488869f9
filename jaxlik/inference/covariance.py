"""The covariance of the estimates."""

import numpy as np

from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.quadratic import FLAT
from jaxlik.solvers.status import UNIDENTIFIED
from jaxlik.solvers.verdict import Solution

COV_TYPES = ("hessian", "expected", "opg", "sandwich")


def invert(information: np.ndarray) -> np.ndarray:
    """The inverse, over any leading axes, in which flat directions are left out."""
    scale = np.sqrt(np.abs(np.diagonal(information, axis1=-2, axis2=-1)))
    scale = np.where(scale > 1e-150, scale, 1.0)
    scales = scale[..., :, None] * scale[..., None, :]
    values, vectors = np.linalg.eigh(np.nan_to_num(information / scales))
    inverse = np.divide(1, values, out=np.zeros_like(values), where=np.abs(values) > FLAT)
    return (vectors * inverse[..., None, :]) @ np.swapaxes(vectors, -1, -2) / scales


def covariance(problem: Problem, solution: Solution, cov_type: str) -> np.ndarray:
    """The covariance of theta in each lane; NaN where the verdict leaves no standard error."""
    jacobian = problem.coordinates.jacobian(solution.point, problem.anchor)
    cov = jacobian @ invert(solution.information) @ np.swapaxes(jacobian, -1, -2)
    unknown = solution.concerned | np.isnan(solution.supremum)[:, None]
    unknown |= (solution.status > UNIDENTIFIED)[:, None]
    return np.where(unknown[:, :, None] | unknown[:, None, :], np.nan, cov)
