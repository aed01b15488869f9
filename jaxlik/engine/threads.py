"""Running a job's batches on this machine's cores and devices."""

import itertools
import threading
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from jaxlik.cores import in_background
from jaxlik.engine import sizing
from jaxlik.engine.ledger import Ledger
from jaxlik.engine.runner import Runner, Stopped

_WORTH_THREADS = 1e-3  # seconds; a stage that ends sooner gains less than threads cost


def run_here(runner: Runner, ledger: Ledger, *, nested: bool) -> None:
    """Finish `ledger` in this process: on the calling thread alone, if the run is nested."""
    for stage in range(len(runner.stages)):
        if ledger.finished < ledger.count:
            _run_stage(runner, ledger, stage, nested)


def _run_stage(runner: Runner, ledger: Ledger, stage: int, nested: bool) -> None:
    last = stage == len(runner.stages) - 1
    batches = ledger.batches(stage, runner.sizes[stage], last=last)

    def work(indices: np.ndarray, device: Any) -> None:
        ledger.record(stage, indices, runner.compute(stage, indices, device), last=last)

    began = perf_counter()
    for indices in batches:
        work(indices, runner.devices[0])
        if not nested and perf_counter() - began > _WORTH_THREADS:
            slots = runner.slots(stage, sizing.host_threads())
            _share_out(work, batches, slots, runner.stop)


def _share_out(
    work: Callable[[np.ndarray, Any], None],
    batches: Iterator[np.ndarray],
    slots: list[Any],
    stop: threading.Event,
) -> None:
    """Work through `batches` with a thread for each slot, of which the caller's is the first."""
    ahead = list(itertools.islice(batches, len(slots)))
    queue, taking = itertools.chain(ahead, batches), threading.Lock()

    def drain(device: Any) -> None:
        while True:
            with taking:
                indices = next(queue, None)
            if indices is None:
                return
            work(indices, device)

    def assist(device: Any) -> None:
        try:
            drain(device)
        except BaseException:
            stop.set()
            raise

    helpers = [in_background(partial(assist, device)) for device in slots[1 : len(ahead)]]
    errors: list[BaseException | None] = []
    try:
        assist(slots[0])
    except BaseException as error:
        errors.append(error)
    errors += [helper.exception() for helper in helpers]
    if failures := [error for error in errors if error is not None]:
        raise min(failures, key=lambda error: isinstance(error, Stopped))  # the cause, if any
