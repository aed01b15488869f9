"""Refitting a batch on the device: from each lane's data to its optimum, or to "not sure"."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlik.engine import lanes_for
from jaxlik.likelihood.function import Inputs
from jaxlik.solvers.quick import secant
from jaxlik.solvers.quick.centred import Centred, Frame, Shared

_TOLERANCE = 1.5e-4
_CHECKED_DISTANCE = 1e-3  # one exact Newton step from here leaves an error of about its square


class Curvatures(NamedTuple):
    """The whitened information of the rows that matter most, as upper triangles.

    Attributes:
        rows: Which rows these are, or None for all.
        rest: The triangle of all the other rows together.
    """

    rows: Any
    table: Any
    rest: Any


class Prepared(NamedTuple):
    """The arrays that a `Quick` needs. `shared` has a leading axis over blocks of rows."""

    frame: Frame
    inputs: Inputs
    shared: Shared
    curvatures: Curvatures | None


class Outcome(NamedTuple):
    """A batch's optima. `value` and `information` are None unless the finish is exact."""

    point: Any
    vouched: Any
    value: Any = None
    information: Any = None


def in_blocks(rows: Array, blocks: int, mode: str = "edge") -> Array:
    """Split the leading axis into equal blocks, filling up the last. A constant is repeated."""
    if not rows.ndim:
        return jnp.broadcast_to(rows, (blocks,))
    size = -(-len(rows) // blocks)
    padding = [(0, size * blocks - len(rows))] + [(0, 0)] * (rows.ndim - 1)
    padded = jnp.pad(rows, padding, mode=mode) if padding[0][1] else rows
    return padded.reshape(blocks, size, *rows.shape[1:])


@dataclass(frozen=True)
class Quick:
    """The static half of a quick refit; hashable, so that compiled code is shared.

    Attributes:
        centred: The likelihood of one block of rows.
        blocks: How many blocks there are. More than one only if lanes differ in weights alone.
        exact: If given, the function for the `Local` in float64, which then checks each answer
            and takes one last Newton step.
    """

    centred: Centred
    blocks: int
    exact: Any

    @property
    def lane_bytes(self) -> int:
        """The working memory of one lane, beyond its data."""
        size = self.centred.likelihood.coordinates.size
        arrays = 4 if self.exact is None else 4 + 2 * size
        return 8 * (arrays * self.centred.width + 4 * size**2)

    @property
    def lanes(self) -> int:
        """A batch that stays in cache, yet is wide enough for matrix products to pay."""
        size = self.centred.likelihood.coordinates.size
        cells = self.centred.width + size**2
        if self.exact is not None:
            return lanes_for(4 * cells * max(size, 4), least=2)
        return lanes_for(16 * cells, least=16)

    def _over_blocks(
        self, function: Callable[[Shared, Any], Array], shared: Shared, weights: Array | None
    ) -> Array:
        """The sum of `function(shared, weights)` over blocks. `weights` is (lanes, rows)."""
        if self.blocks == 1:
            return function(jax.tree.map(lambda x: x[0], shared), weights)
        size = self.centred.likelihood.n_terms

        def block(xs: tuple[Array, Shared]) -> Array:
            assert weights is not None
            return function(xs[1], lax.dynamic_slice_in_dim(weights, xs[0], size, axis=1))

        return lax.map(block, (size * jnp.arange(self.blocks), shared)).sum(axis=0)

    def _lane_columns(self, inputs: Inputs, varying: tuple[Array, ...]) -> tuple[Array, ...]:
        replaced = dict(zip(self.centred.varying, varying, strict=True))
        return tuple(replaced.get(k, column) for k, column in enumerate(inputs.columns))

    def scorer(
        self, prepared: Prepared, varying: tuple[Array, ...], weights: Array | None, lanes: int
    ) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
        """Functions of v, shape (free, lanes): each lane's score, and whether its value is finite.

        The first also takes one v of shape (free,) for all lanes.
        """
        centred, frame = self.centred, prepared.frame
        dtype = np.float32 if centred.single else np.float64
        own: Any = ()
        if varying:
            own = jax.vmap(lambda xs: centred.own(self._lane_columns(prepared.inputs, xs)))(varying)
        if weights is None and prepared.inputs.weights is not None:
            weights = jnp.broadcast_to(
                prepared.inputs.weights, (lanes, len(prepared.inputs.weights))
            )
        if weights is not None:
            spare = self.blocks * centred.likelihood.n_terms - weights.shape[1]
            weights = jnp.pad(weights.astype(dtype), [(0, 0), (0, spare)])

        def score(v: Array, shared: Shared, own: Any, weights: Array | None) -> Array:
            terms, pull_back = jax.vjp(lambda v: centred.terms(v, frame, shared, own), v)
            return pull_back(jnp.ones_like(terms) if weights is None else weights)[0]

        def impossible(v: Array, shared: Shared, own: Any, weights: Array | None) -> Array:
            is_bad = ~jnp.isfinite(centred.terms(v, frame, shared, own, finite_only=True))
            return jnp.sum((is_bad if weights is None else is_bad & (weights != 0)).astype(dtype))

        def summed(function: Callable[..., Array], v: Array) -> Array:
            batched = jax.vmap(function, (0 if v.ndim > 1 else None, None, 0, 0), axis_size=lanes)
            return self._over_blocks(lambda s, w: batched(v.T, s, own, w), prepared.shared, weights)

        return lambda v: summed(score, v).T, lambda v: summed(impossible, v) == 0

    def _first_inverse(self, prepared: Prepared, weights: Array | None, like: Array) -> Array:
        size, lanes = like.shape
        if prepared.curvatures is None or weights is None:
            return jnp.broadcast_to(
                jnp.eye(size, dtype=like.dtype)[:, :, None], (size, size, lanes)
            )
        rows, table, rest = prepared.curvatures
        chosen = (weights if rows is None else weights[:, rows]).astype(table.dtype)
        triangles = (jnp.matmul(chosen, table, precision="highest") + rest).T
        cells = np.zeros((size, size), int)
        cells[np.triu_indices(size)] = np.arange(len(triangles))
        return secant.invert(triangles[np.maximum(cells, cells.T)])

    def __call__(
        self,
        prepared: Prepared,
        varying: tuple[Array, ...],
        weights: Array | None,
        lanes: int,
        stragglers: Array,
    ) -> Outcome:
        """Refit lanes that have their own `varying` columns, or weights, or both."""
        frame = prepared.frame
        size = len(frame.centre)
        score_at, is_possible = self.scorer(prepared, varying, weights, lanes)
        v, done = jnp.zeros((size, lanes)), jnp.ones(lanes, bool)
        if size:
            score = score_at(jnp.zeros(size, np.float32 if self.centred.single else float))
            inverse = self._first_inverse(prepared, weights, score)
            v, done = secant.converge(score_at, score, inverse, _TOLERANCE, stragglers)
        points = jax.vmap(frame.point, 1)(v)
        if self.exact is None:
            return Outcome(points, done & is_possible(v))

        def exact(point: Array, varying: tuple[Array, ...], weights: Array | None) -> Any:
            inputs = prepared.inputs._replace(columns=self._lane_columns(prepared.inputs, varying))
            return self.exact(
                point, inputs if weights is None else inputs._replace(weights=weights.astype(float))
            )

        value, score, information = jax.vmap(exact)(points, varying, weights)
        score = frame.basis.T @ score.T
        inverse = secant.invert(jnp.einsum("ia,lij,jb->abl", frame.basis, information, frame.basis))
        step = secant.times(inverse, score)
        squared = jnp.sum(step * score, axis=0)
        is_sound = secant.is_tame(inverse) & (squared < _CHECKED_DISTANCE**2) & jnp.isfinite(value)
        return Outcome(
            points + (frame.basis @ step).T, done & is_sound, value + squared / 2, information
        )
