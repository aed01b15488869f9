"""Records whose arrays all run over lanes."""

from typing import Any, Self

import numpy as np


def choose(mask: np.ndarray, new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """`new` in the lanes of `mask` and `old` elsewhere."""
    return np.where(mask.reshape(-1, *[1] * (old.ndim - 1)), new, old)


class Lanes:
    """A base for dataclasses whose every field is an array with a leading axis over lanes."""

    def take(self, lanes: Any) -> Self:
        """The record for some of the lanes."""
        return type(self)(**{name: array[lanes] for name, array in vars(self).items()})

    def put(self, lanes: Any, other: Self) -> None:
        """Overwrite some of the lanes."""
        for name, array in vars(self).items():
            array[lanes] = getattr(other, name)

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))
