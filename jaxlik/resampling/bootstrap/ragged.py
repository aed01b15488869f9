"""Data sets that differ in size, from unequal clusters or a jackknife, in batches of one shape."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxlik.engine import Stage, lanes_for
from jaxlik.errors import InputError
from jaxlik.resampling.bootstrap.design import Design
from jaxlik.resampling.bootstrap.padding import padding
from jaxlik.resampling.bootstrap.resamples import Selection
from jaxlik.tracing.graph import Graph
from jaxlik.tracing.reading import Reading


class Batch(NamedTuple):
    """Some of a selection's data sets, all of one shape.

    Attributes:
        columns: The graph's arguments after any parameters, each with a leading axis over `lanes`.
        sizes: The rows of each independent sample, padding included.
        places: The cluster of each row in each lane, or None.
    """

    lanes: np.ndarray
    graph: Graph
    columns: tuple[np.ndarray, ...]
    sizes: tuple[int, ...]
    places: np.ndarray | None
    is_padded: bool


def resized(reading: Reading, design: Design, sizes: tuple[int, ...]) -> Graph:
    """The function's graph for independent samples of these sizes."""
    sample_of = design.table.source.sample_of
    try:
        return reading.resized(
            {path: sizes[sample_of(path)] for path, _ in reading.looked_up}
        ).graph
    except InputError as error:
        raise InputError(
            f"Resamples of unequal clusters differ in size, but {reading.call.role} does not "
            f"work for {sum(sizes):,} rows. Take every length from the data, as in len(x). {error}"
        ) from error


def _capacity(usual: int, size: int) -> int:
    """The first step of a short ladder that leaves room for padding."""
    capacity = usual + usual // 4 + 8
    while capacity <= size:
        capacity *= 2
    return capacity


def _runs(values: np.ndarray, firsts: np.ndarray, lengths: np.ndarray, width: int) -> np.ndarray:
    """Runs of values as rows. Padding repeats the last, and so holds nothing unusual."""
    if (lengths == width).all():
        return np.lib.stride_tricks.sliding_window_view(values, width)[firsts]
    return values.take(firsts[:, None] + np.minimum(np.arange(width), lengths[:, None] - 1))


def batches(
    reading: Reading, design: Design, selection: Selection, *, pad: bool
) -> Iterator[Batch]:
    """Group a selection's data sets by the graph that they need."""
    table, lengths = design.table, selection.sizes.sum(axis=1)
    offsets = np.cumsum(lengths) - lengths
    groups: dict[tuple[Any, ...], list[np.ndarray]] = {}
    order = np.lexsort(selection.sizes.T)
    changes = np.flatnonzero(np.diff(selection.sizes[order], axis=0).any(axis=1))
    for alike in np.split(order, changes + 1):
        sizes = tuple(selection.sizes[alike[0]].tolist())
        capacity = _capacity(table.n_rows, sizes[0])
        padded = padding(reading, capacity, table.n_rows) if pad and len(sizes) == 1 else None
        is_padded = padded is not None and padded.extras(sizes[0]) is not None
        groups.setdefault((padded, (capacity,)) if is_padded else (None, sizes), []).append(alike)
    for (padded, sizes), members in groups.items():
        lanes, ends = np.concatenate(members), np.cumsum(sizes)
        runs = partial(_runs, firsts=offsets[lanes], lengths=lengths[lanes], width=ends[-1])
        rows, columns = runs(selection.rows), []
        places = None if selection.places is None else runs(selection.places)
        for k, (column, span) in enumerate(zip(table.columns, table.segments(), strict=True)):
            if span is None:
                columns.append(np.broadcast_to(column, lanes.shape))
            elif k in design.labels and design.clusters is not None:
                columns.append(column[design.clusters.firsts][places])
            else:
                sample = table.source.sample_of(table.paths[k])
                own = rows[:, ends[sample] - sizes[sample] : ends[sample]]
                columns.append(column.take(own - span[0] if span[0] else own, axis=0))
        if padded is None:
            graph = resized(reading, design, sizes)
        else:
            distinct, which = np.unique(lengths[lanes], return_inverse=True)
            graph, extras = padded.graph, map(padded.extras, distinct.tolist())
            columns += (np.array(each)[which] for each in zip(*extras, strict=True))
        yield Batch(lanes, graph, tuple(columns), sizes, places, padded is not None)


def merged(parts: list[tuple[np.ndarray, Mapping[str, np.ndarray]]]) -> dict[str, np.ndarray]:
    """The outputs of batches, each given with its lanes, back in the selection's order."""
    order = np.argsort(np.concatenate([lanes for lanes, _ in parts]))
    return {name: np.concatenate([part[name] for _, part in parts])[order] for name in parts[0][1]}


@dataclass(frozen=True, eq=False)
class SelectionJob:
    """The engine's job for data sets that are put together on the host.

    Attributes:
        compute: Gives a batch's outputs from the seed's words and the indices.
        each: How many data sets one replicate has.
    """

    design: Design
    compute: Callable[[Any, np.ndarray], Mapping[str, np.ndarray]]
    identity: Callable[[], Mapping[str, str]] = dict
    each: int = 1
    arrays: None = None

    def stages(self) -> list[Stage]:
        table = self.design.table
        lane_bytes = self.each * (32 * table.n_rows + 3 * sum(c.nbytes for c in table.columns))
        lanes = lanes_for(lane_bytes // 2, most=2048)
        return [Stage(lambda _, *batch: self.compute(*batch), lanes, lane_bytes, padded=False)]

    def fingerprint(self) -> Mapping[str, str]:
        return self.identity()
