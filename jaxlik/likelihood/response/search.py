"""Finding where a density lies, and where its support ends."""

import numpy as np

from jaxlik.likelihood.response.density import Lines
from jaxlik.likelihood.response.rules import NODES

_MOST_STEPS = 24
_RUNGS = 2.5 ** np.arange(-9.0, 7.0)
_GRID = np.linspace(0.0, 1.0, NODES)


def _ladder(centre: np.ndarray, scale: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Nodes at growing distances on both sides of a centre, slowing as they near a bound."""
    reach = scale[:, None] * _RUNGS
    down, up = (1 / (1 / reach + 1 / room[:, None]) for room in (centre - low, high - centre))
    return centre[:, None] + np.hstack([-down[:, :0:-1], 0 * up[:, :1], up])


def _quartiles(y: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """Of masses that are spread evenly between neighbouring nodes."""
    below, rows = np.cumsum(masses, axis=1), np.arange(len(y))[:, None]
    levels = below[:, -1:] * [0.25, 0.5, 0.75]
    cell = np.argmax(below[:, None] >= levels[..., None], axis=2)
    share = (below[rows, cell] - levels) / masses[rows, cell]
    return y[rows, cell + 1] - share * (y[rows, cell + 1] - y[rows, cell])


def locate(
    lines: Lines, line: np.ndarray, low: np.ndarray, expected: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A rough centre and width for each line's density above `low`, whose mass is `expected`.

    The search starts from the observed response, and closes in on the highest node until the nodes
    account for a fair share of the mass.
    """
    high, observed = lines.high[line], lines.slots[line, lines.slot]
    centre = np.clip(observed, low, high)
    width = np.full(len(line), np.subtract(*np.quantile(observed, [0.75, 0.25])))
    width = np.where(width > 0, width, np.where(centre != 0, np.abs(centre), 1.0))
    if lines.discrete:
        width = np.maximum(width, 4 * NODES)
    else:
        step = np.minimum(np.maximum(width, 1e-8 * np.abs(centre)), (high - low) / 2)
        centre += step * (centre == low) - step * (centre == high)
    y, found = _ladder(centre, width, low, high), np.full(len(line), -np.inf)
    active = np.arange(len(line))
    for _ in range(_MOST_STEPS):
        y = np.round(y) if lines.discrete else y
        height, rows = lines(line[active], y)[0], np.arange(len(active))
        best = height.argmax(axis=1)
        top, peak = height[rows, best], y[rows, best]
        relative = np.exp(height - top[:, None])
        masses = np.minimum(relative[:, 1:], relative[:, :-1]) * np.diff(y)
        log_mass = np.log(masses.sum(axis=1)) + top
        better = log_mass > found[active]
        first, middle, last = _quartiles(y[better], masses[better]).T
        gainers = active[better]
        found[gainers], centre[gainers], width[gainers] = log_mass[better], middle, last - first

        left = np.maximum((y < peak[:, None]).sum(axis=1) - 1, 0)
        right = np.minimum((y <= peak[:, None]).sum(axis=1), NODES - 1)
        below, above = y[rows, left], y[rows, right]
        at_end = (below == peak) | (above == peak)
        room = np.where(below == peak, peak - low[active], high[active] - peak)
        outward = at_end & (room > 0)
        is_flat = ~outward & (np.minimum(relative[rows, left], relative[rows, right]) > 0.9)
        is_spent = ~outward & (above - below <= (NODES if lines.discrete else 0))
        going = (top > -np.inf) & ~is_flat & ~is_spent
        going &= ~(log_mass > np.log(0.1 * expected[active]))
        zoomed = below[:, None] + (above - below)[:, None] * _GRID
        farther = _ladder(peak, (y[:, -1] - y[:, 0]) * 100, low[active], high[active])
        y, active = np.where(outward[:, None], farther, zoomed)[going], active[going]
        if not len(active):
            break
    return centre, np.maximum(width, 64 * np.spacing(np.abs(centre)))


def find_edge(
    lines: Lines, line: np.ndarray, inside: np.ndarray, outside: np.ndarray
) -> np.ndarray:
    """The last value with a positive density, on the way from `inside` to `outside`."""
    rows = np.arange(len(line))
    for _ in range(12):
        y = inside[:, None] + (outside - inside)[:, None] * _GRID
        y[:, -1] = outside
        step = np.maximum(np.argmax(lines(line, y)[0] == -np.inf, axis=1), 1)
        inside, outside = y[rows, step - 1], y[rows, step]
    return np.where(np.sign(inside) != np.sign(outside), 0.0, inside)


def likely_peak(lines: Lines, line: np.ndarray, ends: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """A value between two `ends` whose log density is well above `seen`, or else NaN.

    The values tried are observed responses and the parameters, which may be a mixture's means.
    """
    theta = lines.theta[lines.owner[line]]
    y = np.tile(np.resize(lines.landmarks.astype(float), NODES), (len(line), 1))
    y[:, : min(theta.shape[1], NODES // 2)] = theta[:, : NODES // 2]
    inside = (y > ends.min(axis=0)[:, None]) & (y < ends.max(axis=0)[:, None])
    tried, peak = np.flatnonzero(inside.any(axis=1)), np.full(len(line), np.nan)
    height = np.where(inside[tried], lines(line[tried], y[tried])[0], -np.inf)
    is_higher = height.max(axis=1) > seen[tried] + 3
    peak[tried[is_higher]] = y[tried, height.argmax(axis=1)][is_higher]
    return peak
