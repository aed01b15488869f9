"""Power against one value of the scenario."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.errors import InputError
from jaxlik.inputs.checks import brief, unknown
from jaxlik.plot.canvas import ACCENT, MUTED, axes, finish, plain
from jaxlik.plot.simulations import captions, categories, legend_above, shift, style, varying
from jaxlik.studies.measures import wilson_limits
from jaxlik.studies.rejection import Power
from jaxlik.studies.search import SampleSize

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _is_numeric(column: Any) -> bool:
    return column.dtype.kind in "iuf" and bool(np.isfinite(column).all())


def power(result: Power, x: str | None = None, *, ax: Any = None) -> "Axes":
    """Draw power curves, each with its pointwise 95% Monte Carlo band.

    Args:
        result: From `jl.power` or `jl.sample_size`.
        x: The scenario value along the axis. The default is the number that takes the most values.
            There is a curve for each combination of the others.
        ax: The axes to draw on.

    Raises:
        InputError: If there is no such scenario value.
    """
    if not isinstance(result, Power):
        raise InputError(
            f"plot.power needs the result of jl.power or jl.sample_size, not {brief(result)}."
        )
    table, names = result._table, list(result._scenarios)
    if x is not None and x not in names:
        raise unknown("scenario value", x, names)
    moving = varying(table, names)
    if x is None and names:
        x = max(moving or names, key=lambda k: (_is_numeric(table[k]), table[k].map(str).nunique()))
    others = [name for name in moving if name != x]
    ax, is_curve = axes(ax), x is not None and _is_numeric(table[x])
    if is_curve:
        places, xlabel = table[x].to_numpy(), plain(x)
        ax.locator_params("x", integer=places.dtype.kind != "f")
    else:
        places, xlabel = categories(ax, table, [] if x is None else [x])
    shares = table["power"].to_numpy()
    counts = table["n_simulations"] if isinstance(result, SampleSize) else result.n_simulations
    limits = wilson_limits(shares, np.asarray(counts))
    keys = np.array(captions(table, others, "\n"))
    curves = list(dict.fromkeys(keys))
    for number, key in enumerate(curves):
        rows = np.flatnonzero(keys == key)
        rows = rows[np.argsort(places[rows], kind="stable")]
        pairs = zip(others, key.split("\n"), strict=False)
        label = ", ".join(f"{plain(name)} = {value}" for name, value in pairs)
        marks: Any = {"label": label or None, "markersize": 4, **style(number)}
        if is_curve and len(rows) > 1 and not isinstance(result, SampleSize):  # too sparse to join
            ax.plot(places[rows], shares[rows], **marks)
            ax.fill_between(places[rows], *limits[:, rows], color=marks["color"], alpha=0.2, lw=0)
        else:
            at = places[rows] + (0 if is_curve else shift(number, len(curves)))
            errors = np.abs(limits[:, rows] - shares[rows])
            ax.errorbar(at, shares[rows], errors, ls="", capsize=2, **marks)
    if isinstance(result, SampleSize):
        ax.axhline(result.target, color=MUTED, ls="--", lw=1, label=f"target {result.target:g}")
        ax.axvline(result.n, color=ACCENT, ls=":", label=f"n = {result.n:,}")
    else:
        ax.axhline(result.alpha, color=MUTED, ls="--", lw=1, label=f"alpha {result.alpha:g}")
        ax.set_ylim(0, 1.02 if limits.max() > 0.5 else None)
    legend_above(ax)
    return finish(ax, xlabel, "power", legend=False)
