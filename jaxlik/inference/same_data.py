"""Whether two fits are of the same data, so that their likelihoods can be compared."""

from typing import Any

import numpy as np

from jaxlik.errors import InputError
from jaxlik.inputs.source import column_name
from jaxlik.inputs.table import Table
from jaxlik.likelihood.problem import Problem
from jaxlik.likelihood.weighting import on_same_rows


def _difference(a: Table, b: Table) -> str:
    """What shows that two tables are different data, if anything does."""
    if a.n_rows != b.n_rows:
        return f"one has {a.n_rows:,} rows and the other {b.n_rows:,}"
    kept: Any = zip(a.kept, b.kept, strict=False)
    if a.source_sizes == b.source_sizes and not all(np.array_equal(*pair) for pair in kept):
        return "they drop different rows"
    own, others = (np.ones(t.n_rows) if t.weights is None else t.weights for t in (a, b))
    if not np.array_equal(own, others):
        return "their weights differ"
    theirs = dict(zip(b.paths, b.columns, strict=True))
    for path, column in zip(a.paths, a.columns, strict=True):
        other = theirs.get(path)
        # Design matrices of different widths may share a name.
        if other is not None and other.shape == column.shape and not np.array_equal(column, other):
            return (
                f"the values of {column_name(path)} differ (if it holds different covariates, "
                "give them different names)"
            )
    pairs = ((x, y) for x in a.columns for y in b.columns if x.ndim)
    if a.columns and b.columns and not any(np.array_equal(*pair) for pair in pairs):
        return "they read no column in common, so their responses differ"
    return ""


def require_same_data(a: Problem, b: Problem) -> None:
    """Refuse two problems whose likelihoods cannot be compared."""
    a, b = on_same_rows(a, b)
    difference = _difference(a.table, b.table)
    if not difference and a.nobs != b.nobs:
        difference = f"one has {a.nobs:,} terms and the other {b.nobs:,}"
    if difference:
        raise InputError(
            f"The fits are of different data: {difference}. Likelihoods can be compared only on "
            "the same observations; drop incomplete rows first, and fit every model to the rest."
        )
