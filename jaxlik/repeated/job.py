"""The engine's job that fits every data set, and keeps a summary of each fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxlik.engine import Stage
from jaxlik.errors import InputError
from jaxlik.fit import Fit
from jaxlik.inference.scores import select
from jaxlik.likelihood.function import Inputs
from jaxlik.likelihood.problem import Problem
from jaxlik.repeated.fitter import Fitter
from jaxlik.solvers.refit import Refits
from jaxlik.solvers.scattered import ScatteredRefits
from jaxlik.solvers.status import FAILED, UNIDENTIFIED
from jaxlik.solvers.verdict import Solution
from jaxlik.tracing.graph import digest_of

Fields = dict[str, np.ndarray]
_ALONE_TOGETHER = 4
_WIDE_ENOUGH = 512
_LEAST_FOR_NEWTON = 4000  # fewer data sets do not repay its compilation


class Fitted(NamedTuple):
    """The fits of some data sets: lanes of a batch with their `inputs`, or one `fit` alone."""

    problem: Problem
    solution: Solution
    cov_type: str
    seed_words: Any
    indices: np.ndarray
    inputs: Inputs | None = None
    fit: Fit | None = None


class Summary(Protocol):
    """What is kept of each fit: `status`, and named rows of numbers."""

    @property
    def widths(self) -> Mapping[str, int]:
        """The length of each row of numbers."""

    @property
    def needs_fit(self) -> bool:
        """Whether each data set must be fitted alone."""

    @property
    def identity(self) -> tuple[Any, ...]:
        """What its results depend on, for a digest."""

    def __call__(self, fitted: Fitted) -> Fields: ...


def _handed_over(solutions: Sequence[Solution], inputs: Sequence[Inputs]) -> Any:
    return {"solution": solutions[0], "inputs": inputs[0]}


@dataclass(frozen=True, eq=False)
class FitJob:
    """Batches settle what they can. The other data sets go to `Model.fit`, which tries harder."""

    fitter: Fitter
    summaries: tuple[Summary, ...]

    @cached_property
    def _refits(self) -> Refits | None:
        if any(summary.needs_fit for summary in self.summaries) or self.fitter.problem is None:
            return None
        draws, target = self.fitter.batched()
        is_many = (draws.limit or 0) >= _LEAST_FOR_NEWTON
        kind = ScatteredRefits if is_many else Refits
        return kind(draws, [target], _handed_over, wanted="information", with_data=True)

    @property
    def arrays(self) -> Any:
        return () if self._refits is None else self._refits.arrays

    def _blank(self, count: int) -> Fields:
        outputs: Fields = {}
        for k, summary in enumerate(self.summaries):
            outputs[f"status{k}"] = np.full(count, FAILED)
            for name, width in summary.widths.items():
                outputs[f"{name}{k}"] = np.full((count, width), np.nan)
        return outputs

    def _record(self, outputs: Fields, rows: Any, fitted: Fitted) -> None:
        for k, summary in enumerate(self.summaries):
            for name, values in summary(fitted).items():
                outputs[f"{name}{k}"][rows] = values

    def _together(self, run: Any, arrays: Any, seed_words: Any, indices: np.ndarray) -> Fields:
        found, outputs = run(arrays, seed_words, indices), self._blank(len(indices))
        solution, inputs = found["solution"], found["inputs"]
        deferred = found.get("deferred", False) | (solution.status >= UNIDENTIFIED)
        deferred |= self.fitter.must_be_alone(inputs, len(indices))
        is_new = np.diff(indices, prepend=-1) != 0  # a short batch is padded with repeats
        if len(rows := np.flatnonzero(is_new & ~deferred)):
            if len(rows) < len(indices):
                solution, inputs = solution.take(rows), select(inputs, rows)
            assert self.fitter.problem is not None
            problem, cov_type = self.fitter.problem, self.fitter.example.cov_type
            fitted = Fitted(problem, solution, cov_type, seed_words, indices[rows], inputs)
            self._record(outputs, rows, fitted)
        return outputs | {"deferred": deferred}

    def _alone(self, _: Any, seed_words: Any, indices: np.ndarray) -> Fields:
        outputs, fitter = self._blank(len(indices)), self.fitter
        for row, index in enumerate(indices.tolist()):
            data = fitter.data_sets.data(seed_words, index)
            if fitter.has_gap(data):
                fitter.data_sets.on_gap(seed_words, index)
            try:
                fit = fitter.fit(data)
            except InputError:  # the example was fitted, so the fault lies with this data set
                continue
            lane = slice(row, row + 1)
            fitted = Fitted(fit._problem, fit._solution, fit.cov_type, seed_words, indices[lane])
            self._record(outputs, lane, fitted._replace(fit=fit))
        return outputs

    def _summarised(self, stage: Stage) -> Stage:
        """A stage of refits, wider than the cache likes, since a summary costs much the same."""
        lanes = max(stage.lanes, min(4 * stage.lanes, _WIDE_ENOUGH) * stage.padded)
        return replace(stage, run=partial(self._together, stage.run), lanes=lanes)

    def stages(self) -> list[Stage]:
        batched = [] if self._refits is None else self._refits.stages()
        data_bytes = sum(column.nbytes for column in self.fitter.example._problem.table.columns)
        alone = Stage(self._alone, _ALONE_TOGETHER, 4 * data_bytes, padded=False)
        return [*map(self._summarised, batched), alone]

    def fingerprint(self) -> dict[str, str]:
        identities = (part for summary in self.summaries for part in summary.identity)
        return self.fitter.fingerprint() | {"what is computed from a fit": digest_of(*identities)}

    def split(self, outputs: Mapping[str, np.ndarray]) -> list[Fields]:
        """Each summary's fields, with a row for each data set."""
        return [
            {name: outputs[f"{name}{k}"] for name in ("status", *summary.widths)}
            for k, summary in enumerate(self.summaries)
        ]
