"""Turning measured panels into cells: atoms, and pieces with a polynomial quantile function."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from jaxlik.likelihood.response.density import Lines
from jaxlik.likelihood.response.panels import Measured, Records
from jaxlik.likelihood.response.rules import NODES, basis, integrated, lobatto, summation

DEGREE = 5
# The largest error of a distribution function, and the same relative to one piece.
_ERROR, _RELATIVE_ERROR = 2e-8, 1e-3
_FAINT, _NEGLIGIBLE = 1e-10, 1e-14
_LEAST_ATOM = 1e-13
_MOST_HALVINGS = 30
# The quantile function is fitted at every other one of these, and checked at the rest.
_KNOTS = (1 - np.cos(np.linspace(0, np.pi, 2 * DEGREE + 1))) / 2


@dataclass
class Cells(Records):
    """Parts of lines, each with its mass and a way to draw within it.

    Attributes:
        shape: An atom's value alone. Otherwise an origin, a scale and the coefficients of a
            polynomial q in a uniform number: the draw is origin + scale * exp(q), or for whole
            numbers origin + floor(q), with q at most the scale.
    """

    line: np.ndarray
    mass: np.ndarray
    shape: np.ndarray


def widened(shape: np.ndarray) -> np.ndarray:
    """The shapes of cells, with atoms as constant polynomials."""
    return np.pad(shape, ((0, 0), (0, DEGREE + 3 - shape.shape[1])))


def atoms(line: np.ndarray, first: np.ndarray, masses: np.ndarray) -> Cells:
    """The cells of runs of whole numbers that start at `first`."""
    run, step = np.nonzero(masses > _LEAST_ATOM)
    return Cells(line[run], masses[run, step], (first[run] + step)[:, None])


def whole_cells(lines: Lines, panels: Measured, most_atoms: float) -> Cells:
    """Cells for whole numbers: every one of them, or if they are too many, pieces where smooth."""
    panels = panels[np.abs(panels.moments[:, 0, 0]) > _NEGLIGIBLE]
    width, first = panels.far - panels.near, panels.origin + panels.near
    exact = width == NODES
    cells = atoms(panels.line[exact], first[exact], panels.values[exact])
    line, width, first, values = (x[~exact] for x in (panels.line, width, first, panels.values))
    if width.sum() <= most_atoms:
        runs = (width // NODES).astype(int)
        step = np.arange(runs.sum()) - np.repeat(np.cumsum(runs) - runs, runs)
        line, first = np.repeat(line, runs), np.repeat(first, runs) + NODES * step
        masses = np.exp(lines(line, first[:, None] + np.arange(NODES))[0])
        return Cells.join(cells, atoms(line, first, masses))
    for size in np.unique(width):
        series = values[width == size] @ summation(int(size)).series
        values[width == size] = series @ basis(lobatto().nodes).T
    panel, mass, quantile = _inverted(values)
    shape = np.column_stack([first[panel], width[panel] - 1, quantile * width[panel, None]])
    cells.shape = widened(cells.shape)
    return Cells.join(cells, Cells(line[panel], mass, shape))


def real_cells(panels: Measured) -> Cells:
    """Cells for real numbers, with the power laws beyond open ends."""
    ends = panels[(panels.open != 0) & (panels.rest[:, 0, 0] > _NEGLIGIBLE)]
    e_folds = -np.log(_NEGLIGIBLE)
    beyond = ends.rest[:, 0, :1] * e_folds * np.exp(-e_folds * lobatto().nodes)
    spread = np.log(panels.far / panels.near)
    spread = np.append(spread, np.copysign(e_folds / ends.decay, np.log(ends.far / ends.near)))
    line, origin = np.append(panels.line, ends.line), np.append(panels.origin, ends.origin)
    panel, mass, quantile = _inverted(np.vstack([panels.values, beyond]))
    scale = np.append(panels.near, ends.far)[panel]
    shape = np.column_stack([origin[panel], scale, quantile * spread[panel, None]])
    return Cells(line[panel], mass, shape)


@cache
def _operators() -> tuple[np.ndarray, np.ndarray]:
    """From values at the nodes to those of the two halves, and to the mass below each knot."""
    nodes, series = lobatto()
    halves = series @ basis(np.append(nodes, nodes + 1) / 2).T / 2
    return halves, integrated(series.T[..., None], _KNOTS).T


def _through(t: np.ndarray, u: np.ndarray) -> np.ndarray:
    """Coefficients, by row and the constant first, of polynomials that are u[k] at t[k]."""
    differences = np.tile(u[:, None], t.shape[1])
    for k in range(1, len(u)):
        differences[k:] = (differences[k:] - differences[k - 1 : -1]) / (t[k:] - t[:-k])
    for k in reversed(range(len(u) - 1)):
        differences[k:-1] -= t[k] * differences[k + 1 :]
    return differences


def _inverted(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Halve densities on [0, 1] until a polynomial gives each piece's quantiles.

    Returns:
        For each piece, the density that it is part of, its mass and its polynomial.
    """
    halves, cumulative = _operators()
    source, start, pieces = np.arange(len(values)), np.zeros(len(values)), []
    for depth in range(_MOST_HALVINGS + 1):
        below = cumulative @ values.T
        mass, t = below[-1], below / below[-1]
        quantile = _through(t[::2], _KNOTS[::2])
        fitted = np.polynomial.polynomial.polyval(t[1::2], quantile, tensor=False)
        miss = np.abs(fitted - _KNOTS[1::2, None])
        error = (miss * np.diff(below[::2], axis=0) / np.diff(_KNOTS[::2])[:, None]).max(axis=0)
        fits = (miss.max(axis=0) < _RELATIVE_ERROR) & (np.diff(below, axis=0) > 0).all(axis=0)
        quantile[:, ~fits] = np.eye(DEGREE + 1)[:, 1:2]
        is_faint = np.abs(below).max(axis=0) < _FAINT
        done = fits & (error < _ERROR) | is_faint | (depth == _MOST_HALVINGS)
        kept = done & (mass > _NEGLIGIBLE)
        quantile = quantile.T[kept] / 2**depth
        quantile[:, 0] += start[kept]
        pieces.append((source[kept], mass[kept], quantile))
        if done.all():
            break
        values, source = (values[~done] @ halves).reshape(-1, NODES), np.repeat(source[~done], 2)
        start = (start[~done, None] + [0, 0.5 / 2**depth]).ravel()
    source, mass, quantile = map(np.concatenate, zip(*pieces, strict=True))
    return source, mass, quantile
