"""The log-likelihood in two parameters."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.errors import InputError
from jaxlik.fit import Fit
from jaxlik.inference.penalty import STIFFNESS, Gauge, Pull, footholds
from jaxlik.inference.profile import cut_off
from jaxlik.inputs.checks import choice, fraction
from jaxlik.plot.arguments import checked_range, choose, require_fit
from jaxlik.plot.canvas import ACCENT, axes, finish, plain
from jaxlik.plot.slices import Slice, free_entries
from jaxlik.report import percent
from jaxlik.solvers.verdict import has_maximum

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SIDE = 121
_PROFILED_SIDE = 25
_FALL = 7.0


def _spread(plane: Slice) -> np.ndarray:
    """A matrix that maps the unit circle onto about one standard error of the two estimates."""
    cov = plane.fit.cov.to_numpy()[np.ix_(plane.entries, plane.entries)]
    scales = plane.scales()
    rho = np.clip(np.nan_to_num(cov[0, 1] / scales.prod()), -1 + 1e-9, 1 - 1e-9)
    return scales[:, None] * np.array([[1, 0], [rho, np.sqrt(1 - rho**2)]])


def _box(plane: Slice, path: np.ndarray) -> np.ndarray:
    """The lower and upper ends of both axes."""
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    rays = np.column_stack([np.cos(angles), np.sin(angles)]) @ _spread(plane).T
    ends = plane.extent(rays, _FALL) if plane.is_whole else plane.centre + 4 * rays
    # A distant start would shrink the confidence regions to a dot.
    is_near = (np.abs(path - plane.centre) < 1.5 * np.ptp(ends, axis=0)).all(axis=1)
    shown = np.concatenate([ends, path[is_near]])
    margin = 0.04 * np.ptp(shown, axis=0)
    box = np.array([shown.min(axis=0) - margin, shown.max(axis=0) + margin])
    return np.clip(box, *plane.fit._problem.coordinates.limits[:, plane.entries])


def _profiled(plane: Slice, box: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """The maximum over the other parameters, fitted on a coarse grid and interpolated."""
    from scipy.interpolate import griddata

    problem, solution = plane.fit._problem, plane.fit._solution
    # Whitened, so that a narrow diagonal ridge is resolved as well as a round hill.
    spread, side = _spread(plane), np.linspace(-1, 1, _PROFILED_SIDE)
    whiten = np.linalg.inv(spread).T
    white = 7 * np.stack(np.meshgrid(side, side), axis=-1).reshape(-1, 2)
    targets = np.unique(np.clip(plane.centre + white @ spread.T, *box), axis=0)
    objective, lanes = problem.objective(), np.zeros(len(targets), int)
    start = footholds(problem, solution, objective, lanes[:1], 0.5)
    entries = np.broadcast_to(plane.entries, targets.shape)
    stiffness = np.broadcast_to(STIFFNESS * (whiten**2).sum(axis=1), targets.shape)
    pull = Pull(objective, Gauge(problem, None), lanes, entries, targets, stiffness)
    found, readings, values = pull.settle(start[lanes])
    known = has_maximum(found)
    if known.sum() < 10:
        raise InputError(f"The other parameters cannot be profiled out. {plane.fit.message}")
    points, wanted = ((each - plane.centre) @ whiten for each in (readings[known], grid))
    return griddata(points, values[known], wanted, method="cubic")


def _draw_contours(ax: Any, mesh: Any, heights: np.ndarray, label: str) -> None:
    from matplotlib.ticker import MaxNLocator

    top = np.nanmax(heights)
    floor = min(max(np.nanpercentile(heights, 30), top - 3 * _FALL), top - 1)
    levels = MaxNLocator(12).tick_values(floor, top)
    filled = ax.contourf(*mesh, heights, levels, cmap="Blues", alpha=0.7, extend="min")
    ax.figure.colorbar(filled, ax=ax, label=label)


def _draw_in_depth(ax: Any, mesh: Any, heights: np.ndarray, label: str) -> float:
    top = np.nanmax(heights)
    floor = max(np.nanmin(heights), top - 2.5 * _FALL)
    shown = np.maximum(heights, floor)
    ax.computed_zorder = False
    ax.plot_surface(*mesh, shown, cmap="Blues", vmin=floor - 3, rcount=60, ccount=60, alpha=0.9)
    ax.set(zlabel=label, zlim=(floor, top))
    ax.set_box_aspect(None, zoom=0.88)
    ax.locator_params(nbins=5)
    return floor


def surface(
    fit: Fit,
    x: str | None = None,
    y: str | None = None,
    *,
    kind: str = "contour",
    levels: Sequence[float] = (0.5, 0.95, 0.99),
    path: bool = True,
    xlim: tuple[float, float] | None = None,
    ylim: tuple[float, float] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot the log-likelihood in two parameters, maximised over any others.

    Args:
        fit: A fitted model.
        x: A flat name. It may be left out, with `y`, if only two parameters are free.
        y: Another flat name.
        kind: `"contour"` or `"3d"`.
        levels: The joint likelihood-ratio confidence regions to outline. A fit with a sandwich, or
            without a maximum, gets none.
        path: Draw the optimiser's path.
        xlim: The range of `x`.
        ylim: The range of `y`.
        ax: The axes to draw on; for `"3d"`, made with `projection="3d"`.
    """
    require_fit(fit, "surface")
    in_depth = choice("kind", kind, ("contour", "3d")) == "3d" or getattr(ax, "name", "") == "3d"
    if in_depth and ax is not None and getattr(ax, "name", "") != "3d":
        raise InputError("kind='3d' needs axes made with projection='3d'.")
    levels = sorted({fraction("levels", level) for level in np.atleast_1d(levels)})
    plane = Slice(fit, choose(fit.names, [x, y], free_entries(fit)))
    if fit._problem.coordinates.held[plane.entries].any():
        raise InputError("A surface needs two free parameters, but this fit holds one fixed.")
    iterates = plane.path() if path else plane.centre[None]
    box = _box(plane, iterates)
    for column, (name, given) in enumerate({"xlim": xlim, "ylim": ylim}.items()):
        box[:, column] = checked_range(name, box[:, column] if given is None else given)
    mesh = np.meshgrid(*np.linspace(box[0], box[1], _SIDE).T)
    grid = np.stack(mesh, axis=-1).reshape(-1, 2)
    with np.errstate(all="ignore"):
        heights = plane(grid)[0] if plane.is_whole else _profiled(plane, box, grid)
    if np.isnan(heights := heights.reshape(_SIDE, _SIDE)).all():
        raise InputError("The likelihood is not finite anywhere within xlim and ylim.")

    label = "log-likelihood" if plane.is_whole else "profile log-likelihood"
    ax = axes(ax, **({"projection": "3d"} if in_depth else {}))
    ax.set(xlim=box[:, 0], ylim=box[:, 1])
    if in_depth:
        floor = _draw_in_depth(ax, mesh, heights, label)
        iterates = np.column_stack([iterates, fit._search.values[-len(iterates) :]])
        is_within = ((iterates[:, :2] >= box[0]) & (iterates[:, :2] <= box[1])).all(axis=1)
        iterates = np.maximum(iterates, [-np.inf, -np.inf, floor])[is_within]
    else:
        _draw_contours(ax, mesh, heights, label)
    if levels and fit.cov_type != "sandwich" and has_maximum(fit._solution)[0]:
        texts = {fit.loglik - cut_off(level, df=2): percent(level) for level in levels[::-1]}
        lines = ax.contour(*mesh, heights, list(texts), colors="k", linewidths=1, linestyles="-")
        if not in_depth:
            ax.clabel(lines, fmt=texts, fontsize="small")
        regions = ", ".join(map(percent, levels)) if in_depth else "confidence"
        ax.plot([], [], color="k", linewidth=1, label=f"{regions} regions")
    if path:
        ax.plot(*iterates.T, "o-", color=ACCENT, markersize=4, linewidth=1, label="iterates")
    top = [*plane.centre, fit.loglik][: 2 + in_depth]
    ax.plot(*top, "*", color="w", markeredgecolor="k", markersize=12, label="estimate")
    xlabel, ylabel = (plain(fit.names[entry]) for entry in plane.entries)
    return finish(ax, xlabel, ylabel)
