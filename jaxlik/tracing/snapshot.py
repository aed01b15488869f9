"""Telling whether a function still means what it did when it was traced."""

import numbers
import types
from functools import partial
from typing import Any

import numpy as np

_DEPTH = 6
_LIBRARIES = ("jax", "jaxlib", "numpy", "scipy", "pandas", "builtins", "math")


class Snapshot:
    """A function with the present values of the globals and enclosed variables that it reads.

    Equal snapshots trace alike, so they can key a cache that a changed global cannot outdate.
    """

    def __init__(self, function: Any) -> None:
        self.function = function
        self._alive: list[Any] = []  # so that no id in the state is reused
        self._state = self._describe(function, _DEPTH, set())
        self._hash = hash(self._state)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._state == other._state

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.function,)

    def _describe(self, value: Any, depth: int, seen: set[int]) -> Any:
        if value is None or isinstance(value, numbers.Number | str):
            return type(value), value
        if isinstance(value, np.ndarray) and value.dtype != object:
            return value.shape, value.dtype, hash(value.tobytes())
        self._alive.append(value)
        if not depth or id(value) in seen:
            return id(value)
        seen.add(id(value))
        return id(value), *(self._describe(part, depth - 1, seen) for part in _parts(value))


def _names(code: types.CodeType) -> list[str]:
    inner = (_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return [*code.co_names, *(name for names in inner for name in names)]


def _parts(value: Any) -> list[Any]:
    """What a value holds that could change its meaning."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, partial):
        return [value.func, value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.ModuleType):
        return []
    owner = value if isinstance(value, types.FunctionType | type) else type(value)
    if (owner.__module__ or "").partition(".")[0] in _LIBRARIES:
        return [value.__wrapped__] if hasattr(value, "__wrapped__") else []
    if not isinstance(value, types.FunctionType):
        return [*getattr(value, "__dict__", {}).values(), vars(type(value)).get("__call__")]
    parts = [value.__defaults__, *(value.__kwdefaults__ or {}).values()]
    parts += [value.__globals__.get(name) for name in _names(value.__code__)]
    for cell in value.__closure__ or ():
        try:
            parts.append(cell.cell_contents)
        except ValueError:  # a variable that is not assigned yet
            continue
    return parts
