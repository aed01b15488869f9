"""Bars for the distribution of replicates, which may lie on a lattice or hold far outliers."""

import numpy as np

from jaxlik.errors import InputError

_BARS = 50
_FAR = 1.5  # times the range of the central 95%


def drawable(replicates: np.ndarray) -> tuple[np.ndarray, str]:
    """The replicates that get a bar, and a label that counts the others."""
    if not len(finite := replicates[np.isfinite(replicates)]):
        raise InputError("None of these replicates is finite, so there is nothing to draw.")
    low, high = np.quantile(finite, [0.025, 0.975])
    reach = _FAR * (high - low) or np.inf
    near = finite[(finite >= low - reach) & (finite <= high + reach)]
    counts = {"not finite": len(replicates) - len(finite), "off the scale": len(finite) - len(near)}
    absent = ", ".join(f"{count:,} {why}" for why, count in counts.items() if count)
    return near, f"replicates ({absent})" if absent else "replicates"


def bars(values: np.ndarray, mark: float, tie: float) -> tuple[np.ndarray, np.ndarray, float]:
    """The bars' centres, each value's bar, and their width. A few values get a bar each.

    The axis will also show `mark`. Values within `tie` of each other are the same.
    """
    low, high = values.min(), values.max()
    steps = np.round((values - low) / (max(1e-4 * (high - low), tie) or 1.0))
    _, firsts, bar = np.unique(steps, return_index=True, return_inverse=True)
    if len(firsts) <= _BARS:
        centres = values[firsts]
        span = np.ptp([*centres, *[mark] * bool(np.isfinite(mark))]) or abs(low) or 1.0
        return centres, bar, span / 80
    width = (high - low) / _BARS
    gaps = np.diff(values[firsts])
    if (lattice := np.median(gaps)) < width and np.ptp(gaps[gaps < 1.5 * lattice]) < 1e-3 * lattice:
        width = np.round(width / lattice) * lattice  # or the bars would rise and fall in a comb
        low -= lattice / 2
    bar = ((values - low) // width).astype(int)
    return low + width * (np.arange(bar.max() + 1) + 0.5), bar, width
