"""The distribution of a test statistic under the null."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.errors import InputError
from jaxlik.plot.arguments import position
from jaxlik.plot.bars import bars, drawable
from jaxlik.plot.canvas import ACCENT, MAIN, axes, finish, plain
from jaxlik.report import number
from jaxlik.resampling.significance import ResamplingTest

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
            f"jl.plot.permutation needs the result of jl.permutation_test or jl.bootstrap_test, "
            f"not {type(test).__name__}."
        )
    k = position(test._names, name, "statistic")
    every, observed, tie = test._values[:, k], test._observed[k], test._tolerance[k]
    values, drawn = drawable(every)
    above, below = values >= observed - tie, values <= observed + tie
    is_upper = {"greater": True, "less": False}.get(test.alternative, above.sum() <= below.sum())
    in_tail = above if is_upper else below
    centres, bar, width = bars(values, observed, tie)
    tail, rest = (
        np.bincount(bar[part], minlength=len(centres)) / len(every) for part in (in_tail, ~in_tail)
    )
    ax = axes(ax)
    doubled = ", doubled" if test.alternative == "two-sided" else ""
    ax.bar(centres, rest, width, bottom=tail, color=MAIN, alpha=0.55, label=drawn)
    label = f"tail{doubled}: p = {number(test._pvalues[0][k], 3)}"
    ax.bar(centres, tail, width, color=ACCENT, alpha=0.75, label=label)
    if np.isfinite(observed):
        ax.axvline(observed, color=ACCENT, linestyle="--", label=f"observed: {number(observed)}")
    ax.set_ylim(0, 1.2 * (tail + rest).max())
    ax.set_title(test._title)
    what = "likelihood ratio" if test._null else test._names[k]
    xlabel = "statistic" if what == "theta" else plain(what)
    return finish(ax, xlabel, f"share of {len(every):,} {test._data_sets.description}")
