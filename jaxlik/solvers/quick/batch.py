"""Refitting a batch on the device: from each lane's data to its optimum, or to "not sure"."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.engine import lanes_for
from jaxlik.likelihood.function import Inputs
from jaxlik.solvers.quick.algebra import invert, times, total
from jaxlik.solvers.quick.centred import Centred, Frame, Parts
from jaxlik.solvers.quick.secant import converge, is_tame
from jaxlik.solvers.quick.sums import Sums, own_parts

# Estimated distances, in standard errors, from which one more step is taken unchecked.
_SECANT_DISTANCE = 1e-4
_POLISH_DISTANCE = 1.5e-4
_NEWTON_DISTANCE = 1e-3
_ROUGH_DISTANCE = 3e-4  # in float32, when a step in float64 is still to come

Wanted = Literal["estimates", "loglik", "information"]


class Curvatures(NamedTuple):
    """The whitened information of the rows that matter most, as upper triangles.

    Attributes:
        rows: Which rows these are, or None for all.
        rest: The triangle of all the other rows together.
    """

    rows: Any
    table: Any
    rest: Any

    def information(self, weights: Array, size: int) -> Array:
        """Each lane's information at the centre."""
        chosen = (weights if self.rows is None else weights[:, self.rows]).astype(self.table.dtype)
        triangles = (jnp.matmul(chosen, self.table, precision="highest") + self.rest).T
        cells = np.zeros((size, size), int)
        cells[np.triu_indices(size)] = np.arange(len(triangles))
        return triangles[np.maximum(cells, cells.T)]


class Prepared(NamedTuple):
    """The arrays that a `Quick` needs.

    Attributes:
        precise: `shared` in float64, if that is in float32.
        start: A v at which each lane's likelihood must be finite too, or None.
    """

    frame: Frame
    inputs: Inputs
    shared: Parts
    precise: Parts | None = None
    curvatures: Curvatures | None = None
    start: Any = None


class Outcome(NamedTuple):
    """A batch's optima. `value` and `information` are None unless they are wanted."""

    point: Any
    vouched: Any
    value: Any = None
    information: Any = None


@dataclass(frozen=True)
class Quick:
    """The static half of a quick refit; hashable, so that compiled code is shared.

    A lane that has lost a direction has no score along it, and would seem converged. So every plan
    sees each lane's true information once, at the start or at the end, or knows that it cannot be
    singular. Steps in float32 only find a start: every answer rests on a score in float64.

    Attributes:
        first: Where the first estimate of the information comes from.
        wanted: What the caller reads. Each level includes those before it.
    """

    centred: Centred
    first: Literal["identity", "table", "derivatives"]
    wanted: Wanted

    @property
    def _tangents(self) -> int:
        has_hessian = self.first == "derivatives" or self.wanted == "information"
        return self.centred.likelihood.coordinates.size if has_hessian else 0

    @property
    def lane_bytes(self) -> int:
        """The working memory of one lane, beyond its data."""
        size = self.centred.likelihood.coordinates.size
        return 8 * ((4 + 2 * self._tangents) * self.centred.width + 4 * size**2)

    @property
    def lanes(self) -> int:
        """A batch that stays in cache, yet is wide enough for matrix products to pay."""
        cells = self.centred.width + self.centred.likelihood.coordinates.size**2
        return lanes_for(16 * cells, least=2 if self.centred.varying else 32)

    def _first_inverse(self, sums: Sums, prepared: Prepared, weights: Any, zero: Array) -> Array:
        size = len(zero)
        if self.first == "derivatives":
            return invert(sums.information(zero))
        if prepared.curvatures is not None:
            return invert(prepared.curvatures.information(weights, size))
        identity = jnp.eye(size, dtype=zero.dtype)[:, :, None]
        return jnp.broadcast_to(identity, (size, size, sums.lanes))

    def __call__(
        self,
        prepared: Prepared,
        varying: tuple[Array, ...],
        weights: Array | None,
        lanes: int,
        stragglers: Array,
    ) -> Outcome:
        """Refit lanes that have their own `varying` columns, or weights, or both."""
        frame, inputs = prepared.frame, prepared.inputs
        own, double = (
            own_parts(self.centred, frame, inputs, varying),
            replace(self.centred, single=False),
        )
        exact = prepared.shared if prepared.precise is None else prepared.precise
        sums = Sums(self.centred, frame, prepared.shared, inputs, own, weights, lanes)
        precise = Sums(double, frame, exact, inputs, own, weights, lanes)
        twins = own._replace(values=own_parts(double, frame, inputs, varying, True).values)
        support = Sums(double, frame, exact, inputs, twins, weights, lanes)
        zero = jnp.zeros(len(frame.centre), self.centred.dtype)
        v, done, information = jnp.zeros((len(zero), lanes)), jnp.ones(lanes, bool), None
        if len(zero):
            inverse = self._first_inverse(sums, prepared, weights, zero)
            is_rough = self.centred.single and self.wanted != "information"
            tolerance = _ROUGH_DISTANCE if is_rough else _SECANT_DISTANCE
            v, inverse, done = converge(
                sums.score, sums.score(zero), inverse, tolerance, stragglers
            )
            v = v.astype(float)
        if len(zero) and (self.centred.single or self.wanted == "information"):
            limit, score = _POLISH_DISTANCE, precise.score(v)
            if self.wanted == "information":
                information = precise.information(v)
                limit, inverse = _NEWTON_DISTANCE, invert(information)
            step = times(inverse.astype(float), score)
            done &= is_tame(inverse) & (total(step * score) < limit**2)
        else:
            step = jnp.zeros_like(v)
        if prepared.start is not None:
            done &= jnp.isfinite(support.value(prepared.start, finite_only=True))
        points = jax.vmap(frame.point, 1)(v + step)
        if self.wanted == "estimates":
            return Outcome(points, done & jnp.isfinite(support.value(v, finite_only=True)))
        value = precise.value(v + step)
        if self.wanted == "information":
            whiten = jnp.linalg.inv(frame.basis) if len(zero) else frame.basis
            information = jnp.zeros((0, 0, lanes)) if information is None else information
            information = jnp.einsum("ai,abl,bj->lij", whiten, information, whiten)
        return Outcome(points, done & jnp.isfinite(value), value, information)
