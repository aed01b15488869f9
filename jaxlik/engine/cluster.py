"""Running jobs' batches on a Dask cluster."""

import itertools
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import cloudpickle
import numpy as np
from distributed import Client, Future, as_completed

from jaxlik.cores import current_settings
from jaxlik.engine import worker
from jaxlik.engine.job import Job, Outputs
from jaxlik.engine.ledger import Ledger
from jaxlik.errors import InputError

_MAX_SENT_BYTES = 2 * 10**9  # they travel in one message, and the scheduler keeps a copy
_TASK_SECONDS = 0.5  # long beside Dask's cost for a task, and short beside a run
_TASKS_A_SECOND = 100  # what one client can collect, however many workers there are
_TASK_BYTES = 2**24
_TASK_GROWTH = 8
_RECOUNT_SECONDS = 2.0


def run_on_cluster(
    client: Client, todo: Sequence[tuple[Job, Ledger]], words: np.ndarray, batch_size: int | None
) -> None:
    """Finish each job's ledger on the client's workers."""
    settings = current_settings()
    del settings["default_device"]
    jobs, ledgers = zip(*todo, strict=True)
    share = worker.Share(_pickled(jobs), words, ledgers[0].count, batch_size, settings)
    name = f"jaxlik-{secrets.token_hex(8)}"
    running: dict[Future, tuple[_Feed, np.ndarray | None]] = {}
    try:
        _register(client, share, name)
        _drive(client, name, [_Feed(job, ledger) for job, ledger in enumerate(ledgers)], running)
    finally:
        # A cluster that has gone away must hide neither the results nor the first error.
        with suppress(Exception):
            client.cancel(list(running))
            client.unregister_worker_plugin(name)


def _register(client: Client, share: worker.Share, name: str) -> None:
    for _ in range(2):
        with suppress(OSError):  # a worker died on the way; the scheduler forgets it shortly
            client.register_plugin(share, name=name)
            return
    client.register_plugin(share, name=name)


class _Feed:
    """Cuts one job into tasks of whole batches, a stage at a time."""

    def __init__(self, job: int, ledger: Ledger) -> None:
        self._job, self._ledger = job, ledger
        self._sizes: list[int] = []
        self._stage = -1
        self._batches: Iterator[np.ndarray] = iter(())
        self._batches_a_task = 1
        self._out = 0

    def submit(self, client: Client, share: str) -> tuple[Future, np.ndarray | None] | None:
        """Start the next task, unless none is left or it must wait for those that are out."""
        if not self._sizes and not self._out:
            self._out += 1
            return client.submit(worker.sizes, share, self._job, pure=False), None
        while not (batches := list(itertools.islice(self._batches, self._batches_a_task))):
            if self._out or self._last:
                return None
            self._stage, self._batches_a_task = self._stage + 1, 1
            self._batches = self._ledger.batches(self._stage, self._size, last=self._last)
        indices = np.concatenate(batches)
        self._out += 1
        arguments = (share, self._job, self._stage, indices, self._size)
        return client.submit(worker.compute, *arguments, pure=False), indices

    def receive(self, indices: np.ndarray | None, result: Any, task_seconds: float) -> None:
        """Take a task's result."""
        self._out -= 1
        if indices is None:
            self._sizes = result
        else:
            outputs, seconds = result
            self._resize(len(indices), outputs, task_seconds / max(seconds, 1e-6))
            self._ledger.record(self._stage, indices, outputs, last=self._last)

    @property
    def _size(self) -> int:
        return self._sizes[self._stage]

    @property
    def _last(self) -> bool:
        return self._stage == len(self._sizes) - 1

    def _resize(self, length: int, outputs: Outputs, time_factor: float) -> None:
        size_factor = _TASK_BYTES / max(8 * length, sum(v.nbytes for v in outputs.values()))
        factor = min(time_factor, size_factor, _TASK_GROWTH)
        self._batches_a_task = max(1, int(factor * length / self._size))


def _drive(
    client: Client,
    share: str,
    feeds: list[_Feed],
    running: dict[Future, tuple[_Feed, np.ndarray | None]],
) -> None:
    """Keep two tasks out for each worker thread. Later jobs fill in while earlier ones wait."""
    completed = as_completed(with_results=True, raise_errors=False, loop=client.loop)
    threads, counted = 1, -float("inf")
    while True:
        if monotonic() - counted > _RECOUNT_SECONDS:
            threads, counted = max(1, sum(client.nthreads().values())), monotonic()
        for feed in feeds:
            while len(running) < 2 * threads and (task := feed.submit(client, share)):
                future, indices = task
                running[future] = feed, indices
                completed.add(future)
        if not running:
            return
        future, result = next(completed)
        if future.status in ("error", "cancelled"):
            result = future.result()  # raises what the task raised
        feed, indices = running.pop(future)
        feed.receive(indices, result, max(_TASK_SECONDS, threads / _TASKS_A_SECOND))


def _pickled(jobs: Sequence[Job]) -> bytes:
    """All jobs in one pickle, so that what they share is sent and compiled once."""
    try:
        pickled = cloudpickle.dumps(list(jobs))
    except Exception as error:
        raise InputError(
            f"The functions and data cannot be sent to Dask workers: {error}. Check that your "
            "functions refer to no open file, lock, connection or Dask client."
        ) from error
    if len(pickled) > _MAX_SENT_BYTES:
        raise InputError(
            f"The functions and data take {len(pickled) / 1e9:.1f} GB, and at most "
            f"{_MAX_SENT_BYTES / 1e9:.0f} GB can be sent to Dask workers. Run without an executor."
        )
    return pickled
