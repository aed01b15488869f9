"""Running one measurement in a new process, so that its first call and its memory are its own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def memory_mb(field="VmHWM"):
    """This process's peak resident memory, or with `VmRSS` its present one. Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def _with_peak(function, arguments):
    return function(*arguments), memory_mb()


def isolated(function, *arguments):
    """`function(*arguments)` and the peak memory in MB of the process that ran it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, arguments).result()
