"""Confidence limits from replicates, each with its Monte Carlo error.

Replicates have a column for each quantity. An infinite one keeps its place in the order, and a NaN
is left out.
"""

from typing import NamedTuple

import numpy as np

METHODS = ("bca", "percentile", "basic", "normal", "studentized")
_ROUNDING = 16 * np.finfo(float).eps
_REACH = 2  # a quantile's slope is measured this many Monte Carlo errors to each side


class Limits(NamedTuple):
    """Rows for the lower and the upper limit, with a column and a method for each quantity."""

    values: np.ndarray
    mcse: np.ndarray
    methods: tuple[str, ...]


class Ordered:
    """Sorted replicates."""

    def __init__(self, replicates: np.ndarray) -> None:
        self.values = np.array(replicates.T, order="C")
        self.values.sort(axis=1)
        self.counts = np.count_nonzero(~np.isnan(self.values), axis=1)

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        """Interpolated as SciPy's are. The last axis of `shares` runs over the quantities."""
        place = np.nan_to_num(shares).clip(0, 1) * (self.counts - 1).clip(0)
        columns, weight = np.arange(len(self.counts)), place % 1
        low = self.values[columns, np.floor(place).astype(int)]
        high = self.values[columns, np.ceil(place).astype(int)]
        infinite = np.where(np.isinf(low) & (np.isfinite(high) | (weight < 0.5)), low, high)
        return np.where(np.isinf(low) | np.isinf(high), infinite, low + weight * (high - low))

    def limits(
        self, shares: np.ndarray, variance: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Quantiles and their errors, given the variance that one replicate adds to `shares`."""
        error = np.sqrt((shares * (1 - shares) if variance is None else variance) / self.counts)
        reach = np.maximum(_REACH * error, 1 / self.counts)
        below, above = (shares - reach).clip(0), (shares + reach).clip(None, 1)
        low, value, high = self.quantiles(np.array(np.broadcast_arrays(below, shares, above)))
        return value, (high - low) / (above - below) * np.maximum(error, 1 / self.counts)


def _tails(level: float) -> np.ndarray:
    return np.array([[(1 - level) / 2], [(1 + level) / 2]])


@np.errstate(all="ignore")
def moments(replicates: np.ndarray, estimate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bias and the standard error, from finite replicates."""
    shifts = replicates - estimate
    bias = shifts.mean(axis=0)
    shifts -= bias
    return bias, np.sqrt(np.einsum("ij,ij->j", shifts, shifts) / (len(shifts) - 1))


@np.errstate(all="ignore")
def percentile(replicates: np.ndarray, level: float) -> Limits:
    """The replicates' quantiles."""
    return Limits(*Ordered(replicates).limits(_tails(level)), ("percentile",) * replicates.shape[1])


def basic(replicates: np.ndarray, estimate: np.ndarray, level: float) -> Limits:
    """The percentile limits, reflected in the estimate."""
    values, mcse, _ = percentile(replicates, level)
    return Limits(2 * estimate - values[::-1], mcse[::-1], ("basic",) * len(estimate))


@np.errstate(all="ignore")
def normal(replicates: np.ndarray, estimate: np.ndarray, level: float) -> Limits:
    """Normal limits about the bias-corrected estimate, from finite replicates."""
    from scipy.special import ndtri

    (bias, se), z = moments(replicates, estimate), ndtri(_tails(level))
    scores = np.where(se > 0, (replicates - estimate - bias) / se, 0.0)
    squares = scores * scores
    spread = np.array([(each * squares / 2 - scores).std(axis=0) for each in z])
    mcse = se * spread / np.sqrt(len(replicates))
    return Limits(estimate - bias + z * se, mcse, ("normal",) * len(estimate))


@np.errstate(all="ignore")
def studentized(
    replicates: np.ndarray, errors: np.ndarray, estimate: np.ndarray, se: np.ndarray, level: float
) -> Limits:
    """The bootstrap-t limits. A replicate that has a value but no standard error is extreme."""
    shifts = replicates - estimate
    pivots = np.where(errors > 0, shifts / errors, shifts * np.inf)
    pivots[np.abs(shifts) <= _ROUNDING * np.abs(estimate)] = 0
    values, mcse, _ = percentile(pivots, level)
    reach, mcse = (np.where(se == 0, 0, se * part[::-1]) for part in (values, mcse))
    return Limits(estimate - reach, mcse, ("studentized",) * len(estimate))


@np.errstate(all="ignore")
def bca(
    replicates: np.ndarray,
    estimate: np.ndarray,
    acceleration: np.ndarray,
    level: float,
    precision: float,
) -> Limits:
    """Bias-corrected and accelerated limits.

    A replicate within `precision` standard errors of the estimate ties with it, and counts half.
    With no acceleration the method is "bc"; with every replicate on one side it is "percentile".
    """
    from scipy.special import ndtr, ndtri

    ordered, tails = Ordered(replicates), _tails(level)
    # Each gap is about one standard error, unless it is infinite or a bound's atom swallows it.
    gaps = np.diff(ordered.quantiles(np.array([[0.025], [0.3], [0.7], [0.975]])), axis=0)
    slack = _ROUNDING * np.abs(estimate) + precision * np.nan_to_num(gaps, posinf=0).max(axis=0)
    below, up_to = (
        np.count_nonzero(side, axis=1) / ordered.counts
        for side in (
            ordered.values < (estimate - slack)[:, None],
            ordered.values <= (estimate + slack)[:, None],
        )
    )
    centre = (below + up_to) / 2
    is_inside, a = (centre > 0) & (centre < 1), np.where(np.isfinite(acceleration), acceleration, 0)
    z0 = ndtri(centre)
    shifted = z0 + ndtri(tails)
    stretch = 1 / (1 - a * shifted).clip(1e-9)  # past its pole the formula would turn back
    z = z0 + shifted * stretch
    shares = np.where(is_inside, ndtr(z), tails)

    # The limits also move with the share of replicates that lie below the estimate.
    gain = np.where(is_inside, np.exp((z0**2 - z**2) / 2) * (1 + stretch**2), 0)
    together = (np.minimum(shares, below) + np.minimum(shares, up_to)) / 2 - shares * centre
    own = centre * (1 - centre) - (up_to - below) / 4
    variance = np.abs(shares * (1 - shares) + gain**2 * own - 2 * gain * together)
    is_accelerated = np.isfinite(acceleration) | (up_to - below == 1)
    methods = np.where(is_inside, np.where(is_accelerated, "bca", "bc"), "percentile")
    return Limits(*ordered.limits(shares, variance), tuple(methods.tolist()))
