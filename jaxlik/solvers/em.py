"""EM for a mixture, with its M-step found by Newton's method; and SQUAREM's extrapolation of it."""

import numpy as np

from jaxlik.likelihood.mixture import completed
from jaxlik.likelihood.objective import Objective, PerLane
from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.lanes import choose
from jaxlik.solvers.loop import IDLE_GAIN, climb, is_finite
from jaxlik.solvers.matrices import dot
from jaxlik.solvers.quadratic import natural_scale
from jaxlik.solvers.trail import Trail

_M_STEPS = 50
_PATIENCE = 50
_SETTLED_GAIN = 1e-10
_COLLAPSE = 1e8  # a growth in curvature that only a spike gives


class _Map:
    """One step of EM, in any number of lanes."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.completed = problem, completed(problem)

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The next points, and the scale of each coordinate in the complete data."""
        inputs = (PerLane(points), self.problem.inputs)
        objective = Objective(self.completed, inputs, self.problem.table.n_rows)
        state, _ = climb(objective, points, tol=1e-10, max_iter=_M_STEPS)
        self.completed = objective.local  # which may have changed to forward mode
        return state.point, natural_scale(state.local, objective.rows)


def _squarem_step(
    step: _Map, observed: Objective, points: np.ndarray, longest: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The next points, and each lane's new limit on how far it may extrapolate."""
    lanes = np.arange(len(points))
    once, scale = step(points)
    twice, _ = step(once)
    change, bend = once - points, twice - 2 * once + points
    length = np.sqrt(dot(change * scale, change * scale) / dot(bend * scale, bend * scale))
    length = np.clip(np.nan_to_num(length, nan=1.0), 1, longest)
    leap, _ = step(points + 2 * length[:, None] * change + length[:, None] ** 2 * bend)
    better = observed(leap, lanes).value >= observed(twice, lanes).value
    longest = np.where(better, np.where(length == longest, 4, 1) * longest, longest / 4)
    return choose(better, leap, twice), np.maximum(longest, 1)


@np.errstate(all="ignore")
def run_em(problem: Problem, trail: Trail, max_iter: int, accelerate: bool) -> None:
    """Extend each lane of the trail by EM until it settles. No step lowers the likelihood."""
    step, observed = _Map(problem), problem.objective()
    first = observed(trail.starts, np.arange(len(trail.starts)))
    lanes = np.flatnonzero(is_finite(first))
    points, values = trail.starts.copy(), first.value.copy()
    first_scale = natural_scale(first, observed.rows)
    longest, idle = np.ones(len(points)), np.zeros(len(points), int)
    trail(lanes, points[lanes], values[lanes])
    for _ in range(max_iter):
        if not len(lanes):
            break
        if accelerate:
            new, longest[lanes] = _squarem_step(step, observed, points[lanes], longest[lanes])
        else:
            new, _ = step(points[lanes])
        local = observed(new, lanes)
        gain = np.where(is_finite(local), local.value - values[lanes], -np.inf)
        rose = gain > 0
        trail(lanes[rose], new[rose], local.value[rose])
        points[lanes], values[lanes] = new, local.value
        idle[lanes] = np.where(gain < 0.1 * IDLE_GAIN, idle[lanes] + 1, 0)
        growth = natural_scale(local, observed.rows) / first_scale[lanes]
        collapsed = (np.isfinite(growth) & (growth > _COLLAPSE)).any(axis=1)
        lanes = lanes[(gain > _SETTLED_GAIN) & (idle[lanes] < _PATIENCE) & ~collapsed]
