"""Maximising by the safeguarded loop, from start to verdict."""

import numpy as np

from jaxlik.inputs.coordinates import Coordinates
from jaxlik.solvers.examination import examine
from jaxlik.solvers.loop import MAX_ITERATIONS, TOLERANCE, Climbable, Recorder, climb
from jaxlik.solvers.quadratic import natural_scale
from jaxlik.solvers.status import CONVERGED
from jaxlik.solvers.verdict import Solution, conclude
from jaxlik.solvers.whitening import sharpen


def solve(
    objective: Climbable,
    coordinates: Coordinates,
    anchor: np.ndarray,
    start: np.ndarray,
    *,
    lanes: np.ndarray | None = None,
    tol: float = TOLERANCE,
    max_iter: int | np.ndarray = MAX_ITERATIONS,
    record: Recorder | None = None,
    origin: np.ndarray | None = None,
) -> Solution:
    """Run Newton's method from each row of `start`, and judge where it ends.

    `anchor` is one theta, or one for each row. `origin` holds the points from which another method
    climbed to `start`, if one did. The other arguments are those of `climb`.
    """
    state, drift = climb(objective, start, lanes=lanes, tol=tol, max_iter=max_iter, record=record)
    if origin is not None and (state.status != CONVERGED).any():
        with np.errstate(all="ignore"):
            state.first_scale = natural_scale(objective(origin, state.lane), objective.rows)
    start = start if origin is None else origin
    finding = examine(objective, state, drift, start)
    sharpen(objective, state, finding, tol, record)
    return conclude(finding, coordinates, anchor, start)
