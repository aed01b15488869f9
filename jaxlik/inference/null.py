"""What every null hypothesis offers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxlik.errors import InputError
from jaxlik.likelihood.function import Inputs
from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.verdict import Solution


class Restricted(NamedTuple):
    """The fit under a null in each lane. The solution's points are those of `problem`."""

    problem: Problem
    solution: Solution


@dataclass(frozen=True, eq=False, kw_only=True)
class Null:
    """A null hypothesis about `problem`, which can be fitted and tested on any lanes.

    Attributes:
        text: The hypothesis in words.
        df: How many free parameters it removes.
        edges: How many of its restrictions put a parameter on the edge of its domain.
        lost: The parameters that it is known to leave unidentified.
        doubt: Why its p-values may not be trusted, if there is a further reason.
    """

    problem: Problem
    text: str
    df: int
    edges: int = 0
    lost: tuple[str, ...] = ()
    doubt: str = ""

    def fit(self, solution: Solution, inputs: Inputs | None = None) -> Restricted:
        """Maximise under the null in each lane of `solution`, which is the unrestricted one."""
        raise NotImplementedError

    def residuals(self, thetas: np.ndarray) -> np.ndarray:
        """What is zero under the null, with shape (lanes, restrictions)."""
        raise InputError(
            "This needs the null as a restriction on the larger model's own parameters, and the "
            "smaller fit does not amount to fixing some of them. Give the null as {name: value} or "
            "as a function, or use a two-sided test with method='lr'."
        )

    def direction(self, thetas: np.ndarray) -> np.ndarray:
        """On which side of a single restriction each theta lies."""
        return np.sign(self.residuals(thetas)[:, 0])

    def jacobian(self, thetas: np.ndarray) -> np.ndarray:
        """The residuals' derivatives in theta."""
        raise NotImplementedError

    def covariance(self, solution: Solution, free: np.ndarray) -> np.ndarray:
        """The residuals' covariance, from that of the free coordinates."""
        raise NotImplementedError


def tangents(problem: Problem) -> np.ndarray:
    """Columns that span the moves of theta which the constraints and fixed values allow."""
    coordinates = problem.coordinates
    basis = coordinates.jacobian(coordinates.unconstrain(problem.anchor), problem.anchor)
    return basis / np.abs(basis).max(axis=0, initial=1e-300)
