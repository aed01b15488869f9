"""What the results of all simulations share: data sets numbered through their scenarios."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.repeated.fitter import DataSets
from jaxlik.resampling.results import ReplicateResult, read_only
from jaxlik.solvers.status import STATUSES

if TYPE_CHECKING:
    import pandas as pd


def side_by_side(blocks: Sequence[Mapping[str, np.ndarray]]) -> tuple[tuple[str, ...], np.ndarray]:
    """The names of each scenario's columns, and one matrix of them all; NaN where one is absent."""
    names = tuple(dict.fromkeys(name for block in blocks for name in block))
    count = len(next(iter(blocks[0].values())))
    values = np.empty((len(blocks) * count, len(names)), order="F")
    for number, block in enumerate(blocks):
        for column, name in enumerate(names):
            values[number * count : (number + 1) * count, column] = block.get(name, np.nan)
    return names, read_only(values)


@dataclass(frozen=True, eq=False, repr=False)
class Simulations(ReplicateResult):
    """A base for results. Data sets are numbered through one scenario after another."""

    _data_sets: tuple[DataSets, ...]
    _scenarios: Mapping[str, Sequence[Any]]  # a label for each scenario, by name
    _verdicts: Mapping[str, np.ndarray]  # the status columns of `replicates`, as codes
    _table: "pd.DataFrame"

    @property
    def n_simulations(self) -> int:
        """The number of data sets in each scenario."""
        return len(self._codes) // len(self._data_sets)

    @property
    def replicates(self) -> "pd.DataFrame":
        """Row i has the scenario of `sample(i)`, and what was computed from that data set."""
        import pandas as pd

        rows = np.arange(len(self._data_sets)).repeat(self.n_simulations)
        scenarios = pd.DataFrame(dict(self._scenarios), index=range(len(self._data_sets)))
        texts = [str(status) for status in STATUSES]
        verdicts = {k: pd.Categorical.from_codes(x, texts) for k, x in self._verdicts.items()}
        parts = scenarios.iloc[rows].reset_index(drop=True), super().replicates
        return pd.concat([*parts, pd.DataFrame(verdicts)], axis=1)

    def sample(self, i: int) -> Any:
        """The data set behind row i of `replicates`, as NumPy arrays."""
        scenario, simulation = divmod(self._index(i), self.n_simulations)
        return self._data_sets[scenario].data(self._words, simulation)

    def table(self) -> "pd.DataFrame":
        """The summary, as a DataFrame."""
        return self._table.copy()
