"""Data in which some columns have a leading axis over data sets."""

import copy
import numbers
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jax import Array

from jaxlik.engine.job import data_digest
from jaxlik.errors import InputError
from jaxlik.inputs.checks import listing, unknown
from jaxlik.inputs.columns import as_frame, frame_cells, private_copy, read_column
from jaxlik.inputs.layout import Path, is_pandas
from jaxlik.inputs.source import Samples, column_name

_MOST_CANDIDATES = 64


@dataclass(frozen=True)
class _Rows:
    positions: tuple[int, ...]

    def __call__(self, stacks: Any, _: Array, index: Array) -> tuple[Array, ...]:
        return tuple(stacks[k][index] for k in self.positions)


def _stack(value: Any, path: Path) -> np.ndarray:
    """A private array of a column's values in every data set, with NaN where one is missing."""
    name = column_name(path)
    if (frame := as_frame(value)) is not None:
        value = frame_cells(frame, name)
    column = read_column(value, name)
    if column.is_text or not column.values.ndim or not len(column.values):
        raise InputError(
            f"each names {name}, which must be an array of numbers with a row for each data set."
        )
    if column.hides_numbers:
        raise InputError(
            f"each names {name}, a Categorical of numbers, which could mean them or their codes. "
            "Pass np.asarray(column) for the numbers, or column.cat.codes for the codes."
        )
    stack = column.values if column.gaps is None else np.where(column.gaps, np.nan, column.values)
    if isinstance(value, np.ma.MaskedArray):  # its type should not depend on its mask
        stack = stack.astype(float)
    if (cells := column.cells()).dtype != stack.dtype:
        present = slice(None) if column.gaps is None else ~column.gaps
        if len(set(cells[present].flat)) > len(np.unique(stack[present])):
            raise InputError(
                f"each names {name}, whose numbers have so many digits that different ones would "
                "become equal as floats. If they are labels, number them from 0 first."
            )
    return private_copy(stack)


def _chosen(data: Any, each: Any) -> dict[Path, Any]:
    """The columns that `each` names."""
    if as_frame(data) is None and isinstance(data, Mapping | tuple):
        columns = dict(data) if isinstance(data, Mapping) else dict(enumerate(data))
    elif each is True:
        return {(): data}
    else:
        raise InputError(
            "fit_many takes a dict of columns, as in fit_many({'y': Y, 'X': X}, each='y'), where Y "
            "has a row for each data set. If a data set is one array, pass each=True."
        )
    is_one = isinstance(each, str | numbers.Number | None)
    if not (names := list(columns) if each is True else [each] if is_one else list(each)):
        raise InputError("each must name the columns that have a row for each data set.")
    for name in names:
        if not isinstance(name, Hashable) or name not in columns:
            raise unknown("column for each=", name, columns)
    return {(name,): columns[name] for name in names}


def _check_labels(chosen: Mapping[Path, Any], shared: Sequence[Any]) -> Any:
    """The pandas index that labels the data sets, if any. Labels that disagree are refused."""
    import pandas as pd

    labelled = [value for value in chosen.values() if is_pandas(value)]
    if not all(value.index.equals(labelled[0].index) for value in labelled):
        raise InputError("The pandas indexes of the columns in each= differ. Align them first.")
    rows = [value.columns for value in labelled if value.ndim == 2]
    rows += [value.index for value in shared if is_pandas(value)]
    if not all(isinstance(index, pd.RangeIndex) for index in rows):
        named = [index for index in rows if not isinstance(index, pd.RangeIndex)]
        # Bare positions go with any names, but not with the same numbers in another order.
        rows = [i for i in rows if not isinstance(i, pd.RangeIndex) or i.isin(named[0]).any()]
        if not all(index.equals(rows[0]) for index in rows):
            raise InputError(
                "The pandas labels of the observations differ: a frame in each= has them as its "
                "columns, and a shared column as its index. Align them, or pass .to_numpy() to "
                "match them by position."
            )
    return labelled[0].index if labelled else None


@dataclass(frozen=True, eq=False)
class Stacked:
    """The data sets of `Model.fit_many`.

    Attributes:
        shared: The user's data, with None for the columns in `varying`.
        arrays: Those columns.
        labels: A pandas index over the data sets, or None.
    """

    shared: Any
    varying: tuple[Path, ...]
    arrays: tuple[np.ndarray, ...]
    labels: Any

    @classmethod
    def of(cls, data: Any, each: Any) -> "Stacked":
        """Copy and check the user's data."""
        chosen = _chosen(data, each)
        stacks = tuple(_stack(value, path) for path, value in chosen.items())
        if len({len(stack) for stack in stacks}) > 1:
            pairs = zip(chosen, stacks, strict=True)
            counts = listing(f"{column_name(path)} has {len(stack):,}" for path, stack in pairs)
            raise InputError(f"The columns in each= differ in their number of data sets: {counts}.")
        shared = copy.deepcopy(_with(data, dict.fromkeys(chosen)))
        others = list(shared.values() if isinstance(shared, dict) else shared or ())
        return cls(shared, tuple(chosen), stacks, _check_labels(chosen, others))

    @property
    def limit(self) -> int:
        return len(self.arrays[0])

    @cached_property
    def digest(self) -> str:
        return data_digest(self.varying, *self.arrays)

    def candidates(self) -> list[int]:
        """Data sets from all over, those without a missing value first."""
        holed = np.any([np.isnan(x.reshape(len(x), -1).min(axis=1)) for x in self.arrays], axis=0)
        order = np.random.default_rng(0).permutation(self.limit)
        return order[np.argsort(holed[order], kind="stable")][:_MOST_CANDIDATES].tolist()

    def drawing(self, paths: Sequence[Path]) -> _Rows:
        return _Rows(tuple(map(self.varying.index, paths)))

    def data(self, seed_words: Any, index: int) -> Any:
        rows = (np.array(stack[index]) for stack in self.arrays)
        return _with(self.shared, dict(zip(self.varying, rows, strict=True)))

    def on_gap(self, seed_words: Any, index: int) -> None:
        """A missing value is for the fit's own `missing` to deal with."""


def _with(data: Any, columns: Mapping[Path, Any]) -> Any:
    """The data with some columns replaced."""
    if () in columns:
        return columns[()]
    if isinstance(data, Mapping):
        return {name: columns.get((name,), value) for name, value in data.items()}
    parts = tuple(columns.get((k,), value) for k, value in enumerate(data))
    return type(data)(*parts) if isinstance(data, Samples) or hasattr(data, "_fields") else parts
