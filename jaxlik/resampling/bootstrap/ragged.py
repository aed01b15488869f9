"""Data sets that differ in size, from unequal clusters or a jackknife, in batches of one shape."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxlik.engine import Stage
from jaxlik.errors import InputError
from jaxlik.resampling.bootstrap.design import Design
from jaxlik.resampling.bootstrap.padding import padding
from jaxlik.resampling.bootstrap.resamples import Selection
from jaxlik.tracing.graph import Graph
from jaxlik.tracing.reading import Reading

_BATCH_BYTES = 2**24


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


def _resized(reading: Reading, design: Design, sizes: tuple[int, ...]) -> Graph:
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


def batches(
    reading: Reading, design: Design, selection: Selection, *, pad: bool
) -> Iterator[Batch]:
    """Group a selection's data sets by the graph that they need."""
    table, lengths = design.table, selection.sizes.sum(axis=1)
    offsets = np.cumsum(lengths) - lengths
    groups: dict[tuple[Any, ...], list[int]] = {}
    for lane, sizes in enumerate(map(tuple, selection.sizes.tolist())):
        capacity = _capacity(table.n_rows, sizes[0])
        padded = padding(reading, capacity, table.n_rows) if pad and len(sizes) == 1 else None
        is_padded = padded is not None and padded.extras(sizes[0]) is not None
        groups.setdefault((padded, (capacity,)) if is_padded else (None, sizes), []).append(lane)
    for (padded, sizes), members in groups.items():
        lanes, ends = np.array(members), np.cumsum(sizes)
        # Padding repeats the last row, so that it holds nothing that a real row could not.
        cells = offsets[lanes, None] + np.minimum(np.arange(ends[-1]), lengths[lanes, None] - 1)
        rows, columns = selection.rows[cells], []
        places = None if selection.places is None else selection.places[cells]
        for k, (column, span) in enumerate(zip(table.columns, table.segments(), strict=True)):
            if span is None:
                columns.append(np.broadcast_to(column, lanes.shape))
            elif k in design.labels and design.clusters is not None:
                columns.append(column[design.clusters.firsts][places])
            else:
                sample = table.source.sample_of(table.paths[k])
                own = rows[:, ends[sample] - sizes[sample] : ends[sample]]
                columns.append(column.take(own - span[0], axis=0))
        if padded is None:
            graph = _resized(reading, design, sizes)
        else:
            graph, extras = padded.graph, map(padded.extras, lengths[lanes].tolist())
            columns += map(np.array, zip(*extras, strict=True))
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
        lanes = max(1, min(2048, _BATCH_BYTES // lane_bytes))
        return [Stage(lambda _, *batch: self.compute(*batch), lanes, lane_bytes, padded=False)]

    def fingerprint(self) -> Mapping[str, str]:
        return self.identity()
