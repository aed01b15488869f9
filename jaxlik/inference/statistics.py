"""Wald, score and likelihood-ratio statistics in every lane, and their p-values."""

from typing import NamedTuple

import numpy as np

from jaxlik.errors import InputError
from jaxlik.inference.covariance import free_covariance, require_trust
from jaxlik.inference.efficient import efficient_score
from jaxlik.inference.fixed_values import FixedValues
from jaxlik.inference.null import Null, Restricted
from jaxlik.inference.profile import REAL_GAIN
from jaxlik.inference.scores import Clusters, clusters_of, score_products
from jaxlik.inputs.checks import choice
from jaxlik.likelihood.function import Inputs
from jaxlik.solvers.matrices import quadratic_form, transform
from jaxlik.solvers.status import STALLED, UNIDENTIFIED, is_converged
from jaxlik.solvers.verdict import Solution

METHODS = ("lr", "wald", "score")
ALTERNATIVES = ("two-sided", "greater", "less")


class Statistics(NamedTuple):
    """A test in each lane.

    Attributes:
        value: The statistic, on the chi-squared scale; NaN where it could not be had.
        root: Its signed root, for a single restriction that has a direction; otherwise NaN.
        status: The worse verdict of the fits behind it. It is `STALLED` if `value` is NaN although
            both converged.
        is_irregular: Where a parameter is identified under only one of the hypotheses, so that no
            chi-squared law applies.
        restricted: The fit under the null, if the test made one.
    """

    value: np.ndarray
    root: np.ndarray
    status: np.ndarray
    is_irregular: np.ndarray
    restricted: Restricted | None


def resolve_method(method: str | None, cov_type: str) -> str:
    """The test to make on a fit with this covariance."""
    if method is None:
        return "wald" if cov_type == "sandwich" else "lr"
    if choice("method", method, METHODS) == "lr":
        require_trust(cov_type, "A likelihood ratio", "Use method='wald' or method='score'.")
    return method


def check_test(null: Null, method: str, alternative: str) -> None:
    """Refuse a test that this null cannot have."""
    choice("alternative", alternative, ALTERNATIVES)
    if alternative != "two-sided" or method != "lr":
        null.residuals(null.problem.anchor[None])
    if alternative != "two-sided" and null.df > 1:
        raise InputError(
            f"alternative={alternative!r} needs a single restriction, but the null has {null.df}."
        )
    has_score = isinstance(null, FixedValues) and null.is_exact and null.df == 1
    if null.edges and (method == "wald" or (method == "score" and not has_score)):
        raise InputError(
            f"The null ({null.text}) lies on the boundary of the parameter space, where this "
            f"{method} statistic is not chi-squared. Use method='lr', "
            + ("method='score', " if has_score else "")
            + "or jl.bootstrap_test."
        )


def _is_irregular(null: Null, full: Solution, restricted: Restricted | None) -> np.ndarray:
    result = np.full(len(full), bool(null.lost))
    if restricted is None:
        return result
    under = restricted.solution
    is_flat = (full.status == UNIDENTIFIED) | (under.status == UNIDENTIFIED)
    if null.edges or restricted.problem.names != null.problem.names:
        return result | is_flat
    return result | (is_flat & (np.isnan(full.limit) != np.isnan(under.limit)).any(axis=1))


def _gather(
    null: Null, full: Solution, restricted: Restricted | None, value: np.ndarray, sign: np.ndarray
) -> Statistics:
    status = full.status
    if restricted is not None:
        status = np.maximum(status, restricted.solution.status)
    status = np.where(np.isnan(value) & is_converged(status), STALLED, status)
    root = np.sign(sign) * np.sqrt(value) + 0.0 if null.df == 1 else np.full(len(value), np.nan)
    return Statistics(value, root, status, _is_irregular(null, full, restricted), restricted)


@np.errstate(all="ignore")
def likelihood_ratio(null: Null, solution: Solution, inputs: Inputs | None = None) -> Statistics:
    """Twice the gap between the suprema. It is NaN where the null's is clearly the higher."""
    restricted = null.fit(solution, inputs)
    gap = solution.supremum - restricted.solution.supremum
    rounding = 1e-14 * np.abs(solution.value)
    # Two fits that both reach an edge differ only by how near they have come.
    zero = 1e-6 if null.edges else 0.0
    value = np.where(gap < -REAL_GAIN - rounding, np.nan, np.where(gap < zero, 0.0, 2 * gap))
    return _gather(null, solution, restricted, value, null.direction(solution.theta))


@np.errstate(all="ignore")
def wald(
    null: Null,
    solution: Solution,
    cov_type: str,
    inputs: Inputs | None = None,
    clusters: Clusters | None = None,
) -> Statistics:
    """The residuals at the estimate, against their covariance."""
    free = free_covariance(null.problem, solution, cov_type, inputs, clusters)
    residuals = null.residuals(solution.theta)
    value = quadratic_form(residuals, null.covariance(solution, free), null.df)
    return _gather(null, solution, None, value, residuals[:, 0])


@np.errstate(all="ignore")
def score(
    null: Null,
    solution: Solution,
    cov_type: str,
    inputs: Inputs | None = None,
    clusters: Clusters | None = None,
) -> Statistics:
    """The efficient score under the null, against its variance: the empirical one if robust."""
    restricted = null.fit(solution, inputs)
    efficient = efficient_score(null, restricted, inputs)
    variance, slope = efficient.information, efficient.score[:, 0]
    if cov_type == "sandwich":
        groups = clusters_of(null.problem) if clusters is None else clusters
        products = score_products(efficient.problem, efficient.points, inputs, groups)
        variance = transform(efficient.projection.mT, products)
    value = quadratic_form(efficient.score, variance, null.df)
    if null.edges:  # only a score that points into the domain speaks against the null
        value = np.where(slope * null.direction(null.problem.anchor[None]) <= 0, 0 * value, value)
    return _gather(null, solution, restricted, value, slope)


def statistics(
    null: Null,
    method: str,
    solution: Solution,
    cov_type: str,
    inputs: Inputs | None = None,
    clusters: Clusters | None = None,
) -> Statistics:
    """The test that `method` names, in each lane of the unrestricted `solution`."""
    if method == "lr":
        return likelihood_ratio(null, solution, inputs)
    return (wald if method == "wald" else score)(null, solution, cov_type, inputs, clusters)


def pvalues(null: Null, found: Statistics, alternative: str = "two-sided") -> np.ndarray:
    """The p-value in each lane; NaN where there is no statistic or no known law for it.

    On one edge the law is an equal mixture of chi-squareds on df - 1 and df degrees of freedom. On
    several edges that mixture is an upper bound.
    """
    from scipy.special import chdtrc, ndtr

    if alternative != "two-sided":
        result = ndtr(found.root if alternative == "less" else -found.root)
    elif null.edges:
        fewer = chdtrc(null.df - 1, found.value) if null.df > 1 else found.value == 0
        result = (fewer + chdtrc(null.df, found.value)) / 2
    else:
        result = chdtrc(null.df, found.value)
    return np.where(found.is_irregular, np.nan, result)
