"""The part of a run that lives on each Dask worker."""

import pickle
import threading
from queue import SimpleQueue
from time import perf_counter
from typing import Any

import numpy as np
from distributed import Reschedule, WorkerPlugin, get_worker

from jaxlik.cores import applied
from jaxlik.engine.allocator import keep_freed_memory
from jaxlik.engine.job import Outputs
from jaxlik.engine.runner import Runner, Stopped, concatenate


class Share(WorkerPlugin):
    """Holds a run's jobs on a worker.

    Dask gives a plugin to every worker once, including those that restart or join late. Scattered
    data, in contrast, would be lost with the workers that held them.
    """

    def __init__(
        self,
        pickled_jobs: bytes,
        words: np.ndarray,
        count: int,
        batch_size: int | None,
        settings: dict[str, Any],
    ) -> None:
        self._pickled_jobs = pickled_jobs  # opened in a task, so that errors reach the caller
        self._run = (words, count, batch_size)
        self._settings = settings

    def setup(self, worker: Any) -> None:
        """Make what cannot be pickled."""
        keep_freed_memory(True)
        self._threads = worker.state.nthreads
        self._stop, self._preparing = threading.Event(), threading.Lock()
        self._jobs: list[Any] = []
        self._prepared: dict[int, tuple[Runner, list[SimpleQueue]]] = {}

    def teardown(self, worker: Any) -> None:
        """End running tasks at their next batch, which cancelling them does not."""
        self._stop.set()
        keep_freed_memory(False)

    def sizes(self, job: int) -> list[int]:
        """The batch size of each stage, on this worker's hardware."""
        with applied(self._settings):
            return self._prepare(job)[0].sizes

    def compute(
        self, job: int, stage: int, indices: np.ndarray, size: int
    ) -> tuple[Outputs, float]:
        """The outputs for `indices`, in batches of `size`, and the seconds that they took."""
        with applied(self._settings):
            runner, slots = self._prepare(job)
            device = slots[stage].get()
            try:
                began = perf_counter()
                parts = [
                    runner.compute(stage, indices[start : start + size], device)
                    for start in range(0, len(indices), size)
                ]
                return concatenate(parts), perf_counter() - began
            except Stopped:
                raise Reschedule from None  # this worker is leaving, or the task is cancelled
            finally:
                slots[stage].put(device)

    def _prepare(self, job: int) -> tuple[Runner, list[SimpleQueue]]:
        with self._preparing:
            if not self._jobs:
                self._jobs, self._pickled_jobs = pickle.loads(self._pickled_jobs), b""
            if job not in self._prepared:
                runner = Runner(self._jobs[job], *self._run, self._stop)
                slots: list[SimpleQueue] = [SimpleQueue() for _ in runner.stages]
                for stage, free in enumerate(slots):
                    for device in runner.slots(stage, self._threads):
                        free.put(device)
                self._prepared[job] = runner, slots
            return self._prepared[job]


def sizes(share: str, job: int) -> list[int]:
    """The task that calls `Share.sizes`."""
    return _find(share).sizes(job)


def compute(share: str, job: int, stage: int, indices: np.ndarray, size: int) -> Any:
    """The task that calls `Share.compute`."""
    return _find(share).compute(job, stage, indices, size)


def _find(share: str) -> Any:
    plugins = get_worker().plugins
    if share not in plugins:  # this worker is leaving, or the task is cancelled
        raise Reschedule
    return plugins[share]
