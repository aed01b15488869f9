"""What the plots of studies share: scenarios as an axis, and marks that survive grey print."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlik.plot.canvas import plain
from jaxlik.studies.scenarios import text

_MARKERS = "osD^vPX<>*"
_MOST_LETTERS_ACROSS = 70


def style(number: int) -> dict[str, str]:
    """The colour and the marker of one series."""
    return {"color": f"C{number}", "marker": _MARKERS[number % len(_MARKERS)]}


def shift(rank: int, count: int) -> float:
    """How far from its tick one of `count` series stands."""
    return (rank - (count - 1) / 2) * min(0.2, 0.7 / count)


def varying(table: Any, names: Sequence[str]) -> list[str]:
    """The columns among `names` that hold more than one value."""
    return [name for name in names if len(set(map(text, table[name]))) > 1]


def captions(table: Any, names: Sequence[str], separator: str) -> list[str]:
    """For each row, its values in these columns."""
    rows = zip(*(table[name] for name in names), strict=True)
    return [separator.join(plain(text(value)) for value in row) for row in rows] or [""] * len(
        table
    )


def categories(ax: Any, table: Any, names: Sequence[str]) -> tuple[np.ndarray, str]:
    """Put a tick at each combination of these columns. Gives the rows' places and a label."""
    keys = captions(table, names, "\n")
    places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    widest = max(len(line) for key in places for line in key.split("\n"))
    if len(places) * (widest + 1) > _MOST_LETTERS_ACROSS:
        step = -(-len(places) // 40)
        flat = [key.replace("\n", ", ") for key in places]
        ax.set_xticks(range(0, len(places), step), flat[::step], rotation=90, fontsize="small")
    else:
        ax.set_xticks(range(len(places)) if names else [], list(places) if names else [])
    ax.set_xlim(-0.6, len(places) - 0.4)
    return np.array([places[key] for key in keys]), ", ".join(map(plain, names))


def legend_above(ax: Any) -> None:
    """A legend outside the axes, since marks may lie anywhere inside them."""
    _, labels = ax.get_legend_handles_labels()
    columns = max(1, min(len(labels), _MOST_LETTERS_ACROSS // (max(map(len, labels)) + 6)))
    place = {"loc": "lower center", "bbox_to_anchor": (0.5, 1.0), "ncols": columns}
    ax.legend(fontsize="small", frameon=False, **place)
