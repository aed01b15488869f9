"""A user's own simulator, as a function from a key to a table's new columns."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.errors import InputError
from jaxlik.inputs.layout import Layout, Path
from jaxlik.inputs.source import Shape, Text, assemble, column_name
from jaxlik.likelihood.problem import Problem
from jaxlik.likelihood.response.declaration import changed_columns
from jaxlik.tracing.capture import capture
from jaxlik.tracing.mistakes import explained
from jaxlik.tracing.reading import ColumnType, trace
from jaxlik.tracing.snapshot import Snapshot


@dataclass(frozen=True)
class CustomDraw:
    """`draw(key, (theta, columns))`, where `columns` are those of the table.

    Attributes:
        types: Of every column that the table holds or the simulator looks up; None for text.
    """

    snapshot: Snapshot
    shape: Shape
    layout: Layout
    paths: tuple[Path, ...]
    types: tuple[tuple[Path, ColumnType | None], ...]

    def by_path(self, key: Array, arrays: Any) -> dict[Path, Array]:
        """Every column that the simulator replaces, whether or not the table holds it."""
        theta, columns = arrays
        held, types = dict(zip(self.paths, columns, strict=True)), dict(self.types)

        def supply(path: Path) -> Any:
            if path in held:
                return jnp.asarray(held[path])
            kind = types.get(path)
            return Text(path) if kind is None else jnp.zeros(*kind)

        data = assemble(self.shape, supply, lazy=True)
        with explained("simulator"):
            drawn = self.snapshot.function(key, self.layout.unflatten(theta), data)
            return {path: jnp.asarray(new) for path, new in changed_columns(drawn, data)}

    def __call__(self, key: Array, arrays: Any) -> tuple[Array, ...]:
        drawn, pairs = self.by_path(key, arrays), zip(self.paths, arrays[1], strict=True)
        return tuple(drawn[path].astype(old.dtype) for path, old in pairs if path in drawn)

    def _traced(self, impl: str) -> tuple[dict[Path, np.dtype], str]:
        types, drawn_types = dict(self.types), {}

        def flat(words: Array, theta: Array, *columns: Array) -> list[Array]:
            drawn = self.by_path(jax.random.wrap_key_data(words, impl=impl), (theta, columns))
            self._check(drawn)
            drawn_types.update({path: np.dtype(new.dtype) for path, new in drawn.items()})
            return list(drawn.values())

        kinds: list[Any] = [((2,), np.uint32), ((self.layout.size,), float)]
        kinds += [types[path] for path in self.paths]
        return drawn_types, capture(flat, [jax.ShapeDtypeStruct(*kind) for kind in kinds]).digest

    def _check(self, drawn: dict[Path, Array]) -> None:
        if not drawn.keys() & set(self.paths):
            raise InputError(
                "simulator returns no new value for any column that loglik reads. Return the "
                "columns that it replaces, nested as the data are: {'y': ...} for a dict or a "
                "frame, or one array where the data are one array."
            )
        for path, kind in self.types:
            if path in drawn and kind is not None and drawn[path].shape != kind[0]:
                raise InputError(
                    f"simulator gives {column_name(path)} the shape {drawn[path].shape}, but it "
                    f"has shape {kind[0]}. Take the number of rows from the data, as in "
                    "jax.random.normal(key, data['y'].shape)."
                )

    @cached_property
    def traits(self) -> tuple[str, dict[Path, np.dtype], str]:
        """The kind of key that it takes, the type of each column that it gives, and a digest."""
        try:
            return "philox4x32", *self._traced("philox4x32")
        except InputError:  # jax.random.poisson, for one, takes only threefry keys
            return "threefry2x32", *self._traced("threefry2x32")

    @property
    def replaced(self) -> tuple[int, ...]:
        return tuple(k for k, path in enumerate(self.paths) if path in self.traits[1])


@lru_cache(maxsize=256)
def _shared(draw: CustomDraw) -> CustomDraw:
    """The first of equal draws, which has its traits already."""
    return draw


def _draw_for(problem: Problem) -> CustomDraw:
    table, layout = problem.table, problem.coordinates.layout
    types = dict(trace(problem.declared.probe, table.source, "simulator", layout).looked_up)
    for path, kind in types.items():
        if kind is not None and kind[0]:
            types[path] = (table.sizes[table.source.sample_of(path)], *kind[0][1:]), kind[1]
    types.update({p: (c.shape, c.dtype) for p, c in zip(table.paths, table.columns, strict=True)})
    snapshot = Snapshot(problem.declared.simulator)
    return _shared(
        CustomDraw(snapshot, table.source.shape, layout, table.paths, tuple(types.items()))
    )


def custom_draw(problem: Problem) -> tuple[CustomDraw, Problem]:
    """The problem's simulator, and the problem with columns wide enough for what it draws."""
    draw = _draw_for(problem)
    widened = widen(problem, draw.traits[1])
    return (draw if widened is problem else _draw_for(widened)), widened


def widen(problem: Problem, needed: dict[Path, np.dtype]) -> Problem:
    """The problem with any column that cannot hold values of its needed type made to."""
    table, wider = problem.table, {}
    for path, column in zip(table.paths, table.columns, strict=True):
        if not np.can_cast(needed.get(path, column.dtype), column.dtype, "same_kind"):
            wider[path] = np.dtype(float if needed[path].kind == "f" else np.int64)
    if not wider:
        return problem
    pairs = zip(table.paths, table.columns, strict=True)
    columns = tuple(
        column.astype(wider.get(path, column.dtype), copy=False) for path, column in pairs
    )
    return replace(
        problem, reading=problem.reading.retyped(wider), table=replace(table, columns=columns)
    )
