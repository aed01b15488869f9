"""Other ways up, for a single fit whose first attempt has not converged."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.curvature import Bfgs, Bhhh, run_curvature
from jaxlik.solvers.first_order import run_lbfgs
from jaxlik.solvers.loop import IDLE_GAIN, is_finite
from jaxlik.solvers.quadratic import Quadratic, natural_scale
from jaxlik.solvers.solve import solve
from jaxlik.solvers.status import BOUNDARY, CONVERGED, DIVERGED, FAILED, STALLED
from jaxlik.solvers.trail import Trail
from jaxlik.solvers.verdict import Solution

_SAME_HEIGHT = 1e-5


class Attempt(NamedTuple):
    """Where one lane ended, and how it got there."""

    solution: Solution
    trail: Trail


def conclude_trail(problem: Problem, trail: Trail, tol: float, max_iter: int) -> Solution:
    """Go on from the ends of a trail by Newton's method, to a verdict."""
    is_fresh, objective = not any(trail.points), problem.objective()
    lanes = np.flatnonzero(trail.steps)
    while len(lanes):  # a method with no Hessian may have gone on to where that overflows
        with np.errstate(all="ignore"):
            lanes = lanes[~is_finite(objective(trail.ends[lanes], lanes))]
        for lane, steps in zip(lanes, trail.steps[lanes], strict=True):
            trail.rewind(lane, 3 * steps // 4)
        lanes = lanes[trail.steps[lanes] > 0]
    return solve(
        objective,
        problem.coordinates,
        problem.anchor,
        trail.starts if is_fresh else trail.ends,
        tol=tol,
        max_iter=max_iter if is_fresh else max_iter - trail.steps,
        record=trail,
        origin=None if is_fresh else trail.starts,
    )


def _is_unbounded(solution: Solution) -> bool:
    return bool(solution.status[0] == DIVERGED and np.isnan(solution.supremum[0]))


@np.errstate(all="ignore")
def _looks_concave(problem: Problem, trail: Trail) -> bool:
    """Whether nothing curved upward along the way, so that another way would end no higher."""
    points = np.array(trail.points[0])
    points = points[np.unique(np.geomspace(1, len(points), 8).astype(int)) - 1]
    objective = problem.objective()
    local = objective(points, np.zeros(len(points), int))
    if not is_finite(local).all():
        return False
    model = Quadratic(points, local, natural_scale(local, objective.rows))
    return bool((model.values[:, 0] > -1e-6).all())


def _nudged(problem: Problem, trail: Trail) -> Trail:
    """A trail that steps just off its end, where derivatives may be wrong at a tie or a zero."""
    trail, point = trail.branch(0, trail.steps[0]), trail.ends
    objective, lane = problem.objective(), np.zeros(1, int)
    scale = natural_scale(objective(point, lane), objective.rows)
    noise = np.random.default_rng(0).standard_normal(point.shape)
    point = point + 1e-6 * noise / np.where(scale > 1e-150, scale, 1.0)
    trail(lane, point, objective(point, lane).value)
    return trail


def _detours(problem: Problem, first: Attempt, max_iter: int) -> Iterator[Trail]:
    """Trails that are worth finishing by Newton's method, the cheapest first."""
    if first.solution.status[0] == STALLED or not first.trail.steps[0]:
        yield _nudged(problem, first.trail)
    if not _looks_concave(problem, first.trail):
        for curvature in (Bfgs,) if problem.is_total else (Bhhh, Bfgs):
            trail = Trail(first.trail.starts)
            run_curvature(curvature, problem, trail, max_iter)
            yield trail
    if first.solution.status[0] == STALLED:  # L-BFGS follows the crease along a kink
        trail = first.trail.branch(0, 0)
        run_lbfgs(problem.objective(), trail, 0, max_iter, least_gain=1e-11)
        yield trail


def _is_better(new: Solution, old: Solution) -> bool:
    if new.status[0] == FAILED or _is_unbounded(new):
        return False
    gain = new.value[0] - old.value[0]
    if old.status[0] == DIVERGED:  # far along a drift, rounding error alone can look like a gain
        return bool(gain > IDLE_GAIN and new.status[0] <= DIVERGED)
    return bool(gain > _SAME_HEIGHT or (gain > -_SAME_HEIGHT and new.status[0] <= BOUNDARY))


def retry(problem: Problem, first: Attempt, method: str, tol: float, max_iter: int) -> Attempt:
    """The best of several attempts. None wins by converging at a lower likelihood."""
    best = first
    if method != "newton" and not _is_unbounded(first.solution):
        # Other methods leap past the steady drift by which Newton's method tells what runs off.
        values = np.array(first.trail.values[0])
        trail = first.trail.branch(0, max(np.argmax(values > first.solution.value[0] - 0.5) - 1, 0))
        solution = conclude_trail(problem, trail, tol, max_iter)
        if solution.value[0] > first.solution.value[0] - _SAME_HEIGHT:
            best = Attempt(solution, trail)
    if best.solution.status[0] <= BOUNDARY or _is_unbounded(best.solution):
        return best
    for trail in () if method in ("em", "squarem") else _detours(problem, best, max_iter):
        solution = conclude_trail(problem, trail, tol, max_iter)
        if _is_better(solution, best.solution):
            best = Attempt(solution, trail)
        if best.solution.status[0] == CONVERGED:
            break
    return best
