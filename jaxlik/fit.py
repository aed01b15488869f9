"""A fitted model."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.engine.seeds import draw_seed, replicate_key, seed_words
from jaxlik.errors import InputError
from jaxlik.inference.covariance import covariance, free_covariance
from jaxlik.inputs.checks import fraction
from jaxlik.likelihood.problem import Problem
from jaxlik.likelihood.response import Simulator, simulator
from jaxlik.solvers.methods import Search
from jaxlik.solvers.status import STATUSES, Status, is_converged
from jaxlik.solvers.verdict import Solution, explain

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The result of `Model.fit`: estimates, their uncertainty, and the verdict."""

    model: Any
    _problem: Problem
    _search: Search
    cov_type: str

    @property
    def _solution(self) -> Solution:
        return self._search.solution

    @property
    def _theta(self) -> np.ndarray:
        return self._solution.theta[0]

    @cached_property
    def _cov(self) -> np.ndarray:
        free = free_covariance(self._problem, self._solution, self.cov_type)
        return covariance(self._problem, self._solution, free)[0]

    @property
    def _se(self) -> np.ndarray:
        return np.sqrt(np.abs(np.diagonal(self._cov)))

    @property
    def names(self) -> list[str]:
        """The flat names of the parameters, in the order of `start`."""
        return list(self._problem.names)

    @property
    def params(self) -> Any:
        """The estimates, shaped like `start`."""
        return self._problem.coordinates.layout.present(self._theta)

    @property
    def se(self) -> Any:
        """The standard errors, shaped like `start`."""
        return self._problem.coordinates.layout.present(self._se)

    @property
    def cov(self) -> "pd.DataFrame":
        """The covariance of the estimates."""
        import pandas as pd

        return pd.DataFrame(self._cov, index=self.names, columns=self.names, copy=True)

    @property
    def loglik(self) -> float:
        """The log-likelihood at the estimates."""
        return float(self._solution.value[0])

    @property
    def df(self) -> int:
        """The number of free parameters."""
        return self._problem.coordinates.size

    @property
    def nobs(self) -> int | float:
        """The number of observations: the sum of the weights, if there are any."""
        return self._problem.nobs

    @property
    def aic(self) -> float:
        """Akaike's criterion."""
        return 2 * self.df - 2 * self.loglik

    @property
    def bic(self) -> float:
        """Schwarz's criterion."""
        return self.df * float(np.log(self.nobs)) - 2 * self.loglik

    @property
    def status(self) -> Status:
        """The verdict."""
        return STATUSES[self._solution.status[0]]

    @property
    def converged(self) -> bool:
        """Whether the status is `converged` or `boundary`."""
        return bool(is_converged(self._solution.status)[0])

    @property
    def message(self) -> str:
        """The verdict in words, naming the parameters concerned."""
        return explain(self._solution, self._problem.names)

    @property
    def history(self) -> "pd.DataFrame":
        """The parameters and `loglik` at the start, and after each iteration."""
        import pandas as pd

        values = np.column_stack([self._problem.theta(self._search.path), self._search.values])
        return pd.DataFrame(values, columns=[*self.names, "loglik"]).rename_axis("iteration")

    def table(self, level: float = 0.95) -> "pd.DataFrame":
        """Estimates, standard errors, z tests of zero and Wald intervals, by name."""
        import pandas as pd
        from scipy.special import ndtr, ndtri

        theta, se = self._theta, self._se
        low, high = self._problem.coordinates.limits
        z = np.divide(
            theta, se, out=np.full(len(se), np.nan), where=(low < 0) & (high > 0) & (se > 0)
        )
        reach = ndtri(0.5 + fraction("level", level) / 2) * se
        columns = {"estimate": theta, "se": se, "z": z, "pvalue": 2 * ndtr(-np.abs(z))}
        return pd.DataFrame(
            columns | {"lower": theta - reach, "upper": theta + reach}, index=self.names
        )

    def confint(self, level: float = 0.95) -> "pd.DataFrame":
        """Wald intervals, by name."""
        return self.table(level)[["lower", "upper"]]

    @cached_property
    def _simulator(self) -> Simulator:
        if self.cov_type == "sandwich":
            raise InputError(
                "Simulating trusts the likelihood, which a sandwich or clustered fit does not. "
                "Fit again without cov_type='sandwich' and cluster, or resample cases."
            )
        return simulator(self._problem, self._solution.point[0])

    def simulate(self, seed: Any = None) -> Any:
        """One data set drawn from the fitted model, nested as the data were, for `model.fit`.

        A row of weight w becomes w rows of weight 1, each with its own draw.

        Args:
            seed: An integer or a JAX key. None draws a fresh one.

        Raises:
            InputError: If the model has no `response` or `simulator`, or the fit has a sandwich.
        """
        words = seed_words(draw_seed() if seed is None else seed)
        return self._simulator.data(replicate_key(words, 0, self._simulator.key_impl))

    def __repr__(self) -> str:
        return f"{self.table()}\n{self.status}: {self.message}"
