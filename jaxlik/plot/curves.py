"""The likelihood and its derivatives in one parameter."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.fit import Fit
from jaxlik.inputs.checks import choice
from jaxlik.plot.arguments import checked_range, choose, require_fit
from jaxlik.plot.canvas import ACCENT, MAIN, MUTED, axes, finish, plain
from jaxlik.plot.slices import Slice, free_entries
from jaxlik.report import number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABELS = {
    "loglik": "log-likelihood",
    "likelihood": "likelihood, relative to its maximum",
    "score": "score",
    "curvature": "curvature (second derivative)",
}
_POINTS = 400
_MOST_STEPS = 8


def _heights(line: Slice, positions: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """The curve at these positions, and the log-likelihood's second derivative."""
    padded = np.resize(positions, _POINTS)  # one shape, one compilation
    value, score, curvature = line(padded[:, None], order=2)[:, : len(positions)]
    if kind == "likelihood":
        return np.exp(np.minimum(value - line.fit.loglik, 700)), curvature
    return {"loglik": value, "score": score, "curvature": curvature}[kind], curvature


def _draw_steps(ax: Any, line: Slice, path: np.ndarray, kind: str) -> None:
    heights, curvatures = _heights(line, path, kind)
    if kind == "score":
        # A damped step, or one taken on a constrained parameter's free scale, is no tangent's.
        with np.errstate(all="ignore"):
            is_tangent = np.allclose(path[:-1] - (heights / curvatures)[:-1], path[1:])
        xs = np.repeat(path, 2)
        ys = np.column_stack([np.zeros(len(path)), heights]).ravel()
        label = "Newton's tangent steps" if is_tangent else "steps"
        ax.plot(xs, ys, color=ACCENT, linewidth=0.9, label=label)
    ax.plot(path, heights, "o", color=ACCENT, markersize=4, label="iterates")
    span, last = np.ptp(ax.get_xlim()), np.inf
    for step, point in enumerate(zip(path, heights, strict=True)):
        if abs(point[0] - last) > 0.025 * span:
            offset = {"xytext": (4, 5), "textcoords": "offset points"}
            ax.annotate(str(step), point, color=ACCENT, fontsize="small", **offset)
            last = point[0]


def likelihood(
    fit: Fit,
    parameter: str | None = None,
    *,
    kind: str = "loglik",
    steps: bool | None = None,
    between: tuple[float, float] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot the likelihood or a derivative in one parameter, the others at their estimates.

    Args:
        fit: A fitted model.
        parameter: A flat name. It may be left out if only one parameter is free.
        kind: `"loglik"`, `"likelihood"`, `"score"` or `"curvature"`.
        steps: Mark the optimiser's first iterates. On the score they are joined as Newton's
            tangents. By default they are shown on the score of a one-parameter fit.
        between: The range to draw. By default it covers the plausible values and the steps.
        ax: The axes to draw on.
    """
    require_fit(fit, "likelihood")
    choice("kind", kind, tuple(_LABELS))
    line = Slice(fit, choose(fit.names, [parameter], free_entries(fit)))
    steps = kind == "score" and line.is_whole if steps is None else steps
    path = line.path()[: _MOST_STEPS + 1, 0]
    if between is None:
        ends = line.extent(line.scales() * np.array([[-1.0], [1.0]]), fall=5.0)[:, 0]
        shown = np.concatenate([ends, path + 0.03 * (path - line.centre)]) if steps else ends
        between = shown.min(), shown.max()
    grid = np.linspace(*checked_range("between", between), _POINTS)

    ax = axes(ax)
    ax.plot(grid, _heights(line, grid, kind)[0], color=MAIN)
    ax.set_xlim(grid[0], grid[-1])
    if kind == "score":
        ax.axhline(0, color=MUTED, linewidth=0.8)
    label = f"estimate, {number(line.centre[0])}"
    ax.axvline(line.centre[0], color=MUTED, linestyle="--", linewidth=1, label=label)
    if steps:
        _draw_steps(ax, line, path, kind)
    held = "" if line.is_whole else " (other parameters at their estimates)"
    return finish(ax, plain(fit.names[line.entries[0]]) + held, _LABELS[kind])
