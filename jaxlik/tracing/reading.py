"""Tracing a user's function on a user's data: which columns it reads, and what it computes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.errors import InputError
from jaxlik.inputs.checks import brief
from jaxlik.inputs.layout import Layout, Path
from jaxlik.inputs.source import Shape, Source, Text, assemble
from jaxlik.inputs.table import Table, count_rows, read_table
from jaxlik.tracing.capture import capture, keeping
from jaxlik.tracing.graph import Graph
from jaxlik.tracing.labels import check_categories
from jaxlik.tracing.mistakes import explained
from jaxlik.tracing.rows import keeps_rows_apart
from jaxlik.tracing.snapshot import Snapshot

ColumnType = tuple[tuple[int, ...], np.dtype]
_KEPT_TRACES = 256


@dataclass(frozen=True)
class Call:
    """A user's function, and the form of its arguments.

    Attributes:
        role: How messages refer to the function.
        params: The layout of the parameters if it is called as `function(params, data)`, or None
            if it is called as `function(data)`.
    """

    snapshot: Snapshot
    role: str
    shape: Shape
    params: Layout | None

    def run(self, theta: Any, supply: Callable[[Path], Any], texts: Sequence[Text]) -> Any:
        """Call the function. `supply` gives each column that it looks up."""
        data = assemble(self.shape, supply, lazy=True)
        leading = () if self.params is None else (self.params.unflatten(theta),)
        try:
            with explained(self.role, texts):
                return self.snapshot.function(*leading, data)
        except InputError as error:
            if not self._seems_swapped(error):
                raise
            raise InputError(
                f"{self.role} may have its arguments in the wrong order: it is called with "
                f"the parameters first, and then the data. {error}"
            ) from error

    def _seems_swapped(self, error: InputError) -> bool:
        """Whether a column was sought among the parameters, or a parameter among the columns."""
        if self.params is None or self.shape.kind is not dict:
            return False
        if isinstance(cause := error.__cause__, KeyError):
            return any(cause.args == (key,) for key, _ in self.shape.content)
        names = (leaf.path[0] for leaf in self.params.leaves if leaf.path)
        return any(f"no column {name!r}." in str(error) for name in names)


@dataclass(frozen=True, eq=False)
class Reading:
    """A function traced for columns of given shapes.

    Attributes:
        graph: Takes theta, if the function has parameters, and then one array for each of `paths`.
            It gives the function's result as a flat float vector.
        output: The layout of that result.
        looked_up: The type of every column that the function looks up, used or not.
    """

    call: Call
    graph: Graph
    paths: tuple[Path, ...]
    output: Layout
    looked_up: tuple[tuple[Path, ColumnType | None], ...]

    @property
    def column_inputs(self) -> tuple[int, ...]:
        """The graph's input for each of `paths`."""
        return self.graph.inputs[self.call.params is not None :]

    def resized(self, rows: Mapping[Path, int] | int) -> "Reading":
        """The same function traced for other numbers of rows, by column or for all."""

        def resize(path: Path, kind: ColumnType | None) -> ColumnType | None:
            if kind is None or not kind[0]:
                return kind
            n = rows if isinstance(rows, int) else rows.get(path, kind[0][0])
            return (n, *kind[0][1:]), kind[1]

        types = tuple((path, resize(path, kind)) for path, kind in self.looked_up)
        return _trace(self.call, types, self.paths)

    def retyped(self, dtypes: Mapping[Path, np.dtype]) -> "Reading":
        """The same function traced with some columns of other types."""
        types = tuple(
            (path, kind and (kind[0], dtypes.get(path, kind[1]))) for path, kind in self.looked_up
        )
        return _trace(self.call, types, self.paths)

    @cached_property
    def is_rowwise(self) -> bool:
        """Whether the graph proves that entry i of the result depends on row i alone."""
        columns = self.column_inputs
        lengths = {self.graph.shape(value)[0] for value in columns if self.graph.shape(value)}
        if len(lengths) != 1:
            return False
        (n,) = lengths
        other = 1021 if n != 1021 else 1019  # a prime is unlikely to be the size of anything else
        try:
            return keeps_rows_apart(self.graph, self.resized(other).graph, n, other)
        except InputError:  # the function works for one number of rows only
            return False


def _flat_function(
    call: Call, types: tuple[tuple[Path, ColumnType | None], ...], layouts: list[Layout]
) -> Callable[..., Any]:
    def flat(*arrays: Any) -> Any:
        theta = None if call.params is None else arrays[0]
        numeric = [path for path, kind in types if kind is not None]
        columns = dict(zip(numeric, arrays[theta is not None :], strict=True))
        texts: list[Text] = []

        def supply(path: Path) -> Any:
            if path in columns:
                return columns[path]
            texts.append(Text(path))
            return texts[-1]

        layout, values = Layout.of(call.run(theta, supply, texts), f"What {call.role} returns", jnp)
        layouts[:] = [layout]
        return values

    return flat


@lru_cache(maxsize=_KEPT_TRACES)
def _trace(
    call: Call,
    types: tuple[tuple[Path, ColumnType | None], ...],
    paths: tuple[Path, ...] | None = None,
) -> Reading:
    """Trace for these column types. The graph takes `paths`, or else the columns that it uses."""
    numeric = [(path, kind) for path, kind in types if kind is not None]
    leading = [] if call.params is None else [((call.params.size,), np.dtype(float))]
    arrays = [jax.ShapeDtypeStruct(*kind) for kind in leading + [kind for _, kind in numeric]]
    layouts: list[Layout] = []
    graph = capture(_flat_function(call, types, layouts), arrays)
    live = graph.live()
    positions = {path: len(leading) + k for k, (path, _) in enumerate(numeric)}
    used = tuple(path for path, k in positions.items() if graph.inputs[k] in live)
    if paths is not None and not set(used) <= set(paths):
        raise InputError(f"{call.role} reads other columns when the number of rows changes.")
    paths = used if paths is None else paths
    graph = keeping(graph, [*range(len(leading)), *(positions[path] for path in paths)])
    return Reading(call, graph, paths, layouts[0], types)


def _column_type(source: Source, path: Path, as_numbers: bool) -> ColumnType | None:
    values = source.column(path).values
    if values.dtype == object:
        return None
    return values.shape, np.dtype(np.int64) if as_numbers and values.dtype == bool else values.dtype


def _find_lookups(call: Call, source: Source, as_numbers: bool) -> list[Path]:
    """Run the function on placeholders, noting the columns that it looks up."""
    found: dict[Path, None] = {}
    texts: list[Text] = []

    def supply(path: Path) -> Any:
        found[path] = None
        if (kind := _column_type(source, path, as_numbers)) is not None:
            return jnp.zeros(*kind)
        texts.append(Text(path, source.column(path)))
        return texts[-1]

    def run() -> None:
        call.run(None if call.params is None else jnp.zeros(call.params.size), supply, texts)

    try:
        jax.eval_shape(run)
    except InputError as error:
        if "shapes" in str(error):  # name the columns, if their lengths are the cause
            count_rows(source, {path: source.column(path) for path in found})
        raise
    if any(not source.column(path).values.size for path in found):
        count_rows(source, {path: source.column(path) for path in found})
    return list(found)


@lru_cache(maxsize=_KEPT_TRACES)
def _known_readings(call: Call) -> dict[tuple[Path, ...], dict[Any, Reading]]:
    """Earlier traces of a call, by the columns that it looked up and then by their types."""
    return {}


def trace(function: Any, source: Source, role: str, params: Layout | None = None) -> Reading:
    """Trace `function(params, data)`, or `function(data)` if there are no parameters."""
    if not callable(function):
        raise InputError(f"{role} must be a function, not {brief(function)}.")
    call = Call(Snapshot(function), role, source.shape, params)

    def types(paths: Sequence[Path], as_numbers: bool = False) -> Any:
        return tuple((path, _column_type(source, path, as_numbers)) for path in paths)

    known = _known_readings(call)
    for paths, readings in list(known.items()):
        if (reading := readings.get(types(paths))) is not None:
            return reading
    try:
        paths = tuple(_find_lookups(call, source, as_numbers=False))
        reading = _trace(call, types(paths))
    except InputError as error:
        # Booleans cannot be negated or subtracted, but the same column of 0 and 1 can.
        if not isinstance(error.__cause__, TypeError) or "bool" not in str(error.__cause__):
            raise
        paths = tuple(_find_lookups(call, source, as_numbers=True))
        reading = _trace(call, types(paths, as_numbers=True))
        graph = reading.graph
        if any(n.op == "not" and graph.types[n.inputs[0]].dtype != bool for n in graph.nodes):
            raise
    known.setdefault(paths, {})[types(paths)] = reading
    return reading


def read(
    function: Any,
    source: Source,
    role: str,
    params: Layout | None = None,
    also: Sequence[Path] = (),
    **options: Any,
) -> tuple[Reading, Table]:
    """Trace a function and take its columns, and `also`. `options` go to `read_table`."""
    reading = trace(function, source, role, params)
    if extra := [path for path in dict.fromkeys(also) if path not in reading.paths]:
        types = {path: _column_type(source, path, False) for path in extra}
        for path in (path for path in extra if types[path] is None):
            raise Text(path, source.column(path)).error
        types.update(reading.looked_up)
        reading = _trace(reading.call, tuple(types.items()), (*reading.paths, *extra))
    check_categories(reading.graph, reading.paths, source, role)
    dtypes = {path: kind[1] for path, kind in reading.looked_up if kind is not None}
    table = read_table(source, {path: dtypes[path] for path in reading.paths}, **options)
    if table.n_dropped:
        rows = {path: table.sizes[source.sample_of(path)] for path in dtypes}
        reading = reading.resized(rows)
    return reading, table
