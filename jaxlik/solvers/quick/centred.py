"""A likelihood rewritten for many evaluations near one point.

With point = centre + basis @ v, the graph falls into four parts:

- values that depend on shared data alone, worked out once;
- values that depend on a lane's own data, worked out once for each lane;
- *predictors*: row vectors linear in v, each replaced by base + v @ slopes. One matrix product then
  serves a whole batch, however the user wrote the sum, and its large terms cancel in float64;
- the rest, which is run at every step, in float32 if asked.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.inputs.domains import real
from jaxlik.likelihood.function import Likelihood
from jaxlik.tracing.graph import Graph, Node, apply, to_single

_LINEAR = frozenset(
    """add broadcast_in_dim concatenate copy neg reduce_sum reshape slice split squeeze stack sub
    transpose unstack""".split()  # noqa: SIM905
)
_MOST_PREDICTORS = 4
_SUM_LIKE = ("add", "sub", "neg", "mul", "select_n", "copy")
# Cheap functions that are finite exactly where the costly ones are.
_FINITE_TWINS: dict[str, Any] = {
    **dict.fromkeys(["lgamma", "softplus", "log_ndtr"], lambda x: x),
    "logaddexp": jnp.maximum,
    "log": lambda x: jnp.where(x > 0, x, jnp.nan),
    "log1p": lambda x: jnp.where(x > -1, x, jnp.nan),
    "xlogy": lambda x, y: jnp.where((y > 0) | (x == 0), x + y, jnp.nan),
    "xlog1py": lambda x, y: jnp.where((y > -1) | (x == 0), x + y, jnp.nan),
}


class Frame(NamedTuple):
    """Coordinates v, in which the information at the centre is the identity."""

    centre: Any
    basis: Any
    anchor: Any

    def point(self, v: Array) -> Array:
        return self.centre + self.basis @ v.astype(float)


class Shared(NamedTuple):
    """What all lanes have in common."""

    values: tuple[Any, ...]
    bases: tuple[Any, ...]
    slopes: tuple[Any, ...]


def _is_linear(graph: Graph, node: Node, moving: Sequence[bool]) -> bool:
    if node.op == "convert_element_type":
        return bool(graph.types[node.outputs[0]].dtype == np.float64)
    if node.op in ("mul", "dot_general"):
        return sum(moving) == 1
    return node.op in _LINEAR or (node.op in ("div", "gather") and not moving[1])


@dataclass(frozen=True)
class Centred:
    """A likelihood, split as the module describes.

    Attributes:
        varying: The positions of the columns that differ between lanes.
        single: Whether the repeated part runs in float32.
    """

    likelihood: Likelihood
    varying: tuple[int, ...]
    single: bool

    @property
    def _graph(self) -> Graph:
        return self.likelihood.graph

    @cached_property
    def _moving(self) -> set[int]:
        return self._graph.downstream(self._graph.inputs[:1])

    @cached_property
    def _own(self) -> set[int]:
        return self._graph.downstream(self._graph.inputs[1 + k] for k in self.varying)

    def _linear_values(self) -> set[int]:
        graph, theta = self._graph, self._graph.inputs[0]
        is_free = np.zeros(graph.shape(theta), bool)
        for block in self.likelihood.coordinates.blocks:
            is_free[block.entries] = block.domain == real or block.held.all()
        linear = {theta} if is_free.all() else set()
        for node in graph.nodes:
            moving = [value in self._moving for value in node.inputs]
            if node.op == "slice" and node.inputs[0] == theta:
                (start,), (stop,) = node.params["start_indices"], node.params["limit_indices"]
                linear.update(node.outputs if is_free[start:stop].all() else ())
            elif (
                any(moving)
                and self._own.isdisjoint(node.inputs)
                and self._moving.intersection(node.inputs) <= linear
                and _is_linear(graph, node, moving)
            ):
                linear.update(node.outputs)
        return linear

    @cached_property
    def _predictors(self) -> tuple[int, ...]:
        graph, linear = self._graph, self._linear_values()
        rows = {graph.shape(value)[:1] for value in graph.inputs[1:]} - {()}
        feeding = {v for n in graph.nodes if linear.isdisjoint(n.outputs) for v in n.inputs}
        chosen: list[int] = []
        from_theta = {graph.inputs[0]}  # by a path that passes through no predictor
        for node in graph.nodes:
            if from_theta.isdisjoint(node.inputs):
                continue
            for value in node.outputs:
                is_predictor = value in linear and value in feeding and graph.shape(value) in rows
                if (
                    is_predictor
                    and node.op != "broadcast_in_dim"
                    and len(chosen) < _MOST_PREDICTORS
                ):
                    chosen.append(value)
                else:
                    from_theta.add(value)
        return tuple(chosen)

    @cached_property
    def _repeated(self) -> list[Node]:
        fixed = set(range(len(self._graph.types))) - self._moving
        return self._graph.needed(self._graph.outputs, fixed.union(self._predictors))

    def _hoisted(self, own: bool) -> list[int]:
        used = {value for node in self._repeated for value in node.inputs}.union(
            self._graph.outputs
        )
        hoisted = used - self._moving - self._graph.constants.keys()
        return sorted(value for value in hoisted if (value in self._own) == own)

    @cached_property
    def width(self) -> int:
        """The size of the largest array that a lane needs to itself."""
        made = {value for node in self._repeated for value in node.outputs}
        return max(
            int(np.prod(self._graph.shape(v))) for v in {*made, *self._own, *self._graph.outputs}
        )

    def _rounded(self, values: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(map(to_single, values) if self.single else values)

    def _theta(self, v: Array, frame: Frame) -> Array:
        return self.likelihood.coordinates.constrain(frame.point(v), frame.anchor, jnp)

    def shared(self, frame: Frame, columns: Sequence[Array]) -> Shared:
        """The parts that depend on no varying column."""
        graph = self._graph
        known = dict(zip(graph.inputs[1:], columns, strict=True))

        def predictors(v: Array) -> list[Array]:
            return graph.compute(known | {graph.inputs[0]: self._theta(v, frame)}, self._predictors)

        size = len(frame.centre)
        bases, change = jax.linearize(predictors, jnp.zeros(size))
        parts = (
            graph.compute(known, self._hoisted(own=False)),
            bases,
            jax.vmap(change)(jnp.eye(size)),
        )
        return Shared(*map(self._rounded, parts))

    def own(self, columns: Sequence[Array]) -> tuple[Array, ...]:
        """The parts that depend on one lane's columns, which are given with the shared ones."""
        known = dict(zip(self._graph.inputs[1:], columns, strict=True))
        return self._rounded(self._graph.compute(known, self._hoisted(own=True)))

    @cached_property
    def _only_summed(self) -> set[int]:
        """Values that reach the result by sums and products alone."""
        elsewhere: set[int] = set()
        for node in reversed(self._repeated):
            if node.op not in _SUM_LIKE or not elsewhere.isdisjoint(node.outputs):
                elsewhere.update(node.inputs)
        return self._moving - elsewhere

    def terms(
        self,
        v: Array,
        frame: Frame,
        shared: Shared,
        own: Sequence[Array],
        finite_only: bool = False,
    ) -> Array:
        """The terms at v; or, if `finite_only`, cheaper numbers that are finite where they are."""
        graph = self._graph
        known = dict(zip(self._hoisted(own=False), shared.values, strict=True))
        known.update(zip(self._hoisted(own=True), own, strict=True))
        (known[graph.inputs[0]],) = self._rounded([self._theta(v, frame)])
        for value, base, slopes in zip(self._predictors, shared.bases, shared.slopes, strict=True):
            known[value] = base + jnp.matmul(v, slopes, precision="highest")

        def run(node: Node, operands: list[Any]) -> Sequence[Any]:
            if finite_only and node.op in _FINITE_TWINS and node.outputs[0] in self._only_summed:
                node = node._replace(stand_in=_FINITE_TWINS[node.op])
            return graph.apply_single(node, operands) if self.single else apply(node, operands)

        return self._rounded(graph.compute(known, graph.outputs, run))[0]
