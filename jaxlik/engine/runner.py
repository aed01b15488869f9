"""Computing one batch of a job on one device of this process."""

import threading
from collections.abc import Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from jaxlik.engine import sizing
from jaxlik.engine.job import DEFERRED, Job, Outputs

# While a stage runs: the event that stops its run. A run that finds one here is nested.
enclosing_stop: ContextVar[threading.Event | None] = ContextVar("enclosing_stop", default=None)


class Stopped(BaseException):
    """Unwinds a batch whose run has ended. No `except Exception` in a stage may swallow it."""


class Runner:
    """A job made ready to compute in this process. Threads may share it."""

    def __init__(
        self, job: Job, words: np.ndarray, count: int, asked: int | None, stop: threading.Event
    ) -> None:
        self.stages = tuple(job.stages())
        self.devices = sizing.usable_devices()
        self.sizes = [
            sizing.batch_size(stage, self.devices[0], count, asked, first=number == 0)
            for number, stage in enumerate(self.stages)
        ]
        self.stop = stop
        self._shared = (job.arrays, words)
        self._placed: dict[Any, Any] = {}
        self._fitting = list(self.sizes)  # halved when memory runs out
        self._compiling = {device: threading.Lock() for device in self.devices}
        self._compiled: set[tuple[int, Any]] = set()

    def slots(self, stage: int, threads: int) -> list[Any]:
        """A device for each batch of `stage` that may run at one time."""
        return sizing.slots(self.stages[stage], self.sizes[stage], self.devices, threads)

    def compute(self, stage: int, indices: np.ndarray, device: Any) -> Outputs:
        """The outputs of `stage` for `indices`, as NumPy arrays."""
        token = enclosing_stop.set(self.stop)
        try:
            with jax.default_device(device) if len(self.devices) > 1 else nullcontext():
                if (stage, device) not in self._compiled:
                    with self._compiling[device]:
                        if (stage, device) not in self._compiled:
                            return self._first(stage, indices, device)
                return self._in_parts(stage, indices, device)
        finally:
            enclosing_stop.reset(token)

    def _first(self, stage: int, indices: np.ndarray, device: Any) -> Outputs:
        if device not in self._placed:
            self._placed[device] = _place(self._shared, device if len(self.devices) > 1 else None)
        outputs = self._in_parts(stage, indices, device)
        self._compiled.add((stage, device))
        return outputs

    def _in_parts(self, stage: int, indices: np.ndarray, device: Any) -> Outputs:
        parts: list[Outputs] = []
        while len(indices):
            if self.stop.is_set():
                raise Stopped
            size = self._fitting[stage]
            try:
                parts.append(self._call(stage, indices[:size], size, device))
                indices = indices[size:]
            except Exception as error:
                tried = size if self.stages[stage].padded else min(size, len(indices))
                if tried == 1 or not _out_of_memory(error):
                    raise
                self._fitting[stage] = min(self._fitting[stage], (tried + 1) // 2)
        return parts[0] if len(parts) == 1 else concatenate(parts)

    def _call(self, number: int, indices: np.ndarray, size: int, device: Any) -> Outputs:
        stage, wanted = self.stages[number], len(indices)
        if stage.padded and wanted < size:
            indices = np.concatenate([indices, np.full(size - wanted, indices[-1])])
        arrays, words = self._placed[device]
        return _to_host(stage.run(arrays, words, indices), len(indices), wanted)


def concatenate(parts: list[Outputs]) -> Outputs:
    """Join the outputs of consecutive batches."""
    if any(DEFERRED in part for part in parts):
        parts = [{DEFERRED: np.zeros(len(next(iter(p.values()))), bool), **p} for p in parts]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _to_host(outputs: Mapping[str, Any], length: int, wanted: int) -> Outputs:
    arrays = {}
    for name, output in outputs.items():
        array = np.asarray(output)
        if array.shape[:1] != (length,) or array.dtype.hasobject:
            raise TypeError(
                f"A stage's output {name!r} must be a plain array with one row for each of "
                f"{length} indices, but has shape {array.shape} and dtype {array.dtype}."
            )
        arrays[name] = array[:wanted]
    return arrays


def _place(tree: Any, device: Any) -> Any:
    """Put a tree's numeric arrays on `device`; with `None`, on the default one, uncommitted."""

    def place(leaf: Any) -> Any:
        on_host = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
        to_move = device is not None and isinstance(leaf, jax.Array)
        return jax.device_put(leaf, device) if on_host or to_move else leaf

    return jax.tree.map(place, tree)


def _out_of_memory(error: Exception) -> bool:
    # JAX reports it as a JaxRuntimeError or a ValueError, depending on where it happens.
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError | ValueError)
        and any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory"))
    )
