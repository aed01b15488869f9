"""Running replicates: keys, batches, threads, devices, progress, checkpoints and Dask.

The engine knows no statistics. It is given a `Job`, which computes any batch of replicates from
their indices, and returns every replicate's outputs.
"""

from jaxlik.engine.driver import run, run_all
from jaxlik.engine.job import Job, Replicates, Stage
from jaxlik.engine.options import Options
from jaxlik.engine.seeds import Seed, replicate_key, seed_words
from jaxlik.engine.sizing import MAX_COUNT, lanes_for

__all__ = [
    "MAX_COUNT",
    "Job",
    "Options",
    "Replicates",
    "Seed",
    "Stage",
    "lanes_for",
    "replicate_key",
    "run",
    "run_all",
    "seed_words",
]
