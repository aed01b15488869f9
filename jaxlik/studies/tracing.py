"""Tracing a user's function of a key and a scenario, so that scenarios share compiled code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array

from jaxlik.errors import InputError
from jaxlik.studies.scenarios import Scenario
from jaxlik.tracing.capture import capture, refuse_numpy_draws
from jaxlik.tracing.conversion import Purpose
from jaxlik.tracing.graph import Graph, digest_of

_KEY_WORDS = jax.ShapeDtypeStruct((2,), np.uint32)


class Caller(Protocol):
    """How to call one kind of function."""

    @property
    def role(self) -> str:
        """How messages refer to the function."""

    @property
    def types(self) -> tuple[Any, ...]:
        """The shape and dtype of each further array."""

    def __call__(self, function: Any, key: Array, values: Scenario, *arrays: Array) -> Any:
        """The form of the function's result, and its arrays."""


@dataclass(frozen=True)
class Traced:
    """A hashable function of a key's two words, a scenario's floats and further arrays.

    Attributes:
        moving: The scenario values that are arguments. The others are part of the graph.
        form: How the arrays that it gives are nested.
    """

    graph: Graph
    moving: tuple[str, ...]
    form: Any = field(compare=False)

    def __call__(self, words: Array, floats: Mapping[str, Any], *arrays: Any) -> list[Array]:
        return self.graph(words, *(floats[name] for name in self.moving), *arrays)

    @property
    def lane_bytes(self) -> int:
        """The size of the largest array that differs between data sets."""
        graph = self.graph
        own = graph.downstream((graph.inputs[0], *graph.inputs[1 + len(self.moving) :]))
        return 8 * max(graph.types[value].size for value in own)

    def digest(self, scenario: Scenario) -> str:
        """Identifies what is computed in this scenario, in any process."""
        return digest_of(self.graph.digest, *(np.asarray(scenario[name]) for name in self.moving))


def floats_of(scenario: Scenario) -> dict[str, np.ndarray]:
    """The values that can be arguments of compiled code."""
    return {
        name: np.asarray(value, float)
        for name, value in scenario.items()
        if isinstance(value, float) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")
    }


def _call(
    caller: Caller,
    function: Any,
    values: Scenario,
    moving: tuple[str, ...],
    words: Array,
    *arrays: Array,
) -> tuple[list[Array], Any]:
    key = jax.random.wrap_key_data(words, impl="threefry2x32")  # every sampler takes this kind
    values = {**values, **dict(zip(moving, arrays, strict=False))}
    form, results = caller(function, key, values, *arrays[len(moving) :])
    return list(results), form


def trace(caller: Caller, function: Any, values: Scenario) -> Traced:
    """Trace a function with as many of its floats left as arguments as it allows."""
    traced = _most_moving(caller, function, values)
    refuse_numpy_draws(traced.graph, function, caller.role)
    return traced


def _most_moving(caller: Caller, function: Any, values: Scenario) -> Traced:
    floats = floats_of(values)

    def moving(names: list[str]) -> Traced:
        types = [_KEY_WORDS, *(jax.ShapeDtypeStruct(floats[x].shape, float) for x in names)]
        call = partial(_call, caller, function, values, tuple(names))
        graph, form = capture(call, [*types, *caller.types], Purpose.SAMPLING)
        return Traced(graph, tuple(names), form)

    try:
        return moving(list(floats))
    except InputError:
        if not floats:
            raise
    traced = moving([])  # some float sets a size, picks a branch or goes to NumPy
    for name in floats if len(floats) > 1 else ():
        try:
            traced = moving([*traced.moving, name])
        except InputError:
            continue
    return traced
