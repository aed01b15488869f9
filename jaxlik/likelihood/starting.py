"""Calling a user's start, which may be a function of the data, or of a key and the data."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlik.errors import InputError
from jaxlik.inputs.layout import Path
from jaxlik.inputs.source import Source, Text, assemble
from jaxlik.inputs.table import Table
from jaxlik.likelihood.problem import Problem
from jaxlik.tracing.mistakes import explained


def takes_key(start: Callable[..., Any]) -> bool:
    """Whether a start function is `start(key, data)` rather than `start(data)`."""
    parameters = inspect.signature(start).parameters.values()
    positional = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return sum(p.default is p.empty for p in positional) > 1


def call_start(start: Any, source: Source, table: Table | None = None, key: Any = None) -> Any:
    """The parameters that a start gives. A function gets NumPy columns, of the table's rows."""
    if not callable(start):
        return start
    texts: list[Text] = []

    def supply(path: Path) -> Any:
        column = source.column(path)
        if column.is_text:
            texts.append(Text(path, column))
            return texts[-1]
        rows = None if table is None else table.kept[source.sample_of(path)]
        return np.array(
            column.values if rows is None or not column.values.ndim else column.values[rows]
        )

    data = assemble(source.shape, supply, lazy=True)
    with explained("The start function", texts):
        if takes_key(start):
            return start(jax.random.key(0) if key is None else key, data)
        return start(data)


def is_random(start: Any, override: Any) -> bool:
    """Whether the start that a fit uses is a function of a key."""
    given = start if override is None else override
    return callable(given) and takes_key(given)


def draw_start(problem: Problem, start: Any, override: Any, key: Any) -> np.ndarray | None:
    """The theta that a start gives for a key, with the fixed values; None if outside the domain."""
    table, coordinates = problem.table, problem.coordinates
    drawn = call_start(start if override is None else override, table.source, table, key)
    theta = coordinates.layout.flatten(drawn, "start", default=problem.anchor)
    try:
        theta = coordinates.with_fixed(theta, {k: problem.anchor[k] for k in coordinates.fixed})
        coordinates.check_inside(theta, "start")
    except (InputError, np.linalg.LinAlgError):
        return None
    return theta
