"""The length of a block bootstrap's blocks."""

import math
import numbers
from typing import Any

import numpy as np

from jaxlik.errors import InputError
from jaxlik.inputs.checks import whole_number
from jaxlik.inputs.table import Table
from jaxlik.resampling.bootstrap.schemes import Groups

_MOST_SERIES = 16  # of one matrix
_QUIET_LAGS = 5


def _suited(series: np.ndarray) -> float:
    """Politis and White's moving-block length for the mean of one series."""
    n = len(series)
    most = min(math.isqrt(n) + _QUIET_LAGS, n - 1)
    spectrum = np.abs(np.fft.rfft(series - series.mean(), 2 * n)) ** 2
    covariances = np.fft.irfft(spectrum)[: most + 1]
    if most <= _QUIET_LAGS or not covariances[0] > 0:
        return 0.0
    is_quiet = np.abs(covariances[1:]) < 2 * math.sqrt(math.log10(n) / n) * covariances[0]
    runs = np.lib.stride_tricks.sliding_window_view(is_quiet, _QUIET_LAGS).all(axis=1)
    width = min(2 * max(1, int(runs.argmax())), most) if runs.any() else most
    lags = np.arange(1, width + 1)
    tapered = 2 * np.minimum(1, 2 - 2 * lags / width) * covariances[lags]
    return float((1.5 * n * (tapered @ lags / (covariances[0] + tapered.sum())) ** 2) ** (1 / 3))


@np.errstate(all="ignore")
def _automatic(table: Table, strata: Groups) -> float:
    """The longest length that suits any column, in its level or in its spread."""
    longest, lengths = int(strata.sizes.max()), []
    for column, span in zip(table.columns, table.segments(), strict=True):
        if span is None:
            continue
        order = np.argsort(strata.codes[span[0] : span[1]], kind="stable")
        for series in column.reshape(len(column), -1)[order, :_MOST_SERIES].astype(float).T:
            lengths += [_suited(series), _suited(np.abs(series - series.mean()))]
    return min(np.nanmax([longest ** (1 / 3), *lengths]), 3 * math.sqrt(longest))


def block_length(given: Any, kind: str, table: Table, strata: Groups) -> float:
    """Check the user's length, or choose one."""
    shortest = int(strata.sizes.min())
    if given is None:
        length = _automatic(table, strata) * (1 if kind == "block" else 1.5 ** (-1 / 3))
        return max(1, min(round(length), shortest // 3))
    if kind == "block":
        given = whole_number("block_length", given)
    elif isinstance(given, bool) or not (isinstance(given, numbers.Real) and float(given) >= 1):
        raise InputError(f"block_length is a mean number of rows, at least 1, not {given!r}.")
    if given >= max(2, shortest):
        series = "series" if len(strata.sizes) == 1 else "shortest series"
        raise InputError(
            f"block_length is {given:,}, but the {series} has only {shortest:,} rows, so its "
            "resamples would hardly vary. Choose a shorter one, or leave it out."
        )
    return given
