"""Profile-likelihood limits: every side of every quantity in every lane, as one batch."""

from typing import NamedTuple

import numpy as np

from jaxlik.inference.crossing import Sides, walk
from jaxlik.inference.delta import attained
from jaxlik.inference.derived import Derived
from jaxlik.inference.penalty import STIFFNESS, Gauge, Pull, footholds
from jaxlik.likelihood.function import Inputs
from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.loop import Climbable
from jaxlik.solvers.matrices import apply, dot, invert, outer, transform
from jaxlik.solvers.status import CONVERGED
from jaxlik.solvers.verdict import Solution, has_maximum

_NEWTON_STEPS = 16
_LAST_STEP = 1e-5  # in standard errors; taking it leaves an error of about its square
_MOST_CELLS = 2**22
REAL_GAIN = 2e-3  # more than a supremum at infinity can be short by


class Profile(NamedTuple):
    """Limits with shape (lanes, quantities), NaN where none was found.

    Attributes:
        gain: By how much the search rose above each lane's own maximum, or zero.
        better: The theta at which it did.
    """

    lower: np.ndarray
    upper: np.ndarray
    gain: np.ndarray
    better: np.ndarray


def cut_off(level: float, df: int = 1) -> float:
    """How far the log-likelihood falls at the edge of a confidence region."""
    from scipy.special import chdtri

    return float(chdtri(df, 1 - level)) / 2


def _newton(
    objective: Climbable, gauge: Gauge, sides: Sides, cov: np.ndarray, cut: float
) -> np.ndarray:
    """Solve for the limit and the nuisance parameters together, as Venzon and Moolgavkar do.

    The result is NaN unless the iteration ends at a strict maximum over the nuisance parameters,
    at the cut-off and on the proper side.
    """
    result, live = np.full(len(sides), np.nan), np.arange(len(sides))
    centre, last = gauge(sides.point, sides.entry), sides.point
    along = apply(cov, centre.score)
    force = sides.sign * np.sqrt(2 * cut / dot(along, centre.score))
    point = last + force[:, None] * along
    for _ in range(_NEWTON_STEPS):
        local, at = objective(point, sides.lane), gauge(point, sides.entry)
        information = local.information
        if at.information.any():
            # Without its curvature along its own gradient, exp(b) is as easy as b.
            across = apply(cov[live], at.score)
            own = transform((across / dot(across, at.score)[:, None])[:, None], at.information)
            bend = at.information - own * outer(at.score, at.score)
            information = information + force[:, None, None] * bend
        inverse, rank = invert(information)
        uphill, along = apply(inverse, local.score), apply(inverse, at.score)
        room = 2 * (local.value - sides.peak + cut) + dot(local.score, uphill)
        new_force = sides.sign * np.sqrt(room / dot(at.score, along))
        step = uphill + new_force[:, None] * along
        is_sound = (rank == point.shape[1]) & np.isfinite(step).all(axis=1)
        is_sound &= local.value > sides.peak - 10 * cut - 10

        limit = at.value + dot(at.score, step)
        ended = is_sound & (dot(step, apply(information, step)) < _LAST_STEP**2)
        found = ended & (sides.sign * (limit - centre.value[live]) > 0)
        result[live[found]] = limit[found]
        ended |= local.value > sides.peak + REAL_GAIN  # a higher optimum calls for the slow way
        if ended.all():
            break
        sound = is_sound[:, None]
        point, last = (
            np.where(sound, point + step, (point + last) / 2),
            np.where(sound, point, last),
        )
        force = np.where(is_sound, new_force, force / 2)
        if ended.any():
            sides, live = sides.take(~ended), live[~ended]
            point, last, force = point[~ended], last[~ended], force[~ended]
    return result


def _readings(
    solution: Solution, objective: Climbable, gauge: Gauge, sides: Sides, cut: float
) -> np.ndarray:
    """The gauge's reading at the limit of each side. `sides` keep the highest point they meet."""
    readings = np.full(len(sides), np.nan)
    if (regular := solution.status[sides.lane] == CONVERGED).any():
        lanes, which = np.unique(sides.lane[regular], return_inverse=True)
        cov = invert(solution.information[lanes])[0][which]
        readings[regular] = _newton(objective, gauge, sides.take(regular), cov, cut)
    if (rest := np.isnan(readings)).any():
        others = sides.take(rest)
        lanes, which = np.unique(others.lane, return_inverse=True)
        starts = footholds(gauge.problem, solution.take(lanes), objective, lanes, cut / 4)
        readings[rest] = walk(objective, gauge, others, starts[which], cut)
        sides.put(rest, others)
    return readings


@np.errstate(all="ignore")
def profile_limits(
    problem: Problem,
    solution: Solution,
    level: float,
    of: Derived | None = None,
    inputs: Inputs | None = None,
    entries: np.ndarray | None = None,
) -> Profile:
    """The profile interval of each quantity, or of those at `entries`, in every lane.

    A side that never crosses the cut-off gives the end of the quantity's range.
    """
    objective, gauge = problem.objective(inputs), Gauge(problem, of, by_coordinate=True)
    size, cut = problem.coordinates.size, cut_off(level)
    entries = np.arange(len(gauge.slots)) if entries is None else entries
    centres = attained(problem, solution, of)[:, entries]
    bounds, is_held = np.array([-np.inf, np.inf])[:, None, None], np.array(not size)
    if of is None:
        bounds = problem.coordinates.limits[:, None, entries]
        is_held = problem.coordinates.held[entries]
    usable = has_maximum(solution)[:, None]
    result = np.where(usable & (is_held | (centres == bounds)), centres, np.nan)

    highest, better = solution.supremum.copy(), solution.point.copy()
    wanted, together = np.argwhere(usable & np.isnan(result)), _MOST_CELLS // max(size, 8) ** 2 + 1
    for first in range(0, len(wanted), together):
        side, lane, column = wanted[first : first + together].T
        entry, peak = entries[column], solution.supremum[lane]
        sign = (2 * side - 1) * gauge.sense(entry)
        sides = Sides(lane, entry, sign, peak, peak.copy(), solution.point[lane])
        readings = _readings(solution, objective, gauge, sides, cut)
        result[side, lane, column] = gauge.on_users_scale(readings, entry)
        np.maximum.at(highest, lane, sides.highest)
        is_highest = sides.highest == highest[lane]
        better[lane[is_highest]] = sides.point[is_highest]

    # A flat side can end where an exponential overflows or underflows.
    at_bound = (np.abs(result - bounds) < 1e-100) | (np.isinf(bounds) & (np.abs(result) > 1e100))
    result = np.where(at_bound & ~(result * bounds < 0), bounds, result)
    lower, upper = np.where([centres < result[0], centres > result[1]], centres, result)
    gain = highest - solution.supremum
    is_real = gain > REAL_GAIN + 1e-13 * np.abs(highest)
    return Profile(lower, upper, np.where(is_real, gain, 0.0), problem.theta(better))


@np.errstate(all="ignore")
def profile_curve(
    problem: Problem, solution: Solution, of: Derived | None, entry: int, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Points on one quantity's profile in the first lane, close to `targets`; and their heights."""
    objective, lanes = problem.objective(), np.zeros(len(targets), int)
    start = footholds(problem, solution.take([0]), objective, lanes[:1], 0.5)
    entries, targets = np.full((len(targets), 1), entry), targets[:, None]
    stiffness = np.full(targets.shape, 100 * STIFFNESS / np.ptp(targets) ** 2)
    pull = Pull(objective, Gauge(problem, of), lanes, entries, targets, stiffness)
    found, readings, values = pull.settle(start[lanes])
    order = np.argsort(readings[:, 0])
    order = order[has_maximum(found)[order]]
    return readings[order, 0], values[order]
