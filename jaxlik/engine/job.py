"""What the engine is given, and what it gives back."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlik.engine.seeds import Seed

DEFERRED = "deferred"
DATA, ESTIMATE = "data", "estimate"
_MOST_ESTIMATES = 1000

Outputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Stage:
    """One way to compute a batch of replicates.

    Attributes:
        run: `run(arrays, seed_words, indices)` gives named arrays whose leading axis follows
            `indices`. Replicates marked in a boolean output `"deferred"` go on to the next stage,
            whose outputs replace theirs. It is called from several threads at once.
        lanes: The batch size that suits one CPU core's cache.
        lane_bytes: The estimated working memory of one replicate.
        padded: Whether short batches are filled with repeated indices, so that `run` compiles once.
    """

    run: Callable[[Any, Array, np.ndarray], Mapping[str, ArrayLike]]
    lanes: int
    lane_bytes: int
    padded: bool = True


class Job(Protocol):
    """A recipe for replicates. It must survive cloudpickle, to reach Dask workers."""

    @property
    def arrays(self) -> Any:
        """A pytree of what all replicates share; its arrays are put on each device once."""

    def stages(self) -> Sequence[Stage]:
        """Build the stages, quickest first. Called once a run, by each process that computes."""

    def fingerprint(self) -> Mapping[str, str]:
        """Identify, by name, all that the outputs depend on except the seed and the count.

        An entry `"data"` must stay the same in every release. The others may change with the
        libraries or the hardware, in which case stored replicates are checked by computing them.
        An entry `"estimate"` is checked with them, as one more row of the output `"values"`.
        """


@dataclass(frozen=True)
class Replicates:
    """The outcome of a job.

    Attributes:
        outputs: Read-only arrays with one row for each replicate.
        seed: The seed that was given, drawn or found in the checkpoint. It repeats the run.
        seed_words: That seed as the stages received it.
    """

    outputs: Outputs
    seed: Seed
    seed_words: np.ndarray


def data_digest(*parts: np.ndarray | str | tuple[object, ...]) -> str:
    """A digest for a fingerprint's `"data"`, as format 1 has it. Each part shows where it ends."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).data)
        else:
            digest.update(repr(part).encode())
    return digest.hexdigest()


def estimate_entry(values: np.ndarray) -> dict[str, str]:
    """The part of a fingerprint that records the result on the data themselves."""
    return {ESTIMATE: json.dumps(values[:_MOST_ESTIMATES].tolist())}
