"""Whether a likelihood's rows are independent, merely exchangeable, or in a meaningful order."""

from enum import Enum

import numpy as np

from jaxlik.likelihood.problem import Problem


class Dependence(Enum):
    """How a row can affect the terms of the others."""

    NONE = "each term depends on its own row alone"
    SYMMETRIC = "rows affect each other, or are summed, but their order does not matter"
    ORDERED = "the order of the rows matters"


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    size = np.abs(a[np.isfinite(a)]).mean() if np.isfinite(a).any() else 0.0
    return bool(np.allclose(a, b, rtol=1e-10, atol=1e-10 * size, equal_nan=True))


def dependence(problem: Problem, point: np.ndarray) -> Dependence:
    """Classify a likelihood: by its graph where that is proof enough, otherwise by experiment."""
    table = problem.table
    one_table = len(table.sizes) == 1
    if one_table and not problem.is_total and problem.reading.is_rowwise:
        return Dependence.NONE
    rng = np.random.default_rng(0)
    ends = np.cumsum(table.sizes)
    order = np.concatenate(
        [end - 1 - rng.permutation(n) for n, end in zip(table.sizes, ends, strict=True)]
    )
    # At the point itself a parameter that links the rows may happen to be zero.
    nudge = 1e-3 * rng.uniform(0.5, 1, len(point)) * np.where(point == 0, 1, point)
    points = [point, point + nudge]
    usual = [problem.terms(each) for each in points]

    def on_rows(rows: np.ndarray) -> list[np.ndarray]:
        columns = table.take(rows)
        return [problem.terms(each, columns) for each in points]

    for rows in (
        order,
        np.concatenate(
            [np.roll(np.arange(e - n, e), 1) for n, e in zip(table.sizes, ends, strict=True)]
        ),
    ):
        if not all(map(_agree, map(np.sort, usual), map(np.sort, on_rows(rows)))):
            return Dependence.ORDERED
    if not one_table or len(usual[0]) != table.n_rows:
        return Dependence.SYMMETRIC
    # Each half without the other shows up any mean, maximum or risk set taken across rows.
    for half in np.array_split(order, min(2, len(order))):
        rows = np.resize(half, table.n_rows)
        if not all(map(_agree, (terms[rows] for terms in usual), on_rows(rows))):
            return Dependence.SYMMETRIC
    return Dependence.NONE
