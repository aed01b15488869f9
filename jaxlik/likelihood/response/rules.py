"""Rules of 32 nodes that sum or integrate over one panel, and show how well they do it."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

NODES = 32


class Rule(NamedTuple):
    """Nodes, and the polynomial through the values there.

    Attributes:
        series: Takes values to the Legendre coefficients of a density on [0, 1] with their mass.
    """

    nodes: np.ndarray
    series: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        return self.series[:, 0]

    def error(self, values: np.ndarray, of_integral: bool) -> np.ndarray:
        """The error of the polynomial, from its last coefficients, or else of its integral."""
        picked = self.series[:, [NODES // 2 - 1, NODES // 2, NODES - 2, NODES - 1]]
        size = np.abs(values.reshape(-1, NODES) @ picked).reshape(*values.shape[:-1], 4)
        middle, last = size[..., 0] + size[..., 1], size[..., 2] + size[..., 3]
        if not of_integral:
            return last
        # The integral is exact to twice the degree, which helps only where the series falls fast.
        return last * np.clip(10 * last / (middle + np.finfo(float).tiny), 0.01, 1.0)


def basis(u: np.ndarray) -> np.ndarray:
    """The Legendre polynomials of [0, 1], along a new last axis."""
    return legendre.legvander(2 * u - 1, NODES - 1)


def integrated(series: np.ndarray, u: np.ndarray) -> np.ndarray:
    """The integral from 0 to u of each series, which runs along the first axis."""
    return legendre.legval(2 * u - 1, legendre.legint(series, lbnd=-1, scl=0.5), tensor=False)


@cache
def lobatto() -> Rule:
    """The Gauss-Lobatto rule. It has nodes at both ends, so no jump can hide between panels."""
    k = np.arange(1, NODES - 2)
    inner = np.linalg.eigvalsh(np.diag(np.sqrt(k * (k + 2) / ((2 * k + 1) * (2 * k + 3))), -1))
    nodes = np.concatenate([[0.0], (inner + 1) / 2, [1.0]])
    return Rule(nodes, np.linalg.inv(basis(nodes)).T)


@cache
def slopes() -> np.ndarray:
    """Takes values at the Lobatto nodes to the derivative there."""
    nodes, series = lobatto()
    return legendre.legval(2 * nodes - 1, legendre.legder(series.T, scl=2))


@cache
def summation(width: int) -> Rule:
    """A rule for the sum over range(width) that reads only some of those whole numbers.

    Its density gives each number the mass between it and the next. The nodes are the two ends and
    the rounded zeros of a discrete Chebyshev polynomial, which lie more than 1 apart.
    """
    k, count = np.arange(1.0, NODES - 2), float(width - 2)
    jacobi = np.diag(k / 2 * np.sqrt((count**2 - k**2) / (4 * k**2 - 1)), -1)
    inner = np.round(np.linalg.eigvalsh(jacobi) + (width - 1) / 2)
    nodes = np.concatenate([[0.0], inner, [width - 1.0]])
    points, weights = legendre.leggauss(NODES // 2)
    cells = weights / 2 @ basis((nodes[:, None] + (points + 1) / 2) / width)
    return Rule(nodes, width * np.linalg.inv(cells).T)
