"""From drawn units to a data set: as weights on the rows, as columns, or in the user's form."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxlik.engine import lanes_for, replicate_key
from jaxlik.errors import InputError
from jaxlik.inputs.layout import Path
from jaxlik.lanes import pick, unfused
from jaxlik.resampling.bootstrap.design import Design, is_whole
from jaxlik.resampling.bootstrap.schemes import Cases, Picking
from jaxlik.resampling.statistic import over_indices


class Arrays(NamedTuple):
    """What a resample is made from. `weights` are those of the rows inside clusters."""

    scheme: Any
    clusters: Any = None
    weights: Any = None
    columns: tuple[Any, ...] = ()


def arrays_of(design: Design, with_columns: bool = False) -> Arrays:
    """The arrays for drawing weights, or for drawing columns too."""
    weights = None if design.clusters is None else design.table.weights
    columns = design.table.columns if with_columns else ()
    return Arrays(design.drawing[1], design.clusters, weights, columns)


@dataclass(frozen=True)
class Units:
    """Replicate i's units, or else those of `nested` resamples of it."""

    scheme: Any
    nested: int = 0

    def __call__(self, arrays: Any, seed_words: Array, index: Array) -> Array:
        key = replicate_key(seed_words, index)
        drawn = self.scheme.draw(key, arrays)
        if not self.nested:
            return drawn
        return jax.vmap(lambda k: self.scheme.redraw(k, arrays, drawn))(
            inner_keys(key, self.nested)
        )


def inner_keys(key: Array, count: int) -> Array:
    """Keys for the resamples of one resample."""
    return replicate_key(jax.random.key_data(key), np.arange(count))


def row_weights(scheme: Any, arrays: Arrays, drawn: Array) -> Array:
    """How often each row counts in a resample."""
    copies = scheme.copies(drawn)
    if arrays.clusters is not None:
        copies = pick(copies, arrays.clusters.codes)
    return copies if arrays.weights is None else copies * arrays.weights


@dataclass(frozen=True)
class Counted:
    """A resample as weights on the shared rows."""

    scheme: Any

    def __call__(self, arrays: Arrays, seed_words: Array, index: Array) -> tuple[tuple[()], Array]:
        drawn = self.scheme.draw(replicate_key(seed_words, index), arrays.scheme)
        return (), row_weights(self.scheme, arrays, drawn)


@dataclass(frozen=True)
class Gathered:
    """A resample as columns of its own, of the usual length. One with no segment stays as it is."""

    scheme: Picking
    segments: tuple[tuple[int, int] | None, ...]

    @classmethod
    def of(cls, design: Design) -> "Gathered":
        segments = enumerate(design.table.segments())
        return cls(design.drawing[0], tuple(None if k in design.labels else s for k, s in segments))

    def arguments(self, arrays: Arrays, drawn: Array) -> tuple[Array, ...]:
        rows, clusters = drawn, arrays.clusters
        if clusters is not None:
            starts = pick(pick(clusters.starts, drawn), clusters.codes)
            rows = pick(clusters.order, starts + clusters.ranks)

        @cache
        def own(first: int, end: int) -> Array:
            # Sums and slices are vectorised on their own, but not inside a gather.
            is_plain = isinstance(self.scheme, Cases) and clusters is None
            return rows if is_plain else unfused(lambda: rows[first:end] - first)

        return tuple(
            column if span is None else pick(column, own(*span))
            for column, span in zip(arrays.columns, self.segments, strict=True)
        )

    def __call__(self, arrays: Arrays, seed_words: Array, index: Array) -> tuple[Any, None]:
        drawn = self.scheme.draw(replicate_key(seed_words, index), arrays.scheme)
        return self.arguments(arrays, drawn), None


class Selection(NamedTuple):
    """Data sets of any sizes, as row numbers laid end to end.

    Attributes:
        sizes: The rows of each data set in each independent sample.
        places: For each of `rows`, the cluster whose place it takes; None without clusters.
    """

    rows: np.ndarray
    sizes: np.ndarray
    places: np.ndarray | None = None


def drawn_units(
    design: Design, seed_words: Any, indices: Sequence[int] | np.ndarray, nested: int = 0
) -> np.ndarray:
    """`Units` for any number of replicates, from one compilation."""
    scheme, arrays = design.drawing
    width = lanes_for(8 * max(len(design.strata.codes), 512) * max(1, nested), most=64)
    batches = np.resize(indices, (-(-len(indices) // width), width))
    units = Units(scheme, nested)
    pieces = [over_indices(units, arrays, seed_words, batch) for batch in batches]
    return np.concatenate(pieces)[: len(indices)]


def cluster_rows(design: Design, drawn: np.ndarray) -> Selection:
    """The rows of the clusters in each row of `drawn`, one cluster after another."""
    clusters, ends = design.clusters, np.cumsum(design.table.sizes)
    assert clusters is not None
    sizes = clusters.sizes[drawn]
    flat = sizes.ravel()
    shifts = clusters.starts[drawn].ravel() - (np.cumsum(flat) - flat)
    rows = clusters.order[np.repeat(shifts, flat) + np.arange(flat.sum())]
    places = np.repeat(np.tile(np.arange(drawn.shape[1], dtype=np.int32), len(drawn)), flat)
    first_of_sample = np.searchsorted(clusters.firsts, ends - design.table.sizes)
    return Selection(rows, np.add.reduceat(sizes, first_of_sample, axis=1), places)


def weights_of(design: Design, seed_words: Any, index: int) -> np.ndarray:
    """How often each row of the table counts in one replicate."""
    (drawn,) = drawn_units(design, seed_words, [index])
    return np.array(row_weights(design.drawing[0], arrays_of(design), drawn), float)


def _rows(design: Design, seed_words: Any, index: int) -> tuple[Any, Any, Any]:
    """One replicate's rows, the clusters whose places they take or None, and weights or None."""
    table, clusters = design.table, design.clusters
    if not isinstance(design.drawing[0], Picking):
        return np.arange(table.n_rows), None, weights_of(design, seed_words, index)
    drawn = drawn_units(design, seed_words, [index])
    if clusters is None:
        return drawn[0], None, None
    if design.is_ragged:
        rows, _, places = cluster_rows(design, drawn)
    else:
        places = clusters.codes
        rows = clusters.order[clusters.starts[drawn[0]][places] + clusters.ranks]
    return rows, places, None if table.weights is None else table.weights[rows]


def sample_of(design: Design, seed_words: Any, index: int) -> Any:
    """One replicate's data set, nested as the user's data are."""
    table, (rows, places, weights) = design.table, _rows(design, seed_words, index)
    if weights is not None and design.kind != "bayesian" and is_whole(weights):
        each = np.repeat(np.arange(len(rows)), weights.astype(int))
        rows, places, weights = rows[each], None if places is None else places[each], None
    replaced: dict[Path, Any] = {}
    if places is not None and design.clusters is not None:
        firsts = design.clusters.firsts[places]
        for k in design.labels:
            replaced[table.paths[k]] = table.columns[k][firsts]
        if (path := design.cluster_path) is not None and path not in table.paths:
            replaced[path] = table.rebuild(firsts)[path[0]]
    is_named = table.weights_path is not None and table.weights_path not in table.paths
    if table.weights_path is not None and is_named:
        replaced[table.weights_path] = np.ones(len(rows), int) if weights is None else weights
    data = table.rebuild(rows, replaced)
    if weights is None or is_named:
        return data
    if not isinstance(data, dict) or "weights" in data:
        raise InputError(
            "This replicate gives the rows weights, and these data have no room for a column "
            "'weights'. The result's weights(i) gives them, to use with the original data."
        )
    return {**data, "weights": weights}
