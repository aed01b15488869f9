"""Telling whether a function still means what it did when it was traced."""

import numbers
import sys
import types
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from jaxlik.inputs.layout import is_pandas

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


def _is_users(module: str) -> bool:
    """Whether a module is the user's own code, which may be edited while the process runs."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    root = module.partition(".")[0]
    is_library = root in ("jaxlik", *_LIBRARIES) or root in sys.stdlib_module_names
    return not is_library and "site-packages" not in file and "dist-packages" not in file


def _function_parts(function: types.FunctionType) -> list[Any]:
    """Its code, defaults and variables, and what it may read from the user's modules."""
    names = _names(function.__code__)
    parts = [function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).values()]
    parts += [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not assigned yet
            parts.append(cell.cell_contents)
    opened = set()
    for part in parts:  # which grows, so as to follow package.module.name
        if isinstance(part, types.ModuleType) and part not in opened and _is_users(part.__name__):
            opened.add(part)
            parts += [vars(part)[name] for name in names if name in vars(part)]
    return parts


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
    if isinstance(value, property):
        return [value.fget]
    if is_pandas(value):
        columns = [value] if value.ndim == 1 else [column for _, column in value.items()]
        return [x.to_numpy(float, na_value=np.nan) for x in columns if x.dtype.kind in "biuf"]
    owner = value if isinstance(value, types.FunctionType | type) else type(value)
    if (owner.__module__ or "").partition(".")[0] in _LIBRARIES:
        return [value.__wrapped__] if hasattr(value, "__wrapped__") else []
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    classes = (kind for kind in getattr(owner, "__mro__", ()) if _is_users(kind.__module__))
    members = (member for kind in classes for member in vars(kind).values())
    return [*getattr(value, "__dict__", {}).values(), vars(type(value)).get("__call__"), *members]
