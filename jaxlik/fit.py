"""A fitted model."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.engine.seeds import draw_seed, replicate_key, seed_words
from jaxlik.inference.covariance import covariance, free_covariance, require_trust
from jaxlik.inference.delta import estimates, standard_errors
from jaxlik.inference.derived import Derived, derive
from jaxlik.inference.null import Null, Restricted
from jaxlik.inference.outcome import TestResult, run_test
from jaxlik.inference.parsing import parse_null
from jaxlik.inference.signflip import sign_flip_test
from jaxlik.inference.statistics import METHODS, resolve_method
from jaxlik.inference.summary import summarise
from jaxlik.inference.tables import profile_table, wald_table
from jaxlik.inputs.checks import choice
from jaxlik.likelihood.problem import Problem
from jaxlik.likelihood.response import Simulator, simulator
from jaxlik.report import Report, Reported
from jaxlik.solvers.methods import Search
from jaxlik.solvers.status import STATUSES, Status, is_converged
from jaxlik.solvers.verdict import Solution, explain

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Reported):
    """The result of `Model.fit`: estimates, their uncertainty, and the verdict.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxlik as jl
        >>> poisson = jl.Model(lambda mean, y: y * jnp.log(mean) - mean, start=1.0)
        >>> fit = poisson.fit([0, 0, 1, 0, 2, 0, 1, 0, 0, 1])
        >>> fit.confint(method="profile").round(4)
                lower   upper
        theta  0.1793  1.0746
        >>> round(fit.test({"theta": 1.0}).pvalue, 4)
        0.0798
    """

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
    def _free_cov(self) -> np.ndarray:
        if self.cov_type == "hessian" and self._search.inverse is not None:
            return self._search.inverse
        return free_covariance(self._problem, self._solution, self.cov_type)

    @cached_property
    def _se(self) -> np.ndarray:
        return standard_errors(self._problem, self._solution, self._free_cov)[0]

    def _derive(self, of: Any) -> Derived | None:
        return None if of is None else derive(of, self._problem.coordinates.layout)

    def _null(self, null: Any) -> Null:
        given = Restricted(null._problem, null._solution) if isinstance(null, Fit) else null
        return parse_null(given, self._problem, self._solution, self._search.starts)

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

        cov = covariance(self._problem, self._solution, self._free_cov)[0]
        return pd.DataFrame(cov, index=self.names, columns=self.names)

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

    def table(self, level: float = 0.95, *, of: Any = None) -> "pd.DataFrame":
        """Estimates, standard errors, z tests of zero and Wald intervals, by name.

        Args:
            level: The confidence level of `lower` and `upper`.
            of: A JAX function of the parameters that gives a number, an array or a dict of these.
                The table is then of those quantities, by the delta method.
        """
        problem, solution = self._problem, self._solution
        if (derived := self._derive(of)) is None:
            low, high = problem.coordinates.limits
            return wald_table(problem.names, self._theta, self._se, level, (low < 0) & (high > 0))
        errors = standard_errors(problem, solution, self._free_cov, derived)[0]
        return wald_table(derived.names, estimates(solution, derived)[0], errors, level, True)

    def confint(
        self, level: float = 0.95, method: str = "wald", *, of: Any = None
    ) -> "pd.DataFrame":
        """Confidence intervals by name, as the columns `lower` and `upper`.

        Args:
            level: The confidence level.
            method: `"wald"` or `"profile"`. A profile that never crosses its cut-off gives the
                limit of the domain.
            of: A function of the parameters, as for `table`.

        Raises:
            InputError: For a profile of a sandwich or clustered fit.

        Warns:
            ConvergenceWarning: If profiling finds a better optimum, or cannot find a limit.
        """
        if choice("method", method, ("wald", "profile")) == "wald":
            return self.table(level, of=of)[["lower", "upper"]]
        require_trust(self.cov_type, "A profile", "Use Wald intervals, or jl.bootstrap.")
        return profile_table(self._problem, self._solution, level, self._derive(of))

    def test(
        self,
        null: Any,
        method: str | None = None,
        *,
        alternative: str = "two-sided",
        n_resamples: int = 9999,
        seed: Any = 0,
    ) -> TestResult:
        """Test a null hypothesis.

        Args:
            null: `{flat name: value}`, a function of the parameters that is zero under the null,
                or the `Fit` of a nested model to the same data.
            method: `"lr"`, `"wald"` or `"score"`. The default is the likelihood ratio, or Wald with
                a sandwich, for which the score test is the robust one. `"signflip"` flips the
                signs of the rows' or clusters' scores, and needs only their mean to be right.
            alternative: `"two-sided"`; or, for one restriction, `"greater"` or `"less"`: the
                parameter against its value, or the function against zero.
            n_resamples: For `"signflip"`, the number of flips. If it covers every pattern of
                signs, each is used once.
            seed: For `"signflip"`, an integer or a JAX key.

        Raises:
            InputError: If the null cannot be met, or cannot be tested by this method.

        Warns:
            UserWarning: If the statistic may not have the distribution behind its p-value.
        """
        if method is not None and choice("method", method, (*METHODS, "signflip")) == "signflip":
            return sign_flip_test(self._null(null), alternative, self._solution, n_resamples, seed)
        method = resolve_method(method, self.cov_type)
        return run_test(self._null(null), method, alternative, self._solution, self.cov_type)

    @cached_property
    def _simulator(self) -> Simulator:
        remedy = "Fit again without cov_type='sandwich' and cluster, or resample cases."
        require_trust(self.cov_type, "Simulating", remedy)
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

    def _report(self) -> Report:
        criteria = {"Log-likelihood": self.loglik, "AIC": self.aic, "BIC": self.bic}
        return summarise(self._problem, self._search, self.cov_type, criteria, self.table())
