"""A model and its null, fitted to the data and then refitted to each of many data sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxlik import engine
from jaxlik.engine.job import estimate_entry
from jaxlik.errors import InputError
from jaxlik.fit import Fit
from jaxlik.inference.fixed_values import FixedValues
from jaxlik.inference.nesting import require_order
from jaxlik.inference.null import Null, Restricted
from jaxlik.inference.profile import REAL_GAIN
from jaxlik.inference.restriction import Restriction
from jaxlik.inference.same_data import require_same_data
from jaxlik.inputs.layout import Layout
from jaxlik.likelihood.function import Inputs
from jaxlik.likelihood.problem import Problem
from jaxlik.resampling.significance.data_sets import DataSets
from jaxlik.resampling.significance.result import ResamplingTest
from jaxlik.solvers.refit import Refits, Target
from jaxlik.solvers.status import CONVERGED, STALLED, is_converged
from jaxlik.solvers.verdict import Solution, explain, has_maximum
from jaxlik.tracing.graph import digest_of

# A maximum's height is out by half the square of its distance, which is under 1e-4 standard errors,
# but a likelihood that only tends to a limit is followed less closely.
_TIE = 1e-5


def _require_maximum(which: str, problem: Problem, solution: Solution) -> None:
    if not has_maximum(solution)[0]:
        raise InputError(
            f"There is no likelihood ratio, because {which} has no maximum. "
            f"{explain(solution, problem.names)}"
        )


def _digest(target: Target) -> str:
    problem, coordinates = target.problem, target.problem.coordinates
    parts = (coordinates.constraints, coordinates.fixed, problem.anchor, target.starts)
    return digest_of(problem.reading.graph.digest, problem.table.digest, *parts)


@dataclass(frozen=True, eq=False)
class Comparison:
    """Two models, and their likelihood ratio on the data.

    Attributes:
        null: Where there is a `restriction`, this has the full problem, and is not refitted.
        under_null: The null's fit to the data.
        tolerance: The distance within which a replicate ties with `observed`.
        is_null_fixed: Whether the null's likelihood is the same for every data set.
    """

    full: Target
    null: Target
    under_null: Solution
    restriction: Restriction | None
    text: str
    observed: float
    tolerance: float
    is_null_fixed: bool = False

    @staticmethod
    def of(fit: Fit, null: Any) -> "Comparison":
        """Fit the null, unless it is a `Fit` already, and refuse a pair that has no ratio."""
        problem, solution, starts = fit._problem, fit._solution, fit._search.starts
        _require_maximum("the fit", problem, solution)
        restriction, error = None, fit._search.settings.tol**2
        if isinstance(null, Fit):
            under, text = Restricted(null._problem, null._solution), "the smaller model"
            require_same_data(problem, under.problem)
            require_order(problem, solution, under)
            starts, error = null._search.starts, error + null._search.settings.tol**2
        else:
            parsed = null if isinstance(null, Null) else fit._null(null)
            under, text = parsed.fit(solution), parsed.text
            starts = parsed.starts if isinstance(parsed, FixedValues) else starts
            starts = starts[: len(fit._search.starts)]
            restriction = parsed if isinstance(parsed, Restriction) else None
        _require_maximum(f"the null ({text})", *under)
        gap = solution.supremum[0] - under.solution.supremum[0]
        error += 1e-14 * abs(fit.loglik)
        if gap < -REAL_GAIN - error:
            raise InputError(
                f"The log-likelihood under the null is above the fit's own, by {-gap:.4g}, so the "
                "fit is only a local maximum. Fit again with n_starts."
            )
        observed = max(2 * float(gap), 0.0)
        return Comparison(
            Target(problem, fit._search.starts, needs_start=problem.is_start_given),
            Target(under.problem, starts),
            under.solution,
            restriction,
            text,
            observed,
            _TIE * (1 + observed**0.5) + error,
        )

    def on(self, full: Problem, null: Problem) -> "Comparison":
        """The same models, on tables prepared for the replicates."""
        return replace(
            self,
            full=replace(self.full, problem=full),
            null=replace(self.null, problem=null),
            restriction=self.restriction and replace(self.restriction, problem=full),
        )

    def with_fixed_null(self) -> "Comparison":
        return replace(self, is_null_fixed=True)

    def centred(self) -> "Comparison":
        """For data sets whose fits under the null lie around the observed one."""
        return replace(self, null=replace(self.null, centre=self.under_null))

    def _ratios(self, solutions: Sequence[Solution], inputs: Sequence[Inputs]) -> dict[str, Any]:
        full = solutions[0]
        if self.is_null_fixed:
            height, status = self.under_null.supremum, np.full(len(full), CONVERGED)
        else:
            under = solutions[-1]
            if self.restriction is not None:
                under = self.restriction.fit(full, inputs[0]).solution
            height, status = under.supremum, under.status
        # The larger model can do what the null does, even where its search has found less.
        values = np.maximum(2 * (full.supremum - height), 0.0)
        status = np.maximum(full.status, status)
        status = np.where(np.isnan(values) & is_converged(status), STALLED, status)
        return {"values": values[:, None], "status": status}

    def run(
        self,
        kind: str,
        data_sets: DataSets,
        count: int,
        options: engine.Options,
        notes: tuple[str, ...] = (),
    ) -> ResamplingTest:
        """Compare the observed ratio with that of each data set."""
        limit = data_sets.draws.limit
        run = engine.run(_Job(self, data_sets), limit or count, options, label="refits")
        layout, observed = Layout.of(self.observed, "The likelihood ratio")
        return ResamplingTest(
            ("statistic",),
            run.outputs["values"],
            run.outputs["status"],
            run.seed,
            alternative="greater",
            exact=limit is not None,
            _title=f"{kind} likelihood-ratio test",
            _null=self.text,
            _layout=layout,
            _observed=observed,
            _tolerance=np.array([self.tolerance]),
            _data_sets=data_sets,
            _notes=notes,
        )


class _Job(Refits):
    def __init__(self, models: Comparison, data_sets: DataSets) -> None:
        self.models, self.data_sets = models, data_sets
        is_restricted = models.restriction is not None and not models.is_null_fixed
        targets = (
            [models.full] if is_restricted or models.is_null_fixed else [models.full, models.null]
        )
        wanted: Any = "information" if is_restricted else "loglik"
        super().__init__(
            data_sets.draws, targets, models._ratios, wanted=wanted, with_data=is_restricted
        )

    def fingerprint(self) -> dict[str, str]:
        models = self.models
        restriction = "" if models.restriction is None else models.restriction.of.graph.digest
        return {
            "data": self.data_sets.table.digest,
            "model": _digest(models.full),
            "null": digest_of(_digest(models.null), restriction),
            "scheme": self.data_sets.digest,
            **estimate_entry(np.array([models.observed])),
        }
