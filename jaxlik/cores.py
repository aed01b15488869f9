"""Sharing work among the cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def usable_cores() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def across_cores(function: Callable[..., Any], *arguments: Sequence[Any]) -> list[Any]:
    """`map` in threads, for a function that releases the interpreter's lock."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(function, *arguments))
