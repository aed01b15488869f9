"""The result of `Model.fit_many`."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik import engine
from jaxlik.errors import InputError
from jaxlik.fit import Fit
from jaxlik.inference.derived import derive
from jaxlik.inference.null import Restricted
from jaxlik.inference.tables import wald_table
from jaxlik.inputs.checks import brief, fraction, is_integer
from jaxlik.repeated.fitter import Fitter, checked_options
from jaxlik.repeated.job import Fields, FitJob, Summary
from jaxlik.repeated.stacked import Stacked
from jaxlik.repeated.summaries import Estimates, Tested
from jaxlik.report import Report, Reported
from jaxlik.solvers.status import (
    STATUSES,
    Status,
    count_failures,
    describe_failures,
    is_converged,
)

if TYPE_CHECKING:
    import pandas as pd

_SHOWN = 10


def _run(fitter: Fitter, summary: Summary, options: engine.Options) -> Fields:
    job = FitJob(fitter, (summary,))
    assert fitter.data_sets.limit is not None
    return job.split(engine.run(job, fitter.data_sets.limit, options, label="fits").outputs)[0]


def _statuses(codes: np.ndarray) -> np.ndarray:
    return np.array(STATUSES, dtype=object)[codes]


@dataclass(frozen=True, eq=False, repr=False)
class ManyFits(Reported):
    """One model fitted to many data sets. `fits[i]` is the full `Fit` of one of them."""

    _fitter: Fitter
    _stacked: Stacked
    _fields: Fields
    _options: engine.Options

    def __len__(self) -> int:
        return self._stacked.limit

    def _position(self, i: Any) -> int:
        if is_integer(i):
            if not -len(self) <= i < len(self):
                raise IndexError(f"There are {len(self):,} data sets, so none has the number {i}.")
            return int(i) % len(self)
        if not isinstance(i, str) or i not in self._index or not self._index.is_unique:
            raise InputError(
                f"Choose a data set by its number or its unique label, not {brief(i)}."
            )
        return int(self._index.get_loc(i))

    def sample(self, i: int | str) -> Any:
        """One data set, by its number or its text label, in the form that `model.fit` takes."""
        return copy.deepcopy(self._stacked.data(None, self._position(i)))

    def __getitem__(self, i: int | str) -> Fit:
        """The fit of one data set. For one whose status is `failed`, it raises and says why."""
        return self._fitter.fit(self.sample(i))

    def __iter__(self) -> Iterator[Fit]:
        return (self[i] for i in range(len(self)))

    @property
    def _index(self) -> "pd.Index":
        import pandas as pd

        labels = self._stacked.labels
        index = pd.RangeIndex(len(self)) if labels is None else labels.to_flat_index()
        return index.rename("data_set" if index.name is None else index.name)

    @property
    def names(self) -> list[str]:
        """The flat names of the parameters."""
        return self._fitter.example.names

    @property
    def status(self) -> np.ndarray:
        """The `Status` of each fit. It is `failed` where `model.fit` refuses the data set."""
        return _statuses(self._fields["status"])

    @property
    def converged(self) -> np.ndarray:
        """Whether each status is `converged` or `boundary`."""
        return is_converged(self._fields["status"])

    @property
    def failures(self) -> dict[Status, int]:
        """The number of fits that did not converge, for each reason."""
        return count_failures(self._fields["status"])

    @property
    def n_failed(self) -> int:
        """The number of fits that did not converge."""
        return sum(self.failures.values())

    @property
    def loglik(self) -> np.ndarray:
        """The log-likelihood of each fit."""
        return self._fields["loglik"][:, 0].copy()

    def table(self, level: float = 0.95, *, of: Any = None) -> "pd.DataFrame":
        """Each fit's `Fit.table` and its `status`, indexed by data set and parameter."""
        import pandas as pd

        coordinates, found = self._fitter.example._problem.coordinates, self._fields
        level, names, (low, high) = fraction("level", level), self.names, coordinates.limits
        may_be_zero: Any = np.tile((low < 0) & (high > 0), len(self))
        if of is not None:
            derived = derive(of, coordinates.layout)
            found = _run(self._fitter, Estimates(derived.layout.size, derived), self._options)
            names, may_be_zero = list(derived.names), True
        estimates, errors = found["estimate"].ravel(), found["se"].ravel()
        table = wald_table(range(len(errors)), estimates, errors, level, may_be_zero)  # type: ignore[arg-type]
        table.index = pd.MultiIndex.from_product([self._index, pd.Index(names, name="parameter")])
        return table.assign(status=_statuses(found["status"].repeat(len(names))))

    def _null_for(self, null: Any) -> Any:
        if isinstance(null, Fit):
            raise InputError("A single Fit is of one data set. Give the smaller model's fit_many.")
        if not isinstance(null, ManyFits):
            return lambda _: null
        ours, theirs = self._stacked, null._stacked
        if not all(
            any(np.array_equal(x, y, equal_nan=True) for y in ours.arrays) for x in theirs.arrays
        ):
            raise InputError("The smaller model was fitted to other data sets.")

        def smaller(index: int) -> Restricted:
            fit = null[index]
            return Restricted(fit._problem, fit._solution)

        return smaller

    def test(
        self, null: Any, method: str | None = None, *, alternative: str = "two-sided"
    ) -> "pd.DataFrame":
        """`Fit.test` in every data set: `statistic`, `df`, `pvalue` and `status`.

        Args:
            null: `{flat name: value}`, a function of the parameters that is zero under the null,
                or the `fit_many` of a smaller model.
            method: `"lr"` (the default, or Wald with a sandwich), `"wald"`, `"score"` or
                `"signflip"`.
            alternative: `"two-sided"`, `"greater"` or `"less"`.
        """
        import pandas as pd

        tested = Tested.of(self._null_for(null), method, alternative, self._fitter)
        found = _run(self._fitter, tested, self._options)
        columns = {
            "statistic": found["statistic"][:, 0],
            "df": tested.null.df,
            "pvalue": found["pvalue"][:, 0],
            "status": _statuses(found["status"]),
        }
        return pd.DataFrame(columns, index=self._index)

    def _report(self) -> Report:
        facts = {"Data sets": len(self), "Not converged": describe_failures(self.failures)}
        notes = [f"These are the first {_SHOWN}; table() has them all."] * (len(self) > _SHOWN)
        return Report("Fits of one model", facts, self.table()[: _SHOWN * len(self.names)], notes)


def fit_many(model: Any, data: Any, each: Any, options: Mapping[str, Any]) -> ManyFits:
    """Fit each data set. `options` are those of `Model.fit`, and the engine's but for `seed`."""
    running = {field.name for field in fields(engine.Options)} - {"seed"}
    how = engine.Options(seed=0, **{name: options[name] for name in running & options.keys()})
    stacked = Stacked.of(data, each)
    own = {name: value for name, value in options.items() if name not in running}
    fitter = Fitter(model, copy.deepcopy(checked_options(model, own)), stacked)
    found = _run(fitter, Estimates(len(fitter.example.names)), how)
    return ManyFits(fitter, stacked, found, replace(how, checkpoint=None, executor=None))
