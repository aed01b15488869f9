"""How well an estimator did, with Monte Carlo errors (Morris, White and Crowther 2019).

Each error comes from the measure's influence values, so none assumes normal estimates.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

MEASURES = (
    "mean",
    "bias",
    "relative_bias",
    "emp_se",
    "model_se",
    "mse",
    "relative_efficiency",
    "coverage",
    "se_ratio",
    "bias_eliminated_coverage",
    "width",
)
Z_95 = NormalDist().inv_cdf(0.975)
Measured = tuple[float, float]  # a value and its Monte Carlo standard error
_UNKNOWN = (np.nan, np.nan)


class Mean(NamedTuple):
    """An average over `size` of the data sets, and their deviations from it; zero for the rest."""

    value: np.float64
    size: np.float64
    deviations: np.ndarray

    def covariance(self, other: "Mean") -> float:
        """The Monte Carlo covariance of two averages."""
        scale = np.sqrt(self.size * (self.size - 1) * other.size * (other.size - 1))
        return np.einsum("i,i", self.deviations, other.deviations) / scale

    @property
    def error(self) -> float:
        return np.sqrt(self.covariance(self))


def _mean(values: np.ndarray, used: np.ndarray) -> Mean:
    """It overwrites `values`, since with a million data sets new arrays take most of the time."""
    count = np.float64(np.count_nonzero(used))
    unused = slice(0) if count == len(used) else ~used
    values[unused] = 0
    mean = values.sum() / count
    values -= mean
    values[unused] = 0
    return Mean(mean, count, values)


def _ratio(top: Mean, bottom: Mean, power: float = 1.0) -> Measured:
    """A power of the ratio of two averages over the same data sets."""
    value = (top.value / bottom.value) ** power
    above, below, both = (
        a.covariance(b) / a.value / b.value
        for a, b in ((top, top), (bottom, bottom), (top, bottom))
    )
    return value, power * value * np.sqrt(np.abs(above + below - 2 * both))


def _root(square: Mean) -> Measured:
    root = np.sqrt(square.value)
    return root, square.error / (2 * root) if root else square.error


def proportion(hits: np.ndarray) -> Measured:
    """The share of hits among all data sets."""
    share = np.count_nonzero(hits) / len(hits)
    return share, float(np.sqrt(share * (1 - share) / len(hits)))


def wilson_limits(shares: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Rows of lower and upper 95% limits for proportions, which have a width even at 0 and 1."""
    pull = Z_95**2 / counts
    reach = np.sqrt(pull * shares * (1 - shares) + pull**2 / 4)
    return (shares + pull / 2 + np.array([-reach, reach])) / (1 + pull)


@np.errstate(all="ignore")
def squared_error(estimate: np.ndarray, converged: np.ndarray, truth: float) -> Mean:
    """The mean squared error of the converged estimates."""
    errors = estimate - truth
    return _mean(np.square(errors, out=errors), converged)


@np.errstate(all="ignore")
def measure(
    fields: dict[str, np.ndarray], converged: np.ndarray, truth: float, reference: Mean | None
) -> dict[str, float]:
    """Every measure of one parameter, each followed by its `_mcse`.

    Args:
        fields: The `estimate` in each data set; and `se`, `lower` and `upper`, if there are any.
        converged: The data sets whose estimates count. Coverage counts all, and NaN limits miss.
        truth: The parameter's value.
        reference: The first estimator's `squared_error`, if it estimates this parameter.
    """
    estimate = fields["estimate"]
    mean, mse = _mean(estimate.copy(), converged), squared_error(estimate, converged, truth)
    bias, error = mean.value - truth, mean.error
    squares = np.square(mean.deviations, out=mean.deviations)
    variance = _mean(np.multiply(squares, mean.size / (mean.size - 1), out=squares), converged)
    found: dict[str, Measured] = {
        "mean": (mean.value, error),
        "bias": (bias, error),
        "relative_bias": (bias / truth, error / abs(truth)) if truth else _UNKNOWN,
        "emp_se": _root(variance),
        "mse": (mse.value, mse.error),
        "relative_efficiency": _UNKNOWN if reference is None else _ratio(reference, mse),
    }
    if "se" in fields:
        claimed = _mean(np.square(fields["se"]), converged & np.isfinite(fields["se"]))
        found |= {"model_se": _root(claimed), "se_ratio": _ratio(claimed, variance, 0.5)}
    if "lower" in fields and not np.isnan(fields["lower"]).all():
        lower, upper = fields["lower"], fields["upper"]
        width = _mean(upper - lower, converged & (lower <= upper))
        found |= {
            "coverage": proportion((lower <= truth) & (truth <= upper)),
            "bias_eliminated_coverage": proportion((lower <= mean.value) & (mean.value <= upper)),
            "width": (width.value, width.error),
        }
    return {
        name + suffix: float(value)
        for name in MEASURES
        for suffix, value in zip(("", "_mcse"), found.get(name, _UNKNOWN), strict=True)
    }
