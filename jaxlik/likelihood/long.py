"""An objective for very long data, whose blocks of rows are shared out among the cores."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from jaxlik.cores import across_cores
from jaxlik.likelihood.function import Blocked, Inputs, Local
from jaxlik.likelihood.objective import Objective

LEAST_ROWS = 200_000
# The parts are the same on every machine, so that the rounding of their sum is too.
_PARTS = 8


@dataclass(frozen=True)
class _Strided(Blocked):
    """A sum over every few blocks, given `Inputs`, the first block and the stride."""

    def __call__(self, point: Array, inputs: Any) -> Any:
        return self.sum(self.local, point, *inputs)

    def value_and_score(self, point: Array, inputs: Any) -> Any:
        return self.sum(self.local.value_and_score, point, *inputs)


class LongObjective(Objective):
    """Gives what an `Objective` on the same arguments would."""

    def __init__(self, local: Blocked, inputs: Inputs, rows: int) -> None:
        super().__init__(local, inputs, rows)
        self._inputs, self._last = inputs, (b"", Local(None, None, None))
        self._parts = [self._strided(first, _PARTS) for first in range(_PARTS)]

    def _strided(self, first: int, stride: int) -> Objective:
        strided = _Strided(self.local.local, self.local.rows)
        return Objective(strided, (self._inputs, first, stride), self.rows)

    def subsample(self, rows: int) -> Objective:
        """The objective of about this many rows, in blocks spread evenly through the data."""
        return self._strided(0, max(1, self.rows // rows))

    def _summed(self, method: Any, points: np.ndarray, lanes: np.ndarray) -> list[np.ndarray]:
        parts = across_cores(lambda part: method(part, points, lanes), self._parts)
        with np.errstate(invalid="ignore"):
            return [np.sum(each, axis=0) for each in zip(*parts, strict=True)]

    def __call__(self, points: np.ndarray, lanes: np.ndarray) -> Local:
        key, local = self._last
        if points.tobytes() != key:
            local = Local(*self._summed(Objective.__call__, points, lanes))
            self._last = points.tobytes(), local
        return Local(*(part.copy() for part in local))

    def slope(self, points: np.ndarray, lanes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, score = self._summed(Objective.slope, points, lanes)
        return value, score
