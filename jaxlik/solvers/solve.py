"""Maximising by the safeguarded loop, from start to verdict."""

import numpy as np

from jaxlik.inputs.coordinates import Coordinates
from jaxlik.solvers.examination import examine
from jaxlik.solvers.loop import MAX_ITERATIONS, TOLERANCE, Climbable, Recorder, climb
from jaxlik.solvers.verdict import Solution, conclude


def solve(
    objective: Climbable,
    coordinates: Coordinates,
    anchor: np.ndarray,
    start: np.ndarray,
    *,
    lanes: np.ndarray | None = None,
    tol: float = TOLERANCE,
    max_iter: int = MAX_ITERATIONS,
    record: Recorder | None = None,
) -> Solution:
    """Run Newton's method from each row of `start`, and judge where it ends.

    `anchor` is one theta, or one for each row. The other arguments are those of `climb`.
    """
    state, drift = climb(objective, start, lanes=lanes, tol=tol, max_iter=max_iter, record=record)
    return conclude(examine(objective, state, drift, start), coordinates, anchor, start)
