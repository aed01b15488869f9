"""Ways to draw the rows of a resample. Each gives row numbers, and how often each row occurs."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlik import random


@dataclass(frozen=True)
class Cases:
    """n rows with replacement."""

    n: int

    def rows(self, key: Array, arrays: Any) -> Array:
        return random.indices(key, self.n, (self.n,))

    def counts(self, key: Array, arrays: Any) -> Array:
        return random.counts(key, self.n, self.n, jnp.float32)
