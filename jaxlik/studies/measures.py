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
    """An average over some of the data sets, and how much each data set moves it."""

    value: np.float64
    influence: np.ndarray

    @property
    def error(self) -> float:
        return _length(self.influence)


def _length(vector: np.ndarray) -> float:
    return float(np.sqrt(np.einsum("i,i", vector, vector)))


def _mean(values: np.ndarray, used: np.ndarray) -> Mean:
    count = np.float64(np.count_nonzero(used))
    is_all = count == len(used)
    mean = (values if is_all else values[used]).sum() / count
    influence = values - mean if is_all else np.where(used, values - mean, 0.0)
    influence *= 1 / np.sqrt(count * (count - 1))
    return Mean(mean, influence)


def _ratio(top: Mean, bottom: Mean, power: float = 1.0) -> Measured:
    """A power of the ratio of two averages over the same data sets."""
    value = (top.value / bottom.value) ** power
    spread = _length(top.influence / top.value - bottom.influence / bottom.value)
    return value, power * value * spread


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
    return _mean(np.square(estimate - truth), converged)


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
    estimate, count = np.ascontiguousarray(fields["estimate"]), np.count_nonzero(converged)
    mean, mse = _mean(estimate, converged), squared_error(estimate, converged, truth)
    variance = _mean(np.square(estimate - mean.value) * np.divide(count, count - 1), converged)
    bias, error = mean.value - truth, mean.error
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
