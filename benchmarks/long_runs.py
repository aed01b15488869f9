"""Long runs: what checkpoints and Dask cost, peak memory, and growth with size. Linux only.

    python benchmarks/long_runs.py [JOB ...] [--scale 0.02]

Without a name it runs every job, which takes several minutes. `--scale` shrinks the runs.
"""

import argparse
import os
import tempfile
from pathlib import Path

from isolation import isolated, memory_mb, reset_peak
from timing import seconds
from workloads import workload

import jaxlik as jl
from jaxlik.engine.checkpoint import Checkpoint


def fitted(n, p):
    loglik, start, data = workload("logistic", n, p)
    return jl.Model(loglik, start).fit(data)


def bootstrap_seconds(fit, count, **options):
    options |= {"n_resamples": count, "seed": 0, "progress": False}
    return seconds(lambda: jl.bootstrap(fit, **options).confint())


def count_for(fit, duration):
    """The number of refits that take this many seconds, once compiled."""
    bootstrap_seconds(fit, 20_000)
    return round(50_000 * duration / bootstrap_seconds(fit, 50_000))


def checkpoint(scale):
    """One minute of refits, without and with a checkpoint, in the order ABBA to cancel drift."""
    fit = fitted(1000, 10)
    count, saving, save = count_for(fit, 60 * scale), [], Checkpoint.save

    def timed_save(self):
        saving.append(seconds(save, self))

    Checkpoint.save = timed_save
    with tempfile.TemporaryDirectory(dir=".") as root:  # a real disk, which /tmp may not be
        folders = [None, Path(root, "a"), Path(root, "b"), None]
        times = [bootstrap_seconds(fit, count, checkpoint=folder) for folder in folders]
        files = [path.stat().st_size for path in folders[1].iterdir()]
        reading = bootstrap_seconds(fit, count, checkpoint=folders[1])
    plain, kept = (times[0] + times[3]) / 2, (times[1] + times[2]) / 2
    print(f"Checkpoint, {count:,} logistic refits of 1,000 x 10")
    print(
        f"  without {times[0]:.1f} and {times[3]:.1f} s, with {times[1]:.1f} and {times[2]:.1f} s"
    )
    print(f"  cost {kept / plain - 1:+.1%}; time inside saves {sum(saving) / 2 / kept:.1%}")
    print(f"  {len(files)} files, {sum(files) / 1e6:.0f} MB; read back in {reading:.1f} s")


def _on_one_core(core, duration):
    os.sched_setaffinity(0, {core})
    fit = fitted(1000, 10)
    count = count_for(fit, duration)
    return count, bootstrap_seconds(fit, count)


def dask(scale):
    """Two workers on a core each, against one process on one core."""
    from distributed import Client, LocalCluster

    cores = sorted(os.sched_getaffinity(0))[:2]
    (count, alone), _ = isolated(_on_one_core, cores[0], 60 * scale)
    fit = fitted(1000, 10)
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        for worker, core in zip(client.nthreads(), cores, strict=True):
            client.run(_pin, core, workers=[worker])
        times = [bootstrap_seconds(fit, count, executor=client) for _ in range(2)]
    print(f"Dask, {count:,} logistic refits of 1,000 x 10; one compiled core takes {alone:.1f} s")
    for label, taken in zip(("new workers", "second call"), times, strict=True):
        print(f"  two one-core workers, {label}: {taken:.1f} s, efficiency {alone / 2 / taken:.0%}")


def _pin(core):
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {core})


def _whole_job(n, p, count):
    return bootstrap_seconds(fitted(n, p), count)


def _memory(n, p, count):
    taken, peak = isolated(_whole_job, n, p, count)
    print(f"{count:,} logistic refits of {n:,} x {p}, with BCa: {taken:.1f} s, peak {peak:,.0f} MB")


def many_refits(scale):
    _memory(200, 10, round(1_000_000 * scale))


def many_rows(scale):
    _memory(round(1_000_000 * scale), 10, 1000)


def _compiled_job(n, count):
    """Seconds once compiled, and the memory that the data, the fit and the refits add."""
    bootstrap_seconds(fitted(100, 10), 100)
    reset_peak()
    before, fit = memory_mb("VmRSS"), fitted(n, 10)
    bootstrap_seconds(fit, min(count, 1024))
    return bootstrap_seconds(fit, count), memory_mb() - before


def growth(scale):
    """Ten times the rows, and ten times the replicates, should cost at most ten times as much."""
    n, count = 5000, round(10_000 * scale)
    print(f"{'rows':>8}{'refits':>10}{'seconds':>10}{'ratio':>7}{'added MB':>10}{'ratio':>7}")
    base = None
    for rows, refits in [(n, count), (10 * n, count), (n, 10 * count)]:
        (taken, added), _ = isolated(_compiled_job, rows, refits)
        base = base or (taken, added)
        ratios = f"{taken:10.2f}{taken / base[0]:7.1f}{added:10.0f}{added / base[1]:7.1f}"
        print(f"{rows:8,}{refits:10,}{ratios}")


JOBS = {job.__name__: job for job in (checkpoint, dask, many_refits, many_rows, growth)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the full size")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()!r}")
    for name in arguments.jobs or JOBS:
        JOBS[name](arguments.scale)
