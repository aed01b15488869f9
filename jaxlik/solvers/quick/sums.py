"""Sums over the rows of every lane: the likelihood's value, score and information."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlik.lanes import unfused
from jaxlik.likelihood.function import Inputs
from jaxlik.solvers.quick.algebra import total
from jaxlik.solvers.quick.centred import Centred, Frame, Parts


def own_parts(
    centred: Centred,
    frame: Frame,
    inputs: Inputs,
    varying: tuple[Array, ...],
    finite_only: bool = False,
) -> Parts:
    """What is worked out once for each lane from its own columns, in float64."""

    def lane(columns: tuple[Array, ...]) -> Parts:
        replaced = dict(zip(centred.varying, columns, strict=True))
        merged = [replaced.get(k, usual) for k, usual in enumerate(inputs.columns)]
        return centred.parts(frame, merged, own=True, finite_only=finite_only)

    parts = jax.vmap(lane)(varying) if varying else Parts()
    # Left to itself, XLA transposes the slopes anew for each of their uses.
    return parts._replace(slopes=tuple(unfused(partial(jnp.asarray, x)) for x in parts.slopes))


class Sums:
    """One batch in one precision. Lanes are the last axis of v and of each result.

    Where v has no axis for lanes it serves them all, and work that they share is done once.

    Args:
        shared: With a leading axis over blocks of rows.
        own: As `own_parts` gives them.
        weights: Each lane's own weights, or None for those of `inputs`.
    """

    def __init__(
        self,
        centred: Centred,
        frame: Frame,
        shared: Parts,
        inputs: Inputs,
        own: Parts,
        weights: Array | None,
        lanes: int,
    ) -> None:
        self.centred, self.frame, self.shared, self.lanes = centred, frame, shared, lanes
        self.own = centred.rounded(own)
        if weights is None and inputs.weights is not None:
            weights = jnp.broadcast_to(inputs.weights, (lanes, len(inputs.weights)))
        if weights is not None:
            spare = centred.blocks * centred.likelihood.n_terms - weights.shape[1]
            weights = jnp.pad(weights.astype(centred.dtype), [(0, 0), (0, spare)])
        self.weights = weights

    def _summed(self, function: Callable[..., Array], v: Array) -> Array:
        """`function(v, frame, parts, weights)` for each lane, added up over the blocks."""

        if v.ndim == 1 and self.own.slopes:
            v = jnp.broadcast_to(v[:, None], (len(v), self.lanes))

        def lane(v: Array, shared: Parts, own: Parts, weights: Any) -> Array:
            return function(v, self.frame, Parts(*map(operator.add, shared, own)), weights)

        batched = jax.vmap(lane, (0 if v.ndim > 1 else None, None, 0, 0), axis_size=self.lanes)
        size = self.centred.likelihood.n_terms
        v = v.T.astype(self.centred.dtype)

        def block(first_and_shared: tuple[Any, Parts]) -> Array:
            first, shared = first_and_shared
            weights = self.weights
            if weights is not None:
                weights = lax.dynamic_slice_in_dim(weights, first, size, axis=1)
            return batched(v, shared, self.own, weights)

        if self.centred.blocks == 1:
            sums = block((0, jax.tree.map(lambda x: x[0], self.shared)))
        else:
            sums = lax.map(block, (size * jnp.arange(self.centred.blocks), self.shared)).sum(axis=0)
        return jnp.moveaxis(sums, 0, -1)

    def value(self, v: Array, finite_only: bool = False) -> Array:
        """The log-likelihood; or, if `finite_only`, a cheaper number that is finite where it is."""

        def value(v: Array, frame: Frame, parts: Parts, weights: Any) -> Array:
            terms = self.centred.terms(v, frame, parts, finite_only)
            return total(terms if weights is None else jnp.where(weights != 0, weights * terms, 0))

        return self._summed(value, v)

    def score(self, v: Array) -> Array:
        return self._summed(self.centred.score, v)

    def information(self, v: Array) -> Array:
        return self._summed(self.centred.information, v)
