"""What BFGS, BHHH and Fisher scoring give the loop in place of the observed information."""

from typing import Any

import numpy as np

from jaxlik.likelihood.function import Local, OuterProduct
from jaxlik.likelihood.objective import Objective
from jaxlik.likelihood.problem import Problem
from jaxlik.likelihood.response import expected_information
from jaxlik.solvers.lanes import choose
from jaxlik.solvers.loop import climb
from jaxlik.solvers.matrices import apply, dot, outer
from jaxlik.solvers.quadratic import natural_scale
from jaxlik.solvers.trail import Trail

_PATIENCE = 20


def bfgs_update(information: np.ndarray, step: np.ndarray, fall: np.ndarray) -> np.ndarray:
    """The information revised so that the score falls by `fall` along `step`, in each lane."""
    expected = apply(information, step)
    gained = outer(fall, fall) / dot(step, fall)[:, None, None]
    return information + gained - outer(expected, expected) / dot(step, expected)[:, None, None]


class _Secants:
    """Remembers each lane's best point, to compare the score there with the score at a trial."""

    def __init__(self, points: np.ndarray, local: Local) -> None:
        self.point, self.value, self.score = points.copy(), local.value.copy(), local.score.copy()

    def advance(
        self, points: np.ndarray, lanes: np.ndarray, value: np.ndarray, score: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The steps, the falls in the score along them, and which of them went uphill."""
        step, fall = points - self.point[lanes], self.score[lanes] - score
        uphill = value >= self.value[lanes] - 1e-13 * np.abs(value)
        uphill &= np.isfinite(fall).all(axis=1) & step.any(axis=1)
        moved = lanes[uphill]
        self.point[moved], self.score[moved] = points[uphill], score[uphill]
        self.value[moved] = value[uphill]
        return step, fall, uphill


class Bfgs:
    """Curvature learnt from the scores, beginning with each coordinate's own scale."""

    def __init__(self, problem: Problem, starts: np.ndarray) -> None:
        self.exact, self.rows = problem.objective(), problem.table.n_rows
        first = self.exact(starts, np.arange(len(starts)))
        self.secants = _Secants(starts, first)
        self.information = natural_scale(first, self.rows)[:, None, :] ** 2 * np.eye(len(starts.T))

    def __call__(self, points: np.ndarray, lanes: np.ndarray) -> Local:
        value, score = self.exact.slope(points, lanes)
        step, fall, uphill = self.secants.advance(points, lanes, value, score)
        old = self.information[lanes]
        expected = apply(old, step)
        assumed, seen = dot(step, expected), dot(step, fall)
        # Powell's damping keeps the matrix positive definite where the function is not concave.
        share = np.where(seen > 1e-3 * assumed, 1.0, 0.8 * assumed / (assumed - seen))[:, None]
        fall = share * fall + (1 - share) * expected
        new = bfgs_update(old, step, fall)
        self.information[lanes] = choose(uphill & np.isfinite(new).all(axis=(1, 2)), new, old)
        return Local(value, score, self.information[lanes])


class Bhhh:
    """The outer product of the scores, resized where the last step showed it to be far off."""

    def __init__(self, problem: Problem, starts: np.ndarray) -> None:
        problem.require_terms("method='bhhh'", by_row=False)
        self.rows = problem.table.n_rows
        self.outer = Objective(problem.summed(OuterProduct), problem.inputs, self.rows)
        self.secants = _Secants(starts, self.outer(starts, np.arange(len(starts))))
        self.factor = np.ones(len(starts))

    def __call__(self, points: np.ndarray, lanes: np.ndarray) -> Local:
        value, score, product = self.outer(points, lanes)
        step, fall, uphill = self.secants.advance(points, lanes, value, score)
        ratio = dot(step, fall) / dot(step, apply(product, step))
        wanted = np.fmax(np.where((ratio > 0.5) & (ratio < 2), 1.0, ratio), self.factor[lanes] / 10)
        self.factor[lanes] = np.where(uphill & np.isfinite(wanted), wanted, self.factor[lanes])
        return Local(value, score, self.factor[lanes, None, None] * product)


class Fisher:
    """The expected information."""

    def __init__(self, problem: Problem, starts: np.ndarray) -> None:
        self.problem, self.exact, self.rows = problem, problem.objective(), problem.table.n_rows
        self.best = np.full(len(starts), -np.inf)

    def __call__(self, points: np.ndarray, lanes: np.ndarray) -> Local:
        value, score, information = self.exact(points, lanes)
        # A trial that will be refused needs no expectation, which may not even exist there.
        wanted = np.isfinite(value) & (value > self.best[lanes] - 1e-3 - 1e-13 * np.abs(value))
        if wanted.any():
            information[wanted] = expected_information(self.problem, points[wanted])
            self.best[lanes[wanted]] = value[wanted]
        return Local(value, score, information)


@np.errstate(all="ignore")
def run_curvature(kind: Any, problem: Problem, trail: Trail, max_iter: int) -> None:
    """Extend a new trail by the loop, with this kind of curvature, until that settles."""
    curvature = kind(problem, trail.starts)
    climb(curvature, trail.starts, max_iter=max_iter, record=trail, patience=_PATIENCE)
