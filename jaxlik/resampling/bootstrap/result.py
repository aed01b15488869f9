"""The result of a bootstrap."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.engine import Options
from jaxlik.errors import InputError
from jaxlik.inputs.checks import choice, fraction, listing
from jaxlik.report import Report, number, percent
from jaxlik.resampling.bootstrap import intervals
from jaxlik.resampling.bootstrap.fits import FitSubject
from jaxlik.resampling.bootstrap.intervals import METHODS, Limits
from jaxlik.resampling.bootstrap.resamples import weights_of
from jaxlik.resampling.bootstrap.statistics import StatisticSubject
from jaxlik.resampling.results import ReplicateResult
from jaxlik.solvers.status import describe_failures, is_converged

if TYPE_CHECKING:
    import pandas as pd

_LEVEL = 0.95
_SUBSTITUTES = {
    "bc": "BCa's acceleration is undefined for {}, so it is taken as 0.",
    "percentile": "Every replicate of {} lies on one side of the estimate, which leaves BCa "
    "undefined, so the percentile interval is given.",
}


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(ReplicateResult):
    """The result of `jl.bootstrap`: replicates, and the errors and intervals that follow."""

    _subject: FitSubject | StatisticSubject
    _options: Options

    @property
    def names(self) -> list[str]:
        """The flat names of the quantities."""
        return list(self._names)

    @property
    def kind(self) -> str:
        """How the data were resampled."""
        return self._subject.design.kind

    @property
    def block_length(self) -> float | None:
        """The length of a block, whether given or chosen; None without blocks."""
        return self._subject.design.length

    @property
    def n_resamples(self) -> int:
        """The number of replicates, failed ones included."""
        return len(self._codes)

    @property
    def _converged(self) -> np.ndarray:
        return self._values[is_converged(self._codes)] if self.n_failed else self._values

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        return intervals.moments(self._converged, self._subject.estimate)

    @cached_property
    def _acceleration(self) -> np.ndarray:
        return self._subject.acceleration(self._options.progress and None)

    @cached_property
    def _errors(self) -> np.ndarray:
        options = self._options
        folder = options.folder and options.folder / "studentized"
        executor = (
            options.executor if getattr(options.executor, "status", "") == "running" else None
        )
        options = replace(options, seed=self.seed, checkpoint=folder, executor=executor)
        return self._subject.errors(self.n_resamples, options)

    def _method(self, method: str | None) -> str:
        if method is None:
            return "bca" if self.kind == "cases" else "percentile"
        return choice("method", method, METHODS)

    def _limits(self, level: float, method: str | None) -> Limits:
        level, subject = fraction("level", level), self._subject
        values, estimate = self._values, subject.estimate
        match self._method(method):
            case "percentile":
                return intervals.percentile(values, level)
            case "basic":
                return intervals.basic(values, estimate, level)
            case "normal":
                return intervals.normal(self._converged, estimate, level)
            case "studentized":
                se = subject.own_error(self._moments[1])
                return intervals.studentized(values, self._errors, estimate, se, level)
        return intervals.bca(values, estimate, self._acceleration, level, subject.precision)

    def _frame(self, columns: dict[str, np.ndarray]) -> "pd.DataFrame":
        import pandas as pd

        frame = pd.DataFrame(columns, index=self.names, copy=True)
        frame.attrs["failures"] = self.failures
        return frame

    def table(self) -> "pd.DataFrame":
        """`estimate`, `bias`, `se` and `corrected` by name, from the converged replicates."""
        estimate, (bias, se) = self._subject.estimate, self._moments
        return self._frame(
            {"estimate": estimate, "bias": bias, "se": se, "corrected": estimate - bias}
        )

    def confint(self, level: float = _LEVEL, method: str | None = None) -> "pd.DataFrame":
        """Confidence intervals, as `lower` and `upper` by name.

        A replicate that diverges counts as infinite, so a limit may be infinite too. The frame's
        `attrs["method"]` says by name what was done: where BCa is undefined, `"bc"` takes its
        acceleration as 0, or `"percentile"` takes its place.

        Args:
            level: The confidence level.
            method: `"bca"` (the default for cases), `"percentile"` (the default otherwise),
                `"basic"`, `"normal"` or `"studentized"`.
        """
        limits = self._limits(level, method)
        frame = self._frame({"lower": limits.values[0], "upper": limits.values[1]})
        frame.attrs["method"] = dict(zip(self._names, limits.methods, strict=True))
        if set(limits.methods) != {self._method(method)}:
            frame.columns.name = ", ".join(dict.fromkeys(limits.methods))
        return frame

    def mcse(self, level: float = _LEVEL, method: str | None = None) -> "pd.DataFrame":
        """The Monte Carlo standard error of each limit of `confint`: its spread over seeds."""
        lower, upper = self._limits(level, method).mcse
        return self._frame({"lower": lower, "upper": upper})

    def sample(self, i: int) -> Any:
        """The data set of replicate `i`, in a form that the statistic or `model.fit` takes.

        Rows of whole weight come repeated, with ones in the weights' column. Other weights, such as
        the Bayesian bootstrap's, come in that column or in a new one, `"weights"`. A cluster that
        is drawn twice has two labels.
        """
        return self._subject.sample(self._words, self._index(i))

    def weights(self, i: int) -> np.ndarray:
        """How often each row of the data counts in replicate `i`; 0 for a row that was dropped."""
        if self.kind == "parametric":
            raise InputError("A parametric bootstrap draws new responses, which sample(i) gives.")
        design = self._subject.design
        weights = weights_of(design, self._words, self._index(i))
        return np.bincount(design.table.source_rows, weights, sum(design.table.source_sizes))

    def _report(self) -> Report:
        design, method = self._subject.design, self._method(None)
        limits, names = self._limits(_LEVEL, method), np.array(self._names, dtype=object)
        facts = {"Kind": self.kind, "Resamples": self.n_resamples, **design.facts()}
        facts["Failed"] = describe_failures(self.failures)
        if design.table.n_dropped > 0:
            facts["Rows dropped"] = design.table.n_dropped
        if isinstance(self.seed, int):
            facts["Seed"] = str(self.seed)
        table = self.table().assign(lower=limits.values[0], upper=limits.values[1])
        notes = [f"{percent(_LEVEL)} {'BCa' if method == 'bca' else method} intervals."]
        with np.errstate(all="ignore"):
            relative = limits.mcse / self._moments[1]
        if np.isfinite(relative).any():
            worst = number(relative[np.isfinite(relative)].max(), 2)
            notes[0] += f" The Monte Carlo error of a limit is at most {worst} standard errors."
        for substitute, note in _SUBSTITUTES.items():
            if method == "bca" and substitute in limits.methods:
                notes.append(note.format(listing(names[np.array(limits.methods) == substitute])))
        if self.n_failed:
            notes.append(
                "Bias and se leave out the failed replicates. The intervals count an estimate "
                "that diverges as infinite, and leave out only values with no limit."
            )
        return Report(f"Bootstrap of {self._subject.noun}", facts, table, notes + design.notes())

    def __getstate__(self) -> dict[str, Any]:
        options = replace(self._options, checkpoint=None, executor=None)
        return super().__getstate__() | {"_options": options}
