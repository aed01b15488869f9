"""What the engine is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlik.engine.seeds import Seed

DEFERRED = "deferred"
DATA = "data"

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
