"""Evaluating one function for many lanes: problems that differ in their point or their inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.likelihood.function import Local

_BATCH_CELLS = 2**18
_WIDEST = 64
# A wide batch needs its own compilation, which only this many evaluations repay.
_LEAST_LANES_FOR_WIDE = 32


@dataclass(frozen=True)
class PerLane:
    """Marks an input that has a leading axis over lanes."""

    values: Any


def _is_per_lane(leaf: Any) -> bool:
    return isinstance(leaf, PerLane)


@lru_cache(maxsize=512)
def _kernel(
    local: Any, structure: Any, axes: tuple[int | None, ...] | None
) -> Callable[..., Array]:
    """`local` compiled for one lane, or for a batch if `axes` are given. Its result is packed."""

    def packed(point: Array, *leaves: Any) -> Array:
        value, score, information = local(point, jax.tree.unflatten(structure, leaves))
        return jnp.concatenate([value[None], score, information.ravel()])

    return jax.jit(packed if axes is None else jax.vmap(packed, (0, *axes)))


class Objective:
    """What a solver climbs: gives a `Local` in NumPy arrays for any subset of its lanes.

    Args:
        local: A hashable JAX function of a point and `inputs` that gives a `Local`, such as
            `Exact`. If it has `in_forward_mode`, that is tried where its derivatives are NaN.
        inputs: Any pytree of arrays, in which those that differ by lane are wrapped in `PerLane`.
        rows: The number of observations in a lane.
    """

    def __init__(self, local: Any, inputs: Any, rows: int) -> None:
        self.local, self.rows = local, rows
        leaves, self._structure = jax.tree.flatten(inputs, is_leaf=_is_per_lane)
        self._axes = tuple(0 if _is_per_lane(leaf) else None for leaf in leaves)
        self._leaves = [np.asarray(x.values) if _is_per_lane(x) else x for x in leaves]
        self._n_lanes = max((len(x.values) for x in leaves if _is_per_lane(x)), default=1)

    def __call__(self, points: np.ndarray, lanes: np.ndarray) -> Local:
        """Evaluate lane `lanes[k]` at `points[k]`."""
        packed = self._evaluate(self.local, points, lanes)
        if not np.isfinite(packed).all():
            self._mend(packed, points, lanes)
        p = points.shape[1]
        return Local(
            packed[:, 0], packed[:, 1 : p + 1], packed[:, p + 1 :].reshape(len(lanes), p, p)
        )

    def _mend(self, packed: np.ndarray, points: np.ndarray, lanes: np.ndarray) -> None:
        leaking = np.isfinite(packed[:, 0]) & np.isnan(packed).any(axis=1)
        if not leaking.any() or not hasattr(self.local, "in_forward_mode"):
            return
        if (forward := self.local.in_forward_mode()) != self.local:
            packed[leaking] = self._evaluate(forward, points[leaking], lanes[leaking])
            if leaking.all() and np.isfinite(packed).all():
                self.local = forward

    def _select(self, lanes: Any) -> list[Any]:
        pairs = zip(self._leaves, self._axes, strict=True)
        return [leaf if axis is None else leaf[lanes] for leaf, axis in pairs]

    def _evaluate(self, local: Any, points: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        count, p = points.shape
        width = 1
        if max(count, self._n_lanes) >= _LEAST_LANES_FOR_WIDE:
            fits = min(_WIDEST, _BATCH_CELLS // (self.rows * max(p, 1)))
            width = 1 << (max(fits, 1).bit_length() - 1)
        if width < 4 or count < 3:
            kernel = _kernel(local, self._structure, None)
            return np.array([kernel(points[k], *self._select(lanes[k])) for k in range(count)])
        kernel = _kernel(local, self._structure, self._axes)
        batches = np.minimum(np.arange(-(-count // width) * width), count - 1).reshape(-1, width)
        pieces = [kernel(points[batch], *self._select(lanes[batch])) for batch in batches]
        return np.concatenate(pieces)[:count]
