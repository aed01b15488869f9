"""What every result made of replicates shares: their values, their statuses and the seed."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.engine import Seed, seed_words
from jaxlik.errors import InputError
from jaxlik.inputs.checks import whole_number
from jaxlik.report import Reported
from jaxlik.solvers.status import (
    BOUNDARY,
    CONVERGED,
    DIVERGED,
    FAILED,
    STATUSES,
    Status,
    count_failures,
    describe_failures,
)

if TYPE_CHECKING:
    import pandas as pd


def read_only(array: np.ndarray) -> np.ndarray:
    """A view that cannot be written to."""
    view = array.view()
    view.flags.writeable = False
    return view


def value_codes(values: np.ndarray) -> np.ndarray:
    """A status code for each row: failed if it holds a NaN, diverged if an infinity."""
    codes = np.full(len(values), CONVERGED)
    if not np.isfinite(values).all():
        codes[np.isinf(values).any(axis=1)] = DIVERGED
        codes[np.isnan(values).any(axis=1)] = FAILED
    return codes


def require_success(codes: np.ndarray, label: str, advice: str) -> None:
    """Refuse a run in which every replicate failed. `label` is what they are called."""
    if (codes > BOUNDARY).all():
        raise InputError(
            f"All {label} failed: {describe_failures(count_failures(codes))}. {advice}"
        )


@dataclass(frozen=True, eq=False, repr=False)
class ReplicateResult(Reported):
    """A base for results. A subclass is a frozen dataclass too, and defines `_report`.

    Attributes:
        seed: The seed that was given or drawn. Passing it again repeats the run.
    """

    _names: tuple[str, ...]
    _values: np.ndarray  # a row for each replicate and a column for each name
    _codes: np.ndarray  # positions in STATUSES
    seed: Seed

    @property
    def replicates(self) -> "pd.DataFrame":
        """A row for each replicate: infinite where it diverges, NaN where it has no value."""
        import pandas as pd

        return pd.DataFrame(self._values, columns=list(self._names), copy=True)

    @cached_property
    def status(self) -> np.ndarray:
        """The `Status` of each replicate, which compares equal to its text."""
        return read_only(np.array(STATUSES, dtype=object)[self._codes])

    @property
    def failures(self) -> dict[Status, int]:
        """The number of failed replicates for each reason."""
        return count_failures(self._codes)

    @property
    def n_failed(self) -> int:
        """The number of replicates that are neither `converged` nor `boundary`."""
        return int(np.count_nonzero(self._codes > BOUNDARY))

    @property
    def _words(self) -> np.ndarray:
        return seed_words(self.seed)

    def _index(self, i: Any) -> int:
        """Check the argument of `sample`. A negative one counts from the end."""
        count = len(self._codes)
        return whole_number("The replicate's number", i, -count, count - 1) % count

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "status"}
