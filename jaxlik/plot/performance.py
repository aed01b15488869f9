"""How the estimators of a study did, scenario by scenario."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.errors import InputError
from jaxlik.inputs.checks import brief, unknown
from jaxlik.plot.canvas import MUTED, axes, finish, plain
from jaxlik.plot.simulations import categories, legend_above, shift, style, varying
from jaxlik.report import percent
from jaxlik.studies.calibration import Calibration
from jaxlik.studies.measures import Z_95
from jaxlik.studies.tabulation import Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TITLES = {
    "estimates": "estimate",
    "mean": "mean estimate",
    "bias": "bias",
    "relative_bias": "relative bias",
    "emp_se": "empirical SE",
    "model_se": "model SE",
    "mse": "mean squared error",
    "relative_efficiency": "relative efficiency",
    "coverage": "coverage",
    "se_ratio": "model SE over empirical SE",
    "bias_eliminated_coverage": "bias-eliminated coverage",
    "width": "mean width of the interval",
}
_IDEAL = {"bias": 0, "relative_bias": 0, "relative_efficiency": 1, "se_ratio": 1}


def _spreads(ax: Any, result: Study, rows: Any, x: np.ndarray, **marks: Any) -> None:
    """The mean estimate, on bars that hold the middle 50% and 95% of the estimates."""
    shares = [0.025, 0.25, 0.75, 0.975]
    low, first, third, high = np.array(
        [np.quantile(result._estimates(row), shares) for row in rows.index]
    ).T
    ax.vlines(x, low, high, color=marks["color"], linewidth=1)
    ax.vlines(x, first, third, color=marks["color"], linewidth=4, alpha=0.6)
    ax.plot(x, rows["mean"].to_numpy(), linestyle="", markerfacecolor="white", zorder=3, **marks)


def _reference(ax: Any, result: Study, measure: str, places: Any, truths: Any) -> None:
    line = {"color": MUTED, "linestyle": "--", "linewidth": 1, "zorder": 1}
    if measure in ("estimates", "mean"):
        at, first = np.unique(places, return_index=True)
        ax.hlines(truths[first], at - 0.5, at + 0.5, label="truth", **line)
    elif measure.endswith("coverage"):
        ax.axhline(result.level, label=f"nominal {percent(result.level)}", **line)
    elif measure in _IDEAL:
        ax.axhline(_IDEAL[measure], **line)


def study(
    result: Study, measure: str | None = None, *, parameter: str | None = None, ax: Any = None
) -> "Axes":
    """Draw each estimator's estimates, or one measure of them, in each scenario.

    Args:
        result: From `jl.study` or `jl.calibrate`.
        measure: `"estimates"` gives their mean, on bars that hold the middle 50% and 95% of them.
            A measure in `table()`, such as `"coverage"` or `"bias"`, gets its 95% Monte Carlo
            interval. The default is the estimates, or coverage for a calibration.
        parameter: Which one to draw. The default is all where there is one scenario, and otherwise
            the first.
        ax: The axes to draw on.

    Raises:
        InputError: If there is no such parameter, or no estimator has this measure of it.
    """
    if not isinstance(result, Study):
        raise InputError(f"plot.study needs the result of jl.study, not {brief(result)}.")
    is_calibration, table = isinstance(result, Calibration), result._table
    series = "interval" if is_calibration else "estimator"
    measure = measure or ("coverage" if is_calibration else "estimates")
    if measure not in (known := [k for k in _TITLES if k in table or k == "estimates"]):
        raise unknown("measure", measure, known)
    parameters, names = list(table["parameter"].unique()), varying(table, list(result._scenarios))
    if parameter is not None and parameter not in parameters:
        raise unknown("parameter", parameter, parameters)
    if parameter is None and not names and len(parameters) > 1:
        names = ["parameter"]
    else:
        parameter = parameter or parameters[0]
        table = table[table["parameter"] == parameter]
    has_value = np.isfinite(table["mean" if measure == "estimates" else measure].to_numpy())
    if not has_value.any():
        raise InputError(f"No estimator has a finite {measure} to draw. See table().")

    ax = axes(ax)
    places, xlabel = categories(ax, table, names)
    # An estimator keeps its colour in every picture of one study.
    numbers = {label: k for k, label in enumerate(dict.fromkeys(result._table[series]))}
    drawn = list(dict.fromkeys(table[series][has_value]))
    for rank, label in enumerate(drawn):
        own = has_value & np.array([each == label for each in table[series]])
        rows, x = table[own], places[own] + shift(rank, len(drawn))
        marks = {"label": plain(label), "markersize": 5, **style(numbers[label])}
        if measure == "estimates":
            _spreads(ax, result, rows, x, **marks)
        else:
            value, error = rows[measure].to_numpy(), Z_95 * rows[f"{measure}_mcse"].to_numpy()
            ax.errorbar(x, value, error, linestyle="", linewidth=1, capsize=2, **marks)
    _reference(ax, result, measure, places, table["truth"].to_numpy())
    legend_above(ax)
    subject = "" if parameter in (None, "theta") else f" ({plain(parameter)})"
    return finish(ax, xlabel, _TITLES[measure] + subject, legend=False)
