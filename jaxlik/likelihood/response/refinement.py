"""Laying the first panels over a line, and dividing or extending those that fall short."""

from dataclasses import replace

import numpy as np

from jaxlik.likelihood.response.density import Lines
from jaxlik.likelihood.response.panels import Measured, Panels, measure, offsets
from jaxlik.likelihood.response.rules import NODES
from jaxlik.likelihood.response.search import find_edge, likely_peak, locate

_LARGEST, _LARGEST_WHOLE = 1e150, 2.0**52
# Closer to an edge than this share of its size, rounding starts to cost more than is gained.
_RESOLUTION = 2.0**-30
_UTMOST = 2.0**-12  # how much closer to go where the error is otherwise too large
_REACH = 6.0  # of the central panels, in interquartile ranges
_EDGE_RATIO = 2.0**-20
_UNDERFLOW = -600.0


def first_panels(lines: Lines) -> Measured:
    """Panels that cover the bulk of each line's density."""
    line = np.arange(len(lines.owner))
    if lines.discrete:
        return _first_sums(lines, line)
    centre, width = locate(lines, line, lines.low, np.ones(len(line)))
    parts, closed = [], np.zeros(len(line), int)
    for sign, edge in ((-1.0, lines.low), (1.0, lines.high)):
        half = np.abs(edge - centre) / 2
        origin = centre - sign * np.minimum(width, 4 * half)
        near = centre - origin
        reach = near + sign * np.minimum(_REACH * width, half)
        bounded = np.isfinite(edge)
        end = np.where(bounded, near + sign * half, reach * 8)
        parts += [
            Panels(line, origin, near, reach, closed),
            Panels(line, origin, reach, end, closed + ~bounded)[end != reach],
            _toward(line[bounded], edge[bounded], (origin + end)[bounded]),
        ]
    return measure(lines, Panels.join(*parts))


def _closest(edge: np.ndarray) -> np.ndarray:
    return np.maximum(np.abs(edge) * _RESOLUTION, 1 / _LARGEST)


def _toward(line: np.ndarray, edge: np.ndarray, start: np.ndarray) -> Panels:
    """Open panels from `start` almost to an edge."""
    near = start - edge
    gap = np.minimum(np.maximum(np.abs(near) * _EDGE_RATIO, _closest(edge)), np.abs(near) / 16)
    far = (edge + np.copysign(gap, near)) - edge
    return Panels(line, edge, near, far, np.ones(len(line), int))[far != 0]


def _first_sums(lines: Lines, line: np.ndarray) -> Measured:
    """The lowest values are always summed, since counts so often have a spike at zero."""
    bounded = line[np.isfinite(lines.low)]
    low, zeros = lines.low[bounded], np.zeros(len(bounded))
    has_more = (lines.high[bounded] >= low + NODES).astype(int)
    lowest = measure(lines, Panels(bounded, low, zeros, zeros + NODES, has_more))
    mass = np.bincount(lines.owner[bounded], lowest.moments[:, 0, 0], len(lines.theta))
    missing = 1 - mass[lines.owner]
    floor = lines.low + NODES
    sought = line[(missing > 0.05) & (lines.high >= floor + NODES) | np.isinf(floor)]
    if not len(sought):
        return lowest
    lowest.open[np.isin(bounded, sought)] = 0
    floor = floor[sought]
    centre, width = locate(lines, sought, floor, np.maximum(missing[sought], 0.05))
    base = np.where(np.isfinite(floor), floor, 0.0)
    origin, start = base + (centre - base) // NODES * NODES, np.zeros(len(sought))
    arms = (
        _next_sums(lines, Panels(sought, origin, start, start, way + 0 * sought), _REACH * width)
        for way in (-1, 1)
    )
    return Measured.join(lowest, measure(lines, Panels.join(*arms)))


def _next_sums(lines: Lines, panels: Panels, width: np.ndarray) -> Panels:
    """Panels of about this width, on from the open ends and within the domain."""
    up = panels.open > 0
    start = np.where(up, panels.far, panels.near)
    here, line = panels.origin + start, panels.line
    room = np.where(up, lines.high[line] + 1 - here, here - lines.low[line] - NODES)
    width = 2.0 ** np.floor(np.log2(np.maximum(np.minimum(width, room), NODES)))
    near = np.where(up, start, start - width)
    return Panels(line, panels.origin, near, near + width, panels.open * (room > width))[room > 0]


def can_extend(lines: Lines, panels: Panels, urgent: np.ndarray) -> np.ndarray:
    """Which panels have an open end beyond which floats can still tell values apart."""
    near, far = np.abs(panels.near), np.abs(panels.far)
    if lines.discrete:
        return (panels.open != 0) & (np.maximum(near, far) < _LARGEST_WHOLE)
    closest = _closest(panels.origin) * np.where(urgent, _UTMOST, 1.0)
    has_room = np.where(far < near, far > 16 * closest, far < _LARGEST / 16)
    return (panels.open != 0) & has_room


def extended(lines: Lines, panels: Panels) -> Panels:
    """The panels that follow on from open ends."""
    if lines.discrete:
        return _next_sums(lines, panels, np.maximum(np.abs(panels.near), np.abs(panels.far)))
    spread = np.log(panels.far / panels.near)
    gap = np.abs(panels.far) * np.exp(np.copysign(np.clip(2 * np.abs(spread), 3, 30), spread))
    closest = np.minimum(_closest(panels.origin), np.abs(panels.far) / 16)
    far = np.copysign(np.clip(gap, closest, _LARGEST), panels.far)
    return replace(panels, near=panels.far, far=(panels.origin + far) - panels.origin)


def can_divide(lines: Lines, panels: Panels) -> np.ndarray:
    """Which panels are neither exact sums nor down to the spacing of floats."""
    size = np.abs(panels.far - panels.near)
    if lines.discrete:
        return size > NODES
    largest = np.maximum(np.abs(panels.origin + panels.far), np.abs(panels.far))
    return size > 256 * np.spacing(largest)


def divided(lines: Lines, panels: Panels, log_density: np.ndarray, lost: np.ndarray) -> Panels:
    """Two panels for each, cut where the support ends, or where `lost` mass may be, or in half."""
    if lines.discrete:
        return _cut(panels, (panels.near + panels.far) / 2)
    alive = log_density > -np.inf
    changes = alive[:, 1:] != alive[:, :-1]
    step, rows = changes.argmax(axis=1), np.arange(len(alive))
    last_alive = np.maximum(log_density[rows, step], log_density[rows, step + 1])
    ends = (changes.sum(axis=1) == 1) & (last_alive > _UNDERFLOW)
    middle = panels.near * np.sqrt(panels.far / panels.near)
    if lost.any():
        some, seen = panels[lost], log_density[lost].max(axis=1)
        peak = likely_peak(lines, some.line, some.origin + np.stack([some.near, some.far]), seen)
        middle[lost] = np.where(np.isnan(peak), middle[lost], peak - some.origin)
    halves = _cut(panels[~ends], middle[~ends])
    if not ends.any():
        return halves
    return Panels.join(halves, _cut_at_edge(lines, panels[ends], step[ends], alive[ends, 0]))


def _cut(panels: Panels, middle: np.ndarray) -> Panels:
    return Panels.join(
        replace(panels, far=middle, open=np.minimum(panels.open, 0)),
        replace(panels, near=middle, open=np.maximum(panels.open, 0)),
    )


def _cut_at_edge(
    lines: Lines, panels: Panels, step: np.ndarray, starts_alive: np.ndarray
) -> Panels:
    y, rows = panels.origin[:, None] + offsets(panels), np.arange(len(step))
    inside, outside = y[rows, step + ~starts_alive], y[rows, step + starts_alive]
    edge = find_edge(lines, panels.line, inside, outside)
    live = _toward(panels.line, edge, np.where(starts_alive, y[:, 0], y[:, -1]))
    # The empty side is kept, in case mass turns out to be missing.
    gap = edge - panels.origin
    gap += np.copysign(16 * np.spacing(np.abs(edge) + np.abs(gap)), outside - inside)
    sides = _cut(panels, gap)
    is_empty = np.concatenate([~starts_alive, starts_alive])
    is_sound = (sides.far - sides.near) * np.tile(panels.far - panels.near, 2) > 0
    onward = panels[(panels.open != 0) & ~starts_alive]
    return Panels.join(live, sides[is_empty & is_sound], extended(lines, onward))
