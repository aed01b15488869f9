"""Weights in a likelihood whose rows affect each other, as through a risk set or a mean.

There a weighted term is not the same as repeated rows, since the repeats enter the other terms too.
"""

import math
import warnings

import numpy as np

from jaxlik.likelihood.dependence import Dependence, dependence
from jaxlik.likelihood.problem import Problem

_MOST_ROWS = 10_000_000
_MOST_CELLS = 2**28  # in one array: risk sets grow with the square of the rows


def needs_repeats(problem: Problem, weights: np.ndarray) -> bool:
    """Whether rows affect each other, in a likelihood that does not read these weights itself."""
    if any(np.array_equal(column, weights) for column in problem.table.columns):
        return False
    start = problem.coordinates.unconstrain(problem.anchor)
    return dependence(problem, start) is Dependence.SYMMETRIC


def with_repeats(problem: Problem) -> Problem:
    """The problem, with its rows written out if weighting their terms would not stand for that."""
    weights = problem.table.weights
    if weights is None or (weights == 1).all() or not needs_repeats(problem, weights):
        return problem
    if not (weights % 1).any() and weights.sum() <= _MOST_ROWS:
        written = problem.written_out()
        if max(math.prod(kind.shape) for kind in written.reading.graph.types) <= _MOST_CELLS:
            return written
    warnings.warn(
        "In this likelihood rows affect each other, as through a risk set or a mean, and the "
        "weights are fractional or too large to repeat the rows. They multiply each term, and do "
        "not enter what is summed across rows. For that, read the column of weights in loglik too.",
        stacklevel=5,
    )
    return problem


def on_same_rows(a: Problem, b: Problem) -> tuple[Problem, Problem]:
    """Two problems, with one's weights written out if the other has those rows repeated."""

    def matched(own: Problem, other: Problem) -> Problem:
        weights = own.table.weights
        if weights is None or other.table.weights is not None or (weights % 1).any():
            return own
        return own.written_out() if own.table.n_rows < weights.sum() == other.table.n_rows else own

    return matched(a, b), matched(b, a)
