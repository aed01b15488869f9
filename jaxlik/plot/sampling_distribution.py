"""The bootstrap distribution of an estimate."""

from typing import TYPE_CHECKING

import numpy as np

from jaxlik.errors import InputError
from jaxlik.plot.arguments import position
from jaxlik.plot.bars import bars, drawable
from jaxlik.plot.canvas import ACCENT, MAIN, axes, finish, plain
from jaxlik.report import number, percent
from jaxlik.resampling.bootstrap.result import Bootstrap

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SPELLINGS = {"bca": "BCa", "bc": "BC"}


def bootstrap(
    result: Bootstrap,
    name: str | None = None,
    *,
    level: float = 0.95,
    method: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a bootstrap's replicates, with the estimate and its confidence interval.

    Args:
        result: From `jl.bootstrap`.
        name: Which of several quantities to draw. The default is the first.
        level: The confidence level.
        method: The kind of interval, as for `confint`.
        ax: The axes to draw on.

    Raises:
        InputError: If there is no such quantity, or none of its replicates is finite.
    """
    if not isinstance(result, Bootstrap):
        raise InputError(
            f"jl.plot.bootstrap needs the result of jl.bootstrap, not {type(result).__name__}."
        )
    k = position(result.names, name, "quantity")
    estimate, limits = result._subject.estimate[k], result._limits(level, method)
    values, label = drawable(result._values[:, k])
    centres, bar, width = bars(values, estimate, 1e-12 * abs(estimate))
    shares = np.bincount(bar, minlength=len(centres)) / result.n_resamples

    ax = axes(ax)
    ax.bar(centres, shares, width, color=MAIN, alpha=0.55, label=label)
    ax.axvline(estimate, color="k", linewidth=1.2, label=f"estimate: {number(estimate)}")
    ends, used = limits.values[:, k], _SPELLINGS.get(limits.methods[k], limits.methods[k])
    label = f"{percent(level)} {used} interval: {number(ends[0])} to {number(ends[1])}"
    height = {"ymin": 0, "ymax": 1.35 * shares.max()}
    ax.vlines(ends[np.isfinite(ends)], **height, color=ACCENT, linestyle="--", label=label)
    ax.set_ylim(**height)  # with room for the legend
    if len(centres) == 1:
        ax.margins(x=5)
    xlabel = "estimate" if result.names == ["theta"] else plain(result.names[k])
    return finish(ax, xlabel, f"share of {result.n_resamples:,} resamples ({result.kind})")
