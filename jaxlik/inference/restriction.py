"""The null that a function of the parameters is zero, and fitting under such a restriction."""

from dataclasses import dataclass

import numpy as np

from jaxlik.inference.delta import gradients
from jaxlik.inference.derived import Derived
from jaxlik.inference.null import Null, Restricted, tangents
from jaxlik.inference.penalty import STIFFNESS, Gauge, Pull, footholds, spreads
from jaxlik.likelihood.function import Inputs
from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.matrices import dot, outer, transform
from jaxlik.solvers.status import BOUNDARY, CONVERGED, STALLED, UNIDENTIFIED
from jaxlik.solvers.verdict import Solution, has_maximum

_ROUNDS = 30
_MET = 1e-7  # in standard errors
_FLAT = 1e-5  # a change in the log-likelihood, over a step as long as the point itself


def independent_restrictions(problem: Problem, jacobians: np.ndarray) -> int:
    """The highest rank of these Jacobians in theta, along the moves that are allowed."""
    jacobians, basis = np.nan_to_num(jacobians, posinf=0.0, neginf=0.0), tangents(problem)
    slopes = jacobians @ basis
    slopes[np.abs(slopes) < 1e-12 * (np.abs(jacobians) @ np.abs(basis))] = 0.0
    for axis in (2, 1, 2):
        slopes /= np.abs(slopes).max(axis=axis, keepdims=True, initial=1e-300)
    return int(np.linalg.matrix_rank(slopes, tol=1e-10).max()) if slopes.size else 0


def _accept_ridges(pull: Pull, found: Solution) -> None:
    """Take a stall for a ridge where nothing slopes or curves upward beyond rounding error.

    A restriction that frees a parameter of any effect leaves its curvature to rounding alone.
    """
    for lane in np.flatnonzero(found.status == STALLED):
        _, (score,), (information,) = pull(found.point[[lane]], np.array([lane]))
        reach = 1 + np.abs(found.point[lane])
        bend = information * outer(reach, reach)
        is_level = np.isfinite(bend).all() and np.abs(score) @ reach < _FLAT
        if is_level and abs(np.linalg.eigvalsh(bend)[0]) < _FLAT:
            found.status[lane], found.supremum[lane] = UNIDENTIFIED, found.value[lane]


@np.errstate(all="ignore")
def enforce(
    problem: Problem,
    solution: Solution,
    inputs: Inputs | None,
    gauge: Gauge,
    entries: np.ndarray,
    values: np.ndarray,
) -> Solution:
    """Maximise with some quantities held at `values`, by an augmented Lagrangian.

    It starts from each lane's unrestricted solution, and so never from outside the support.
    """
    objective, result = problem.objective(inputs), solution.take(np.arange(len(solution)))
    result.status[:], result.supremum[:] = np.maximum(solution.status, STALLED), np.nan
    if not len(lanes := np.flatnonzero(has_maximum(solution))):
        return result

    def scales(points: np.ndarray) -> np.ndarray:
        readings = (gauge(points, np.full(len(lanes), entry)) for entry in entries)
        return np.column_stack([spreads(objective, lanes, points, at) for at in readings])

    points = footholds(problem, solution.take(lanes), objective, lanes, 0.5)
    scale = first = np.where((spread := scales(points)) > 0, spread, 1.0)
    force, last = np.zeros(scale.shape), np.full(len(lanes), np.nan)
    for attempt in range(_ROUNDS):
        stiffness = STIFFNESS * (10 if attempt else 1) / scale**2
        targets = values + force / stiffness
        pulled = np.broadcast_to(entries, scale.shape)
        pull = Pull(objective, gauge, lanes, pulled, targets, stiffness)
        found, readings, value = pull.settle(points)
        _accept_ridges(pull, found)
        force, gaps = stiffness * (targets - readings), readings - values
        scale = np.maximum(scales(found.point), 1e-30 * first)
        is_met = (np.abs(gaps) < _MET * scale).all(axis=1)
        # On an edge the scale shrinks with the gap, which therefore never looks small.
        on_edge = (np.abs(gaps) < _MET * first).all(axis=1) & (np.abs(value - last) < 1e-7)
        found.status[on_edge & ~is_met & (found.status == CONVERGED)] = BOUNDARY
        found.value = value + np.where(is_met, dot(force, gaps), 0.0)
        found.supremum = np.where(has_maximum(found), found.value, np.nan)
        result.put(lanes[is_met | on_edge], found.take(is_met | on_edge))
        if not (going := ~is_met & ~on_edge & has_maximum(found)).any():
            break
        lanes, points, last = lanes[going], found.point[going], value[going]
        force, scale, first = force[going], scale[going], first[going]
    return result


@dataclass(frozen=True, eq=False, kw_only=True)
class Restriction(Null):
    """The null that a function of the parameters is zero."""

    of: Derived

    def fit(self, solution: Solution, inputs: Inputs | None = None) -> Restricted:
        gauge, size = Gauge(self.problem, self.of), self.of.layout.size
        found = enforce(self.problem, solution, inputs, gauge, np.arange(size), np.zeros(size))
        return Restricted(self.problem, found)

    def residuals(self, thetas: np.ndarray) -> np.ndarray:
        return self.of.values(thetas)

    def jacobian(self, thetas: np.ndarray) -> np.ndarray:
        return self.of.jacobian(thetas)

    def covariance(self, solution: Solution, free: np.ndarray) -> np.ndarray:
        return transform(gradients(self.problem, solution, free, self.of), free)
