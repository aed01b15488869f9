"""The options that every run of replicates takes."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from jaxlik.engine.manifest import Manifest
from jaxlik.engine.seeds import Seed, checked_seed, draw_seed
from jaxlik.errors import InputError
from jaxlik.inputs.checks import is_integer


@dataclass(frozen=True)
class Options:
    """How to run replicates. Only the seed changes what is drawn.

    Attributes:
        seed: An integer or a JAX key. `None` takes the checkpoint's seed, or else draws one.
        progress: Whether to show a bar on stderr. `None` shows it once a run has proved long.
        batch_size: Replicates computed at once, capped at the count and at what fits in memory.
        checkpoint: A folder that keeps finished work, from which the same call resumes.
        executor: A Dask client, whose workers then compute the replicates.
    """

    seed: Seed | None = None
    progress: bool | None = None
    batch_size: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    executor: Any = None

    def __post_init__(self) -> None:
        if self.seed is not None:
            object.__setattr__(self, "seed", checked_seed(self.seed))
        if not isinstance(self.progress, bool | np.bool_ | None):
            raise InputError(f"progress must be True, False or None, not {self.progress!r}.")
        if self.batch_size is not None and not (
            is_integer(self.batch_size) and self.batch_size > 0
        ):
            raise InputError(
                f"batch_size must be a positive integer or None, not {self.batch_size!r}."
            )
        if not isinstance(self.checkpoint, str | os.PathLike | None) or self.checkpoint == "":
            raise InputError(
                f"checkpoint must be the path of a folder or None, not {self.checkpoint!r}."
            )
        if self.executor is not None and not hasattr(self.executor, "register_plugin"):
            raise InputError(
                "executor must be a Dask client, such as dask.distributed.Client(cluster), not a "
                f"{type(self.executor).__name__}. Leave it out to use all cores of this machine."
            )
        if getattr(self.executor, "asynchronous", False):
            raise InputError("executor must be a Dask client made without asynchronous=True.")

    @property
    def folder(self) -> Path | None:
        """The checkpoint as an absolute path."""
        return None if self.checkpoint is None else Path(self.checkpoint).expanduser().absolute()

    def within(self, name: str, fingerprint: Mapping[str, str] | None = None) -> "Options":
        """Options for one of a sequence of runs, which share a seed and a checkpoint folder.

        Args:
            name: Names the run's sub-folder.
            fingerprint: Identifies the whole sequence, so that another one's folder is refused.

        Returns:
            Options whose seed is settled, and is the same at every call.
        """
        if self.folder is None:
            return replace(self, seed=self._drawn_seed if self.seed is None else self.seed)
        manifest = Manifest.open(self.folder, self.seed, [fingerprint or {}], sequence=True)
        inner = self.folder / f"run-{quote(name, safe='=')}"
        return replace(self, seed=manifest.seed, checkpoint=inner)

    @cached_property
    def _drawn_seed(self) -> int:
        return draw_seed()
