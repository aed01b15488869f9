"""Experiments on a likelihood's rows. They can lead to a refusal, but never to a shortcut."""

import numpy as np

from jaxlik.likelihood.problem import Problem


def agree(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether terms are the same but for rounding."""
    size = np.abs(a[np.isfinite(a)]).mean() if np.isfinite(a).any() else 0.0
    return bool(np.allclose(a, b, rtol=1e-10, atol=1e-10 * size, equal_nan=True))


def nudged(point: np.ndarray) -> np.ndarray:
    """A point close by, since at this one a parameter that links the rows may happen to be zero."""
    shares = np.random.default_rng(0).uniform(0.5, 1, len(point))
    return point + 1e-3 * shares * np.where(point == 0, 1, point)


def shows_order(problem: Problem, point: np.ndarray) -> bool:
    """Whether shuffling or rotating the rows of each sample is seen to change the terms."""
    table, rng = problem.table, np.random.default_rng(0)
    if problem.has_independent_rows:
        return False
    samples = np.split(np.arange(table.n_rows), np.cumsum(table.sizes[:-1]))
    orders = [rng.permutation(rows) for rows in samples], [np.roll(rows, 1) for rows in samples]
    return not all(
        agree(np.sort(problem.terms(at)), np.sort(problem.terms(at, table.take(np.hstack(order)))))
        for at in (point, nudged(point))
        for order in orders
    )
