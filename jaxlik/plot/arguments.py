"""Checks of the arguments that several plots take."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlik.errors import InputError
from jaxlik.fit import Fit
from jaxlik.inputs.checks import brief, listing, unknown


def require_fit(fit: Any, plot: str) -> None:
    """Refuse anything but a `Fit`."""
    if not isinstance(fit, Fit):
        raise InputError(f"jl.plot.{plot} needs the result of model.fit, not {type(fit).__name__}.")


def choose(names: Sequence[str], given: Sequence[Any], candidates: Sequence[int]) -> list[int]:
    """The positions of the given names. They may be None if `candidates` leave no choice."""
    if all(name is None for name in given) and len(candidates) == len(given):
        return list(candidates)
    if any(name is None for name in given):
        what = "which one" if len(given) == 1 else "which two"
        raise InputError(f"Say {what} to plot, by name: {listing(names[k] for k in candidates)}.")
    for name in given:
        if name not in names:
            raise unknown("parameter", name, names)
    if len(set(given)) < len(given):
        raise InputError(f"Name two different parameters, not {given[0]!r} twice.")
    return [names.index(name) for name in given]


def checked_range(argument: str, given: Any) -> tuple[float, float]:
    """Two finite, increasing numbers."""
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        low = high = np.nan
    if not -np.inf < low < high < np.inf:
        raise InputError(f"{argument} must be two finite numbers, (low, high), not {brief(given)}.")
    return low, high


def position(names: Sequence[str], name: Any, kind: str) -> int:
    """Which column of replicates to draw: by default the first."""
    if name is not None and name not in names:
        raise unknown(kind, name, names)
    return 0 if name is None else names.index(name)
