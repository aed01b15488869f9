"""Approaching the optimum of very long data without taking their Hessian at every step.

A subsample gives a point near the optimum and nearly the right curvature. Steps on the scores of
all the rows then close in, and leave Newton's method only to confirm.
"""

import numpy as np

from jaxlik.likelihood.long import LongObjective
from jaxlik.likelihood.objective import FIRST_LANE
from jaxlik.solvers.curvature import bfgs_update
from jaxlik.solvers.examination import examine
from jaxlik.solvers.loop import LONG_TOLERANCE, climb
from jaxlik.solvers.status import CONVERGED
from jaxlik.solvers.trail import Trail

_SUBSAMPLE = 25_000
_SUBSAMPLE_STEPS = 50
_MOST_STEPS = 12


@np.errstate(all="ignore")
def run_from_subsample(objective: LongObjective, trail: Trail) -> None:
    """Extend a new trail of one lane, for as long as that goes smoothly."""
    part = objective.subsample(_SUBSAMPLE)
    state, drift = climb(part, trail.starts, tol=1e-2, max_iter=_SUBSAMPLE_STEPS)
    if examine(part, state, drift, trail.starts).status[0] != CONVERGED:
        return
    (value,), _ = objective.slope(trail.starts, FIRST_LANE)
    if not np.isfinite(value):
        return
    trail.add(0, trail.starts[0], value)
    information = state.information[0] * (objective.rows // _SUBSAMPLE)
    point, step, last_score = state.point[0], None, None
    for _ in range(_MOST_STEPS):
        (new_value,), (score,) = objective.slope(point[None], FIRST_LANE)
        if not (new_value >= value - 1e-13 * abs(value) and np.isfinite(score).all()):
            return
        trail.add(0, point, value := new_value)
        if step is not None:
            if not step @ (last_score - score) > 0:
                return
            information = bfgs_update(information[None], step[None], (last_score - score)[None])[0]
        step, last_score = np.linalg.solve(information, score), score
        point = point + step
        if step @ score < (5 * LONG_TOLERANCE) ** 2:  # the next point will do
            trail.add(0, point, value + step @ score / 2)
            return
