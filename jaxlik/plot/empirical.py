"""The empirical distribution function."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.errors import InputError
from jaxlik.inputs.checks import brief, fraction, listing
from jaxlik.inputs.layout import Path
from jaxlik.inputs.source import Samples, Source, column_name
from jaxlik.inputs.table import Table
from jaxlik.plot.canvas import ACCENT, axes, finish, plain
from jaxlik.report import percent
from jaxlik.tracing.reading import read

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_STEPS = 10_000


def _path(source: Source, column: Any) -> Path:
    if column is not None:
        return source.find(column, "column")
    if len(paths := list(source.paths())) != 1:
        raise InputError(f"Say which column to plot, by name: {listing(p[0] for p in paths)}.")
    return paths[0]


def _nothing(data: Any) -> float:
    return 0.0


def _read(data: Any, column: Any, weights: Any, missing: str) -> Table:
    source = Source(data)
    path = _path(source, column)
    options: dict[str, Any] = {"also": [path], "weights": weights, "missing": missing}
    table = read(_nothing, source, "The plot", **options)[1]
    if (shape := table.columns[0].shape)[1:] not in ((), (1,)) or not shape:
        raise InputError(
            f"The plot needs one number a row, but {column_name(path)} has shape {shape}."
        )
    return table


def _steps(table: Table) -> tuple[np.ndarray, np.ndarray, float]:
    """Where the function steps, its height from there on, and the number of observations."""
    places, which = np.unique(table.columns[0].ravel().astype(float), return_inverse=True)
    totals = np.cumsum(np.bincount(which, table.weights))
    heights, finite = totals / totals[-1], np.isfinite(places)
    if not finite.any():
        raise InputError("No value is finite, so there is nothing to draw.")
    # Steps too small to see are merged, or a long sample would take minutes to draw.
    rises = np.diff(np.floor(heights * _MOST_STEPS), prepend=-1) > 0
    margin = 0.05 * (np.ptp(places[finite]) or 1.0)
    ends = places[finite][[0, -1]] + [-margin, margin]
    first, last = heights[0] * (places[0] == -np.inf), heights[finite][-1]
    shown = finite & rises
    return np.r_[ends[0], places[shown], ends[1]], np.r_[first, heights[shown], last], totals[-1]


def ecdf(
    data: Any,
    column: Any = None,
    *,
    level: float | None = 0.95,
    cdf: Callable[[np.ndarray], Any] | None = None,
    weights: Any = None,
    missing: str = "raise",
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot the empirical distribution function, in a band that holds the whole true one.

    The band is Dvoretzky, Kiefer and Wolfowitz's: sqrt(log(2 / (1 - level)) / (2 n)) to each side.

    Args:
        data: Numbers, a table, or `jl.Samples`, of which each gets a curve.
        column: The column of a table to plot.
        level: The band's confidence level, or None for no band.
        cdf: A distribution function to draw for comparison.
        weights: A column's name or an array. Weight w means w identical rows.
        missing: `"raise"`, or `"drop"` to leave out rows with a missing value.
        ax: The axes to draw on.
    """
    level = None if level is None else fraction("level", level)
    if cdf is not None and not callable(cdf):
        raise InputError(f"cdf must be a function, such as scipy.stats.norm.cdf, not {brief(cdf)}.")
    samples = data if isinstance(data, Samples) else [data]
    tables = [_read(sample, column, weights, missing) for sample in samples]
    curves = [_steps(table) for table in tables]
    low, high = min(x[0] for x, _, _ in curves), max(x[-1] for x, _, _ in curves)

    ax = axes(ax)
    for k, (x, heights, n) in enumerate(curves):
        x[0], x[-1] = low, high
        name = f"sample {k}" if len(curves) > 1 else "data"
        (line,) = ax.step(x, heights, where="post", label=f"{name}, n = {n:,.10g}")
        if level is not None:
            reach = np.sqrt(np.log(2 / (1 - level)) / (2 * n))
            band = (heights - reach).clip(0), (heights + reach).clip(None, 1)
            label = f"{percent(level)} simultaneous band" if k == len(curves) - 1 else None
            style = {"color": line.get_color(), "alpha": 0.2, "linewidth": 0}
            ax.fill_between(x, *band, step="post", label=label, **style)
    if cdf is not None:
        grid = np.linspace(low, high, 400)
        ax.plot(grid, np.asarray(cdf(grid)), "--", color=ACCENT, linewidth=1.2, label="reference")
    ax.set_ylim(-0.02, 1.02)
    ax.margins(x=0)
    quantity = (tables[0].paths[0] or [getattr(samples[0], "name", None) or "value"])[-1]
    return finish(ax, plain(quantity), "cumulative probability")
