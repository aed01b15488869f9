"""The ways to fit one problem."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlik.errors import InputError
from jaxlik.inputs.checks import choice, whole_number
from jaxlik.likelihood.preparation import impossible_start
from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.loop import MAX_ITERATIONS, TOLERANCE
from jaxlik.solvers.solve import solve
from jaxlik.solvers.status import FAILED
from jaxlik.solvers.verdict import Solution

METHODS = ("newton",)


@dataclass(frozen=True)
class Settings:
    """How a fit searches."""

    method: Any = "newton"
    tol: float = TOLERANCE
    max_iter: int = MAX_ITERATIONS

    def __post_init__(self) -> None:
        choice("method", self.method, METHODS)
        object.__setattr__(self, "max_iter", whole_number("max_iter", self.max_iter, least=0))
        if not isinstance(self.tol, int | float) or not 0 < self.tol < 1:
            raise InputError(
                f"tol is a distance in standard errors, between 0 and 1, not {self.tol!r}."
            )


@dataclass(frozen=True, eq=False)
class Search:
    """The outcome of fitting one problem.

    Attributes:
        solution: One lane.
        starts: Every start tried, in free coordinates. Refits repeat a search from several.
        path: The points that the winning start went through, and `values` the log-likelihood there.
    """

    settings: Settings
    solution: Solution
    starts: np.ndarray
    path: np.ndarray
    values: np.ndarray


def maximise(problem: Problem, settings: Settings, starts: np.ndarray | None = None) -> Search:
    """Fit a problem from the given thetas, one a row, or else from its anchor."""
    points = problem.coordinates.unconstrain(problem.anchor[None] if starts is None else starts)
    path: list[np.ndarray] = []
    values: list[float] = []

    def record(_: np.ndarray, point: np.ndarray, value: np.ndarray) -> None:
        path.extend(point)
        values.extend(value)

    solution = solve(
        problem.objective(),
        problem.coordinates,
        problem.anchor,
        points,
        tol=settings.tol,
        max_iter=settings.max_iter,
        record=record,
    )
    if solution.status[0] == FAILED:
        raise impossible_start(problem, points[0])
    # A drift is reported at its last sound point, so what came after is dropped.
    end = next((k for k, point in enumerate(path) if (point == solution.point[0]).all()), 0)
    solution.iterations[0] = end
    path, values = [*path[:end], solution.point[0]], [*values[:end], solution.value[0]]
    return Search(settings, solution, points, np.array(path), np.array(values))
