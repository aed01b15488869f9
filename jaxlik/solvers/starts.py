"""Several starts: making them, and choosing among their results."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlik.inputs.coordinates import Coordinates
from jaxlik.inputs.domains import real
from jaxlik.likelihood.problem import Problem
from jaxlik.likelihood.starting import draw_start
from jaxlik.solvers.probes import scale_at
from jaxlik.solvers.status import BOUNDARY, FAILED
from jaxlik.solvers.verdict import Solution, is_unbounded

_WIDEST_LOG_SPREAD = 1.0


def _scattered(
    point: np.ndarray,
    spread: np.ndarray,
    coordinates: Coordinates,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """`count` random points around `point`, some near and some far.

    `spread` is each coordinate's standard error from one observation, so units do not matter.
    """
    spread = np.where(np.isfinite(spread), spread, np.where(point == 0, 1.0, np.abs(point)))
    draws = rng.standard_normal((count, len(point) + 1))  # by row, so more starts add to fewer
    spreads = spread * np.exp(0.3 + draws[:, :1])
    for block in coordinates.blocks:
        if block.domain != real:  # logarithms and logits, where a few units is a long way
            spreads[:, block.slots] = np.minimum(spreads[:, block.slots], _WIDEST_LOG_SPREAD)
    return point + spreads * draws[:, 1:]


@np.errstate(all="ignore")
def starts_around(
    problem: Problem, point: np.ndarray, n_starts: int, seed_words: np.ndarray
) -> np.ndarray:
    """A point, and then random points around it."""
    spread = np.sqrt(problem.nobs) / scale_at(problem.objective(), point, otherwise=0.0)
    rng = np.random.default_rng(seed_words)
    return np.vstack([point, _scattered(point, spread, problem.coordinates, n_starts - 1, rng)])


def starts_drawn(problem: Problem, start: Any, override: Any, keys: Sequence[Any]) -> np.ndarray:
    """The problem's own start, and the points that a start function gives for these other keys."""
    thetas = (draw_start(problem, start, override, key) for key in keys)
    inside = [problem.anchor, *(theta for theta in thetas if theta is not None)]
    return problem.coordinates.unconstrain(np.array(inside))


def winners(solution: Solution, n_starts: int) -> np.ndarray:
    """The best lane of each run of `n_starts` consecutive ones; of equals, the first.

    A converged lane beats any other. Next come those that end with a finite likelihood, then those
    that collapse or have no bound, and last those whose start was impossible.
    """
    status, unbounded = solution.status, is_unbounded(solution)
    tiers = np.select([status <= BOUNDARY, status == FAILED, unbounded], [0, 3, 2], 1)
    tiers = tiers.reshape(-1, n_starts)
    contends = tiers == tiers.min(axis=1, keepdims=True)
    values = np.nan_to_num(solution.value, nan=-1e300, neginf=-1e300, posinf=1e300)
    values = np.where(contends, values.reshape(-1, n_starts), -np.inf)
    best = values.max(axis=1, keepdims=True)
    first = np.argmax(values >= best - 1e-9 - 1e-13 * np.abs(best), axis=1)
    return first + n_starts * np.arange(len(first))


def best_of(solution: Solution, n_starts: int) -> Solution:
    """One lane for each run of `n_starts` consecutive ones: its best, as `winners` ranks them."""
    return solution if n_starts == 1 else solution.take(winners(solution, n_starts))
