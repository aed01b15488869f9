"""Following a profile outward until it crosses its cut-off, meets a wall or levels off.

Every trial is a full safeguarded fit, so nuisance parameters may reach bounds or diverge on the
way. Positions are readings of the gauge times the side's sign, so that outward is always up.
"""

from dataclasses import dataclass

import numpy as np

from jaxlik.inference.penalty import STIFFNESS, Gauge, Pull, spreads
from jaxlik.solvers.lanes import Lanes, choose
from jaxlik.solvers.loop import Climbable
from jaxlik.solvers.matrices import EPSILON, dot
from jaxlik.solvers.status import BOUNDARY, DIVERGED, STALLED
from jaxlik.solvers.verdict import has_maximum

_MOST_TRIALS = 200
_AT_CUT_OFF = 1e-6
_LEVEL = 3e-3  # slope times distance, as a share of the fall that is still needed
_FAR = 30


@dataclass
class Sides(Lanes):
    """One side of one quantity in one lane, for each limit that is sought.

    Attributes:
        sign: 1 to raise the reading, or -1 to lower it.
        peak: The lane's supremum, from which the fall is measured.
        highest: The highest log-likelihood met so far, and `point` where that was.
    """

    lane: np.ndarray
    entry: np.ndarray
    sign: np.ndarray
    peak: np.ndarray
    highest: np.ndarray
    point: np.ndarray


@dataclass
class _Search(Lanes):
    """Where each side's search stands.

    Attributes:
        inside: The farthest position known to be within the cut-off; `outside`, the nearest beyond.
        last: The position of the latest trial, with its `fall` and the `slope` of that.
        horizon: How far a profile that has not begun to fall must be followed.
        calm: How many trials in a row have found the profile level.
        doubts: How often `outside` has been dismissed as lying on a lower branch.
    """

    side: np.ndarray
    start: np.ndarray
    origin: np.ndarray
    spread: np.ndarray
    horizon: np.ndarray
    inside: np.ndarray
    inside_fall: np.ndarray
    outside: np.ndarray
    last: np.ndarray
    fall: np.ndarray
    slope: np.ndarray
    calm: np.ndarray
    doubts: np.ndarray

    @property
    def width(self) -> np.ndarray:
        return np.maximum(self.inside - self.origin, self.spread)


def _aim(search: _Search, cut: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The next position to try, the target that should land there, and the stiffness."""
    root = np.sqrt(2 * search.fall)  # nearly linear in the position, unlike the fall itself
    newton = search.last + (np.sqrt(2 * cut) - root) * root / search.slope
    has_slope = (search.slope > 0) & (search.fall > 0.01 * cut) & (newton > search.inside)
    is_stale = has_slope & (search.outside - search.inside < 0.01 * (newton - search.inside))
    is_stale &= (search.doubts < 2) & (search.last == search.inside)
    search.outside = np.where(is_stale, np.inf, search.outside)
    search.doubts += is_stale

    # Short steps on a level profile, since far out the likelihood's own rounding takes over.
    onward = search.inside + np.where(search.calm, 0.3, 1.0) * search.width
    is_open = np.isinf(search.outside)
    by_newton = has_slope & (newton < np.where(is_open, onward, search.outside))
    halfway = (search.inside + search.outside) / 2
    aim = np.where(by_newton, newton, np.where(is_open, onward, halfway))
    natural = np.where(by_newton, np.minimum(1 / search.slope, search.width), 0.0)
    stiffness = STIFFNESS / np.maximum(aim - search.inside, natural) ** 2
    return aim, aim + np.where(by_newton, search.slope / stiffness, 0.0), stiffness


def _is_walled(pull: Pull, points: np.ndarray, steps: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """Whether a tiny step in the quantity alone leaves the support, or falls below `floor`."""
    gradient = pull.gauge(points, pull.entries[:, 0]).score
    beyond = points + gradient * (steps / dot(gradient, gradient))[:, None]
    return ~(pull.objective(beyond, pull.lanes).value > floor)


def _advance(
    search: _Search, objective: Climbable, gauge: Gauge, sides: Sides, cut: float
) -> tuple[np.ndarray, np.ndarray]:
    """Make one trial on each side. Gives which sides have ended, and their limits."""
    aim, target, stiffness = _aim(search, cut)
    columns = (sides.entry, sides.sign * target, stiffness)
    pull = Pull(objective, gauge, sides.lane, *(column[:, None] for column in columns))
    found, readings, value = pull.settle(search.start)
    position, fall = sides.sign * readings[:, 0], sides.peak - value
    slope, is_sound = stiffness * (target - position), has_maximum(found)
    is_higher = value > sides.highest
    sides.highest = np.where(is_higher, value, sides.highest)
    sides.point = choose(is_higher, found.point, sides.point)

    noise = 20 * EPSILON * np.abs(value)
    is_inside, progress, width = fall < cut, position - search.inside, search.width
    at_root = (np.abs(fall - cut) < _AT_CUT_OFF + noise) & (slope > 0)
    at_wall = is_inside & (progress < np.minimum(1e-7 * width, 1e-3 * (aim - search.inside)))
    at_wall &= np.abs(fall - search.inside_fall) < 1e-4 + noise

    advances = is_inside & (progress > 0)
    search.inside = np.where(advances, position, search.inside)
    search.inside_fall = np.where(advances | (progress == 0), fall, search.inside_fall)
    search.outside = np.where(is_inside, search.outside, np.fmin(search.outside, position))
    search.outside[search.outside < search.inside] = np.inf
    search.last, search.fall, search.slope = position, fall, slope
    # A point that has run off is no start: it would not come back when it should.
    has_run_off = (found.status == BOUNDARY) | (found.status == DIVERGED)
    search.start = choose(advances & ~has_run_off, found.point, search.start)

    distance = search.inside - search.origin
    is_level = advances & is_sound & np.isinf(search.outside)
    is_level &= np.abs(slope) * distance < _LEVEL * (cut - fall)
    is_level &= (fall > 1e-3) | (distance > search.horizon)
    search.calm = np.where(is_level, search.calm + 1, 0)
    size = np.maximum(np.abs(search.inside), np.abs(search.outside))
    at_jump = search.outside - search.inside < 1e-9 * np.minimum(width, size) + 8 * EPSILON * size
    at_jump &= np.isfinite(search.outside)

    # A stall is a limit only if the support ends in the quantity, and not in another parameter.
    if ((stalled := found.status == STALLED) & at_wall).any():
        steps = 1e-6 * width * sides.sign
        is_sound |= stalled & at_wall & _is_walled(pull, found.point, steps, sides.peak - cut)
    digits = 10 ** np.ceil(7 - np.log10(width))
    ends = {
        "root": (at_root, position + (cut - fall) / slope),
        "wall": (at_wall, np.round(search.inside * digits) / digits),
        "level": ((search.calm > 1) | (position > 1e100), np.inf),
        "jump": (at_jump, search.inside),
        "failure": (~np.isfinite(position + fall) | (has_run_off & ~is_sound), np.nan),
    }
    conditions, limits = zip(*ends.values(), strict=True)
    limit = np.where(is_sound | at_jump & ~has_run_off, np.select(conditions, limits), np.nan)
    return np.any(conditions, axis=0), limit


def walk(
    objective: Climbable, gauge: Gauge, sides: Sides, starts: np.ndarray, cut: float
) -> np.ndarray:
    """The reading at the limit of each side, from `starts` that lie within the cut-off."""
    at, count = gauge(starts, sides.entry), len(sides)
    origin, spread = sides.sign * at.value, spreads(objective, sides.lane, starts, at)
    fall = sides.peak - objective(starts, sides.lane).value
    horizon = _FAR * (spread + np.abs(origin) + dot(np.abs(at.score), 1 + np.abs(starts)))
    search = _Search(
        np.arange(count),
        starts,
        origin,
        spread,
        horizon,
        inside=origin,
        inside_fall=fall,
        outside=np.full(count, np.inf),
        last=origin,
        fall=fall,
        slope=np.zeros(count),
        calm=np.zeros(count, int),
        doubts=np.zeros(count, int),
    ).take((spread > 0) & np.isfinite(origin + spread))
    limits = np.where(spread == 0, origin, np.nan)  # a quantity that nothing moves
    for _ in range(_MOST_TRIALS):
        if not len(search):
            break
        part = sides.take(search.side)
        ended, limit = _advance(search, objective, gauge, part, cut)
        sides.put(search.side, part)
        limits[search.side[ended]] = limit[ended]
        search = search.take(~ended)
    return sides.sign * limits + 0.0
