"""Sums over a row's responses."""

from typing import NamedTuple

import numpy as np

from jaxlik.errors import InputError
from jaxlik.likelihood.problem import Problem
from jaxlik.likelihood.response.density import Lines


class Integral(NamedTuple):
    mass: np.ndarray
    moments: np.ndarray
    failed: np.ndarray
    y: np.ndarray
    probability: np.ndarray


def integrate(lines: Lines, size: float) -> Integral:
    """The mass and E[ss'] of each row."""
    if size > 1024:
        raise InputError("response= takes finite domains only.")
    y = lines.low[:, None] + np.arange(int(size))
    log_density, scores = lines(np.arange(len(y)), y)
    f = np.exp(log_density)
    starts = np.flatnonzero(np.diff(lines.owner, prepend=-1))
    mass = np.add.reduceat(f.sum(axis=1), starts)
    moments = np.add.reduceat((scores * f[:, None]) @ np.swapaxes(scores, 1, 2), starts)
    return Integral(mass, moments, ~(np.abs(mass - 1) < 1e-6), y, f)


def refusal(
    problem: Problem, integral: Integral, rows: np.ndarray, theta: np.ndarray
) -> InputError:
    """The error for the first row that failed."""
    k = int(np.argmax(integral.failed))
    return InputError(f"{problem.table.describe_rows([rows[k]])} has mass {integral.mass[k]:.7g}.")
