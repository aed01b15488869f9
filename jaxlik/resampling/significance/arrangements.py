"""Rearranged data sets: samples split again, columns shuffled, or signs flipped."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.errors import InputError
from jaxlik.inference.signs import Signs
from jaxlik.inputs.columns import joinable
from jaxlik.inputs.layout import Path
from jaxlik.inputs.source import column_name
from jaxlik.inputs.table import Table
from jaxlik.lanes import pick
from jaxlik.resampling.significance.data_sets import DataSets
from jaxlik.resampling.significance.orders import orders
from jaxlik.resampling.significance.selection import Cells
from jaxlik.solvers.refit import Drawn, Draws


@dataclass(frozen=True)
class _Shuffle:
    order: Any

    def __call__(self, arrays: Any, seed_words: Array, index: Array) -> Drawn:
        rows = self.order(arrays[0], seed_words, index)
        return tuple(_in_cells(pick(x, rows), x, mask) for x, mask in arrays[1]), None


@dataclass(frozen=True)
class _Flip:
    signs: Signs

    def __call__(self, arrays: Any, seed_words: Array, index: Array) -> Drawn:
        flips = self.signs(arrays[0], seed_words, index) < 0
        flipped = ((jnp.where(flips, -x.T, x.T).T, x, mask) for x, mask in arrays[1])
        return tuple(_in_cells(*each) for each in flipped), None


@dataclass(frozen=True)
class _Split:
    """Gives each pooled column's part for the first sample, then for the second, and so on."""

    order: Any
    sizes: tuple[int, ...]

    def __call__(self, arrays: Any, seed_words: Array, index: Array) -> Drawn:
        parts = jnp.split(self.order(arrays[0], seed_words, index), np.cumsum(self.sizes[:-1]))
        return tuple(pick(pooled, rows) for rows in parts for pooled in arrays[1]), None


def _in_cells(new: Array, old: Array, mask: Array | None) -> Array:
    return new if mask is None else jnp.where(mask[None], new, old)


class _Splits(DataSets):
    def _replaced(self, seed_words: np.ndarray, index: int) -> dict[Path, np.ndarray]:
        draw: Any = self.draws.draw
        rows = np.asarray(draw.order(self.draws.arrays[0], seed_words, index))
        return _unread_rows(self.table, rows) | self.columns(seed_words, index)


def _unread_rows(table: Table, rows: np.ndarray) -> dict[Path, np.ndarray]:
    """The other columns that all samples have, so that a row moves as a whole."""
    data, paths = table.rebuild(), set(table.source.paths())
    moved: dict[Path, np.ndarray] = {}
    for name in {path[1:] for path in paths - set(table.paths)}:
        own = [(sample, *name) for sample in range(len(table.sizes))]
        if paths.issuperset(own):
            parts = [np.asarray(reduce(getitem, path, data)) for path in own]
            if [x.shape for x in parts] == [(n, *parts[0].shape[1:]) for n in table.sizes]:
                dealt = np.split(
                    np.concatenate(joinable(parts) if parts[0].ndim == 1 else parts)[rows],
                    np.cumsum(table.sizes[:-1]),
                )
                moved.update(zip(own, dealt, strict=True))
    return moved


Masked = dict[Path, tuple[np.ndarray, np.ndarray | None]]


def masked(table: Table, cells: Cells) -> Masked:
    """Each column that has such cells, with its mask unless they are all of it."""
    columns = dict(zip(table.paths, table.columns, strict=True))
    return {path: (columns[path], None if mask.all() else mask) for path, mask in cells.items()}


def _values(columns: Masked) -> list[np.ndarray]:
    return [x if mask is None else x[:, mask] for x, mask in columns.values()]


def _within(strata: np.ndarray | None) -> str:
    return "" if strata is None else f" within {strata.max() + 1:,} strata"


def shuffled(table: Table, columns: Masked, strata: np.ndarray | None, limit: int) -> DataSets:
    """Shuffle these columns together, leaving the others in place."""
    order, arrays, count = orders(_values(columns), strata, limit, deals_rows=False)
    draws = Draws(_Shuffle(order), (arrays, tuple(columns.values())), tuple(columns), limit=count)
    return DataSets(table, draws, f"shuffles{_within(strata)}")


def flipped(table: Table, columns: Masked, limit: int) -> DataSets:
    """Give each row of these columns a sign of its own."""
    for path, (column, _) in columns.items():
        if column.dtype == bool:
            raise InputError(
                f"flip names {column_name(path)}, which holds booleans. Give it values whose sign "
                "means something, such as the differences within pairs."
            )
    matters = np.any([x.reshape(len(x), -1).any(axis=1) for x in _values(columns)], axis=0)
    signs, arrays, count = Signs.of(matters, limit)
    draws = Draws(_Flip(signs), (arrays, tuple(columns.values())), tuple(columns), limit=count)
    return DataSets(table, draws, "sign flips")


def split(
    table: Table, names: Sequence[Path], strata: np.ndarray | None, limit: int, *, ordered: bool
) -> DataSets:
    """Pool the samples' columns of these names and split them again.

    If `ordered`, each order of the rows within a sample is an arrangement of its own.
    """
    columns, samples = dict(zip(table.paths, table.columns, strict=True)), range(len(table.sizes))
    for name in names:
        coded = (table.source.column((sample, *name)).categories for sample in samples)
        if len({None if each is None else tuple(each) for each in coded}) > 1:
            raise InputError(
                f"The samples are pooled, but {column_name((0, *name))} has other categories than "
                "it has in another sample, so one code would mean two things. Give them the same "
                "categories, with one pd.CategoricalDtype or pl.Enum."
            )
    pooled = tuple(np.concatenate([columns[s, *name] for s in samples]) for name in names)
    labels = np.arange(table.n_rows) if ordered else np.repeat(samples, table.sizes)
    order, arrays, count = orders([labels], strata, limit, deals_rows=True)
    paths = tuple((sample, *name) for sample in samples for name in names)
    draws = Draws(_Split(order, table.sizes), (arrays, pooled), paths, limit=count)
    return _Splits(table, draws, f"splits of {len(samples)} samples{_within(strata)}")
