"""The data sets on which a test's replicates are computed."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxlik.inputs.layout import Path
from jaxlik.inputs.table import Table
from jaxlik.solvers.refit import Draws
from jaxlik.tracing.compiler import jit
from jaxlik.tracing.graph import digest_of


@partial(jit, static_argnums=0)
def _one(draw: Any, arrays: Any, seed_words: Array, index: Array) -> tuple[Array, ...]:
    return draw(arrays, seed_words, index)[0]


@dataclass(frozen=True, eq=False)
class DataSets:
    """A table with some columns drawn afresh. `draws.limit` is set if all data sets are listed.

    Attributes:
        description: What the data sets are, as a plural noun.
        law: Identifies the draws, where their arrays and their function's repr do not.
    """

    table: Table
    draws: Draws
    description: str
    law: str = ""

    @property
    def digest(self) -> str:
        draws = self.draws
        return self.law or digest_of(draws.draw, draws.paths, *jax.tree.leaves(draws.arrays))

    def columns(self, seed_words: np.ndarray, index: int) -> dict[Path, np.ndarray]:
        """The table's columns that are new in one data set."""
        drawn = _one(self.draws.draw, self.draws.arrays, seed_words, index)
        pairs = zip(self.draws.paths, drawn, strict=True)
        return {path: np.asarray(column) for path, column in pairs if path in self.table.paths}

    def _replaced(self, seed_words: np.ndarray, index: int) -> dict[Path, np.ndarray]:
        return self.columns(seed_words, index)

    def sample(self, seed_words: np.ndarray, index: int) -> Any:
        """One data set, nested as the user's data are. Every row has weight 1."""
        new = self._replaced(seed_words, index)
        if (path := self.table.weights_path) is not None and path not in self.table.paths:
            new.setdefault(path, np.ones(self.table.n_rows, int))
        return self.table.rebuild(replaced=new)
