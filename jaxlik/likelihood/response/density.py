"""One row's log density and score, at any values of its responses."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.tracing.graph import Graph

_BATCH_VALUES = 2**13
_BATCH_CELLS = 2**21


@dataclass(frozen=True)
class Density:
    """A likelihood traced for one row. It suits data of any length, and any constraints.

    Attributes:
        responses: The positions of the response columns. Their cells, in order, are the *slots*.
        moving: The entries of theta that are not fixed.
    """

    graph: Graph
    responses: tuple[int, ...]
    moving: tuple[int, ...]

    def _known(self, theta: Array, row: list[Array], slots: Array) -> dict[int, Array]:
        """The graph's inputs, for a row whose responses are replaced."""
        known, used = {self.graph.inputs[0]: theta}, 0
        for value, cells in zip(self.graph.inputs[1:], row, strict=True):
            known[value] = cells.reshape(self.graph.shape(value))
        for position in self.responses:
            value = self.graph.inputs[1 + position]
            kind = self.graph.types[value]
            known[value] = slots[used : used + kind.size].reshape(kind.shape).astype(kind.dtype)
            used += kind.size
        return known

    def at(self, theta: Array, row: list[Array], slots: Array) -> tuple[Array, Array]:
        """The log density and its gradient. Forward mode keeps out the NaN of untaken branches."""

        def term(moved: Array) -> Array:
            known = self._known(moved, row, slots)
            return self.graph.compute(known, self.graph.outputs)[0][0]

        directions = np.eye(len(theta))[list(self.moving)]
        return jax.vmap(lambda d: jax.jvp(term, (theta,), (d,)), out_axes=(None, 0))(directions)

    def batch(self, nodes: int) -> int:
        """How many rows to take at once, at this many values each."""
        widest = max(math.prod(kind.shape) for kind in self.graph.types)
        cells = widest * max(len(self.moving), nodes) + nodes * len(self.moving)
        return max(1, min(_BATCH_VALUES // max(nodes, 8), _BATCH_CELLS // cells))


@partial(jax.jit, static_argnums=(0, 1))
def _evaluate(density: Density, slot: int, theta: Array, row: Any, slots: Array, y: Array) -> Any:
    def one_row(theta: Array, row: Any, slots: Array, y: Array) -> tuple[Array, Array]:
        def at(value: Array) -> tuple[Array, Array]:
            return density.at(theta, row, jnp.where(np.arange(len(slots)) == slot, value, slots))

        return jax.vmap(at, out_axes=(0, 1))(y)

    log_density, scores = jax.vmap(one_row)(theta, row, slots, y)
    possible = log_density > -jnp.inf  # code often gives NaN outside the support
    return jnp.where(possible, log_density, -jnp.inf), jnp.where(possible[:, None], scores, 0.0)


@dataclass(frozen=True)
class Lines:
    """Densities as functions of one slot, each for a row, a theta and values of the other slots.

    Attributes:
        slot: The slot that varies.
        slots: The value of every slot, by line. That of `slot` is the one observed.
        low: The least value of `slot`, by line.
        owner: The row that a line belongs to. The masses of one row's lines sum to 1.
    """

    density: Density
    slot: int
    discrete: bool
    theta: np.ndarray
    columns: list[np.ndarray]
    slots: np.ndarray
    low: np.ndarray
    high: np.ndarray
    owner: np.ndarray

    def __call__(self, lines: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Log densities (lines, nodes) and scores (lines, p, nodes). Outside the domain, -inf."""
        count, size = len(lines), self.density.batch(y.shape[1])
        low, high = self.low[lines, None], self.high[lines, None]
        inside = (y >= low) & (y <= high) if self.discrete else (y > low) & (y < high)
        pieces = []
        for first in range(0, count, size):
            some = np.minimum(np.arange(first, first + size), count - 1)
            rows = self.owner[lines[some]]
            row = [column[rows] for column in self.columns]
            arguments = self.theta[rows], row, self.slots[lines[some]], y[some]
            pieces.append(_evaluate(self.density, self.slot, *arguments))
        log_density, scores = (np.concatenate(part)[:count] for part in zip(*pieces, strict=True))
        if not inside.all():
            log_density[~inside] = -np.inf
            np.swapaxes(scores, 1, 2)[~inside] = 0.0
        return log_density, scores
