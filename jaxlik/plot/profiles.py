"""The profile likelihood of a parameter or a derived quantity."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.errors import InputError
from jaxlik.fit import Fit
from jaxlik.inference.covariance import require_trust
from jaxlik.inference.profile import cut_off, profile_curve, profile_limits
from jaxlik.inputs.checks import fraction
from jaxlik.plot.arguments import checked_range, choose, require_fit
from jaxlik.plot.canvas import ACCENT, MAIN, MUTED, axes, finish, plain
from jaxlik.plot.slices import free_entries
from jaxlik.report import number, percent
from jaxlik.solvers.verdict import has_maximum

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 100


def _range(estimate: float, se: float, inner: np.ndarray, outer: np.ndarray) -> tuple[float, float]:
    """A range that shows the interval `inner`, and as much of `outer` as leaves it readable."""
    known = inner[np.isfinite(inner)]
    if len(known) == 2:
        low, high = known + np.ptp(known) * np.array([-0.4, 0.4])
    elif len(known):  # the estimate may have run far off along the open side
        gap = np.nan_to_num(abs(outer[np.isfinite(inner)][0] - known[0]), posinf=0.0)
        reach = 3 * abs(estimate - known[0]) if se > 0 else 6 * gap
        low, high = known[0] + (reach or 1 + abs(known[0])) * np.array([-1, 1])
    else:
        low, high = estimate + (4 * se if se > 0 else 1 + abs(estimate)) * np.array([-1, 1])
    return np.fmax(low, outer[0]), np.fmin(high, outer[1])


def profile(
    fit: Fit,
    parameter: str | None = None,
    *,
    of: Any = None,
    level: float = 0.95,
    between: tuple[float, float] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot a profile log-likelihood with its interval, beside the Wald approximation.

    Args:
        fit: A fitted model.
        parameter: A flat name, or the name of one of the quantities that `of` gives. It may be
            left out where there is only one.
        of: A function of the parameters, as for `Fit.confint`.
        level: The confidence level of the interval.
        between: The range to draw.
        ax: The axes to draw on.
    """
    require_fit(fit, "profile")
    require_trust(fit.cov_type, "A profile", "Fit again without the sandwich to see it.")
    problem, solution, derived = fit._problem, fit._solution, fit._derive(of)
    if not has_maximum(solution)[0]:
        raise InputError(f"A profile needs a maximum to start from. {fit.message}")
    table, cut = fit.table(fraction("level", level), of=of), cut_off(level)
    names = list(table.index)
    (entry,) = choose(names, [parameter], free_entries(fit) if of is None else range(len(names)))
    estimate, se = table[["estimate", "se"]].iloc[entry]
    inner, outer = (
        np.ravel(profile_limits(problem, solution, each, derived, entries=np.array([entry]))[:2])
        for each in (level, 1 - (1 - level) / 20)
    )
    if inner[0] == inner[1]:
        raise InputError(f"{names[entry]} is fixed, so it has no profile.")
    ends = _range(estimate, se, inner, outer) if between is None else between
    grid = np.linspace(*checked_range("between", ends), _POINTS)
    positions, values = profile_curve(problem, solution, derived, entry, grid)

    ax = axes(ax)
    ax.plot(positions, values - fit.loglik, color=MAIN, label="profile")
    if se > 0:
        ax.plot(grid, -0.5 * ((grid - estimate) / se) ** 2, ":", color=MUTED, label="Wald")
    label = f"{percent(level)} interval: {number(inner[0])} to {number(inner[1])}"
    ax.axhline(-cut, color=ACCENT, linestyle="--", linewidth=1, label=label)
    ax.axvspan(*np.clip(inner, grid[0], grid[-1]), color=MAIN, alpha=0.08, linewidth=0)
    top = max(0.0, values.max(initial=-np.inf) - fit.loglik)
    ax.set(xlim=grid[[0, -1]], ylim=(-2.5 * cut, top + 0.15 * cut))
    name = "derived quantity" if of is not None and names == ["theta"] else names[entry]
    return finish(ax, plain(name), "profile log-likelihood, less the maximum")
