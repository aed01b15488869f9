"""A run from start to end: seed, checkpoint, progress, and where the batches go."""

import threading
from collections.abc import Sequence
from functools import partial

import numpy as np

from jaxlik.cores import interruptibly
from jaxlik.engine.checkpoint import Checkpoint
from jaxlik.engine.job import Job, Replicates
from jaxlik.engine.ledger import Ledger, Rows
from jaxlik.engine.manifest import Manifest
from jaxlik.engine.options import Options
from jaxlik.engine.progress import Progress
from jaxlik.engine.runner import Runner, enclosing_stop
from jaxlik.engine.seeds import draw_seed, seed_words
from jaxlik.engine.sizing import MAX_COUNT
from jaxlik.engine.threads import run_here
from jaxlik.errors import InputError
from jaxlik.inputs.checks import is_integer


def run(job: Job, count: int, options: Options, *, label: str = "replicates") -> Replicates:
    """Compute replicates `0` to `count - 1` of a job. See `run_all`."""
    return run_all([job], count, options, label=label)[0]


def run_all(
    jobs: Sequence[Job], count: int, options: Options, *, label: str = "replicates"
) -> list[Replicates]:
    """Compute `count` replicates of each job, with one seed, progress bar and checkpoint.

    All jobs get the same seed words. A run started from inside a stage stays on its thread and
    device, shows no bar, and stops with the run around it.

    Args:
        jobs: What to compute.
        count: The number of replicates of each job, at most `MAX_COUNT`.
        options: The seed, and how to run.
        label: What the progress bar and messages call the replicates.

    Raises:
        InputError: If the count is out of range, or the checkpoint is not this run's.
        OSError: If the checkpoint cannot be written.
    """
    if not is_integer(count) or not 1 <= count <= MAX_COUNT:
        raise InputError(
            f"The number of {label} must be an integer from 1 to {MAX_COUNT:,}, not {count!r}."
        )
    ledgers = [Ledger(int(count)) for _ in jobs]
    if options.folder is None:
        seed, manifest = draw_seed() if options.seed is None else options.seed, None
    else:
        fingerprints = [job.fingerprint() for job in jobs]
        manifest = Manifest.open(options.folder, options.seed, fingerprints)
        seed = manifest.seed
    words = seed_words(seed)
    words.flags.writeable = False
    compute = partial(_compute, jobs, words, options)
    checkpoint = None if manifest is None else Checkpoint(manifest, fingerprints, ledgers, compute)
    progress = Progress(ledgers, label, options.progress if enclosing_stop.get() is None else False)

    def on_record(job: int, rows: Rows) -> None:
        if checkpoint is not None:
            checkpoint.note(job, rows)
        progress.update()

    for number, ledger in enumerate(ledgers):
        ledger.on_record = partial(on_record, number)
    try:
        compute(ledgers)
    finally:
        for ledger in ledgers:
            ledger.on_record = None  # a cycle would keep the outputs until the next collection
        progress.close()
        if checkpoint is not None:
            checkpoint.save()
            checkpoint.release_if_empty()
    for ledger in ledgers:
        for values in ledger.outputs.values():
            values.flags.writeable = False
    return [Replicates(ledger.outputs, seed, words) for ledger in ledgers]


def _compute(
    jobs: Sequence[Job], words: np.ndarray, options: Options, ledgers: Sequence[Ledger]
) -> None:
    todo = [pair for pair in zip(jobs, ledgers, strict=True) if pair[1].finished < pair[1].count]
    outer_stop = enclosing_stop.get()
    if todo and options.executor is not None and outer_stop is None:
        from jaxlik.engine.cluster import run_on_cluster

        run_on_cluster(options.executor, todo, words, options.batch_size)
        return
    stop = outer_stop or threading.Event()

    def run_jobs() -> None:
        for job, ledger in todo:
            runner = Runner(job, words, ledger.count, options.batch_size, stop)
            run_here(runner, ledger, nested=outer_stop is not None)

    interruptibly(run_jobs, stop)
