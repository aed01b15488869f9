"""Finding rows whose densities differ only in location and scale, so that they share one table."""

import numpy as np

from jaxlik.likelihood.response.density import Lines
from jaxlik.likelihood.response.panels import Measured, offsets
from jaxlik.likelihood.response.rules import basis, integrated, lobatto

_TOTAL_VARIATION = 1e-7
_LEAST_ROWS = 16
_MOST_MISSES = 3


def _quantile(panels: Measured, level: float) -> np.ndarray:
    """A quantile of each line, in order. A wrong one is harmless, since matches are checked."""
    order = np.lexsort((panels.origin + (panels.near + panels.far) / 2, panels.line))
    line, is_rising = panels.line[order], (panels.far > panels.near)[order]
    inner, rest = panels.moments[order, 0, 0], (panels.rest[:, 0, 0] * panels.open)[order]
    starts = np.flatnonzero(np.diff(line, prepend=-1))
    before = np.cumsum(inner + rest) - (inner + rest)
    here = np.searchsorted(before, before[starts] + level, side="right") - 1
    wanted = before[starts] + level - before[here]
    wanted = np.where(is_rising[here], wanted, (inner + rest)[here] - wanted)
    chosen = panels[order[here]]
    nodes, series = lobatto()
    series = chosen.values @ series
    rough = np.cumsum(chosen.values * lobatto().weights, axis=1)
    u = nodes[np.argmax(rough >= wanted[:, None], axis=1)]
    for _ in range(5):
        u = np.clip(u - (integrated(series.T, u) - wanted) / (basis(u) * series).sum(axis=1), 0, 1)
    return chosen.origin + chosen.near * (chosen.far / chosen.near) ** u


def likenesses(lines: Lines, panels: Measured) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each line, the line that it copies (perhaps itself), a shift and a stretch."""
    count = len(lines.owner)
    model, shift, stretch = np.arange(count), np.zeros(count), np.ones(count)
    waiting = np.unique(panels.line)
    if len(waiting) < _LEAST_ROWS or lines.slots.shape[1] > 1:
        return model, shift, stretch
    first, second = lines.low.copy(), lines.high.copy()
    for mark, level in ((first, 0.25), (second, 0.75)):
        if np.isinf(mark).any():
            mark[waiting] = np.where(
                np.isinf(mark[waiting]), _quantile(panels, level), mark[waiting]
            )
    misses = 0
    while len(waiting) >= _LEAST_ROWS and misses < _MOST_MISSES:
        original, waiting = waiting[0], waiting[1:]
        own = panels[panels.line == original]
        ratio = (second - first) / (second - first)[original]
        moved = first - ratio * first[original]
        y, masses = own.origin[:, None] + offsets(own), own.values * lobatto().weights
        gap, alike = np.zeros(count), waiting
        for k in np.argsort(-own.moments[:, 0, 0]):
            counted = masses[k] > 0
            if own.moments[k, 0, 0] < 1e-3 * _TOTAL_VARIATION:
                break
            theirs = lines(alike, moved[alike, None] + ratio[alike, None] * y[k])[0]
            change = theirs + np.log(ratio[alike, None]) - own.log_density[k]
            gap[alike] += np.abs(np.expm1(change[:, counted])) @ masses[k, counted]
            alike = alike[gap[alike] < _TOTAL_VARIATION]
        model[alike], shift[alike], stretch[alike] = original, moved[alike], ratio[alike]
        waiting = np.setdiff1d(waiting, alike)
        misses += len(alike) < _LEAST_ROWS
    return model, shift, stretch
