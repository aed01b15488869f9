"""How a fit approached its estimate."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxlik.fit import Fit
from jaxlik.plot.arguments import choose, require_fit
from jaxlik.plot.canvas import MAIN, axes, finish, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_MARKERS = 60


def history(
    fit: Fit, parameters: str | Sequence[str] | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Plot the log-likelihood, or some parameters, at each iteration.

    Args:
        fit: A fitted model.
        parameters: A flat name or several, to plot in place of the log-likelihood.
        ax: The axes to draw on.
    """
    from matplotlib.ticker import MaxNLocator

    require_fit(fit, "history")
    names = [parameters] if isinstance(parameters, str) else list(parameters or ())
    entries, values = choose(fit.names, names, []), fit.history.to_numpy()
    style = "o-" if len(values) <= _MOST_MARKERS else "-"
    ax = axes(ax)
    if not names:
        ax.plot(values[:, -1], style, color=MAIN, markersize=4)
    for name, entry in zip(names, entries, strict=True):
        ax.plot(values[:, entry], style, markersize=4, label=plain(name))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set_title(f"{fit._search.settings.name}: {fit.status}")
    label = plain(names[0]) if len(names) == 1 else "value" if names else "log-likelihood"
    return finish(ax, "iteration", label, legend=len(names) > 1)
