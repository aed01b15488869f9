"""The distribution of a test statistic under the null."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.errors import InputError
from jaxlik.inputs.checks import unknown
from jaxlik.plot.canvas import ACCENT, MAIN, axes, finish, plain
from jaxlik.report import number
from jaxlik.resampling.significance import ResamplingTest

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BARS = 50


def _bars(values: np.ndarray, observed: float, tie: float) -> tuple[np.ndarray, np.ndarray, float]:
    """The bars' centres, each value's bar, and their width. A few values get a bar each."""
    low, high = values.min(), values.max()
    steps = np.round((values - low) / (max(1e-4 * (high - low), tie) or 1.0))
    _, firsts, bar = np.unique(steps, return_index=True, return_inverse=True)
    if len(firsts) <= _BARS:
        centres = values[firsts]
        span = np.ptp([*centres, *[observed] * bool(np.isfinite(observed))]) or abs(low) or 1.0
        return centres, bar, span / 80
    width = (high - low) / _BARS
    gaps = np.diff(values[firsts])
    if (lattice := np.median(gaps)) < width and np.ptp(gaps[gaps < 1.5 * lattice]) < 1e-3 * lattice:
        width = np.round(width / lattice) * lattice  # or the bars would rise and fall in a comb
        low -= lattice / 2
    bar = ((values - low) // width).astype(int)
    return low + width * (np.arange(bar.max() + 1) + 0.5), bar, width


def permutation(test: ResamplingTest, name: str | None = None, *, ax: Any = None) -> "Axes":
    """Draw a test's replicates, with the observed value and the tail that gives the p-value.

    Args:
        test: From `jl.permutation_test` or `jl.bootstrap_test`.
        name: Which of several statistics to draw. The default is the first.
        ax: The axes to draw on.

    Raises:
        InputError: If there is no such statistic, or none of its replicates is finite.
    """
    if not isinstance(test, ResamplingTest):
        raise InputError(
            f"plot.permutation needs the result of jl.permutation_test or jl.bootstrap_test, not "
            f"{test!r:.60}."
        )
    if name is not None and name not in test._names:
        raise unknown("statistic", name, test._names)
    k = 0 if name is None else test._names.index(name)
    every, observed, tie = test._values[:, k], test._observed[k], test._tolerance[k]
    if not len(values := every[np.isfinite(every)]):
        raise InputError("No replicate of this statistic is finite, so there is nothing to draw.")
    above, below = values >= observed - tie, values <= observed + tie
    is_upper = {"greater": True, "less": False}.get(test.alternative, above.sum() <= below.sum())
    in_tail = above if is_upper else below
    centres, bar, width = _bars(values, observed, tie)
    tail, rest = (
        np.bincount(bar[part], minlength=len(centres)) / len(every) for part in (in_tail, ~in_tail)
    )
    ax = axes(ax)
    doubled = "half of " if test.alternative == "two-sided" else ""
    lost = f" ({len(every) - len(values):,} not finite)" if len(values) < len(every) else ""
    ax.bar(centres, rest, width, bottom=tail, color=MAIN, alpha=0.55, label=f"replicates{lost}")
    label = f"tail: {doubled}p = {number(test._pvalues[0][k], 3)}"
    ax.bar(centres, tail, width, color=ACCENT, alpha=0.75, label=label)
    if np.isfinite(observed):
        ax.axvline(observed, color=ACCENT, linestyle="--", label=f"observed: {number(observed)}")
    ax.set_ylim(0, 1.08 * (tail + rest).max())
    ax.set_title(test._title)
    what = "likelihood ratio" if test._null else test._names[k]
    xlabel = "statistic" if what == "theta" else plain(what)
    return finish(ax, xlabel, f"share of {len(every):,} {test._data_sets.description}")
