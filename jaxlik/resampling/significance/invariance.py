"""Proving that a shuffle leaves a null model's likelihood as it is, so that it needs no refit."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlik.likelihood.problem import Problem
from jaxlik.resampling.significance.selection import Cells
from jaxlik.tracing.compiler import quick_jit
from jaxlik.tracing.graph import Graph, Node, apply

# What is known about a number: it is zero, it is free of the marked cells, or neither.
_ZERO, _FREE, _MARKED = 0.0, 1.0, 2.0
_MOVING = frozenset(
    """broadcast_in_dim concatenate reshape slice split squeeze stack transpose unstack
    """.split()  # noqa: SIM905
)
_KEEPING_ZERO = ("add", "sub", "neg", "copy", "convert_element_type")


def _known(graph: Graph, node: Node, operands: list[Array]) -> Sequence[Array]:
    shapes = [graph.shape(value) for value in node.outputs]
    if node.op in _MOVING:
        return apply(node, operands)
    if node.op == "reduce_sum":
        return [operands[0].max(axis=tuple(node.params["axes"]), initial=_ZERO)]
    if node.op == "dot_general":
        (a, b), axes = operands, node.params["dimension_numbers"]

        def meet(left: Array, right: Array) -> Array:
            return lax.dot_general(left.astype(float), right.astype(float), axes) > 0

        is_marked = meet(a == _MARKED, b > _ZERO) | meet(a > _ZERO, b == _MARKED)
        return [jnp.where(is_marked, _MARKED, meet(a > _ZERO, b > _ZERO))]
    if not node.elementwise:
        operands = [x.max(initial=_ZERO) for x in operands]
    least: Any = _ZERO if node.op in _KEEPING_ZERO else _FREE
    worst = reduce(jnp.maximum, operands, least)
    if node.op == "mul":
        worst = jnp.where(operands[0] * operands[1] == _ZERO, _ZERO, worst)
    return [jnp.broadcast_to(jnp.asarray(worst, float), shape) for shape in shapes]


def _reaches(graph: Graph, *inputs: Array) -> Array:
    known = {value: jnp.full(graph.shape(value), _FREE) for value in graph.constants}
    for value, row in zip(graph.inputs, inputs, strict=True):
        known[value] = jnp.broadcast_to(row, graph.shape(value))
    return (graph.compute(known, graph.outputs, partial(_known, graph))[0] == _MARKED).any()


@lru_cache(maxsize=256)
def _compiled(graph: Graph) -> Callable[..., Array]:
    return quick_jit(partial(_reaches, graph))


def _depends(problem: Problem, marks: Sequence[np.ndarray]) -> bool:
    """Whether the terms may depend on the marked cells, at any value of the free parameters."""
    if not any(mark.any() for mark in marks):
        return False
    theta = np.where(problem.coordinates.held & (problem.anchor == 0), _ZERO, _FREE)
    return bool(_compiled(problem.reading.graph)(theta, *(_FREE + mark for mark in marks)))


def is_unchanged(problem: Problem, moved: Cells) -> bool:
    """Whether the likelihood ignores the moved cells, or is a sum over rows of those alone."""
    table = problem.table
    pairs = list(zip(table.paths, table.columns, strict=True))
    marks = [moved.get(path, np.zeros(column.shape[1:], bool)) for path, column in pairs]
    if not _depends(problem, marks):
        return True
    # An intercept's column, like a constant, is the same wherever a row goes.
    stays = [
        ~mark & (column != column[:1]).any(axis=0) if column.ndim else mark
        for mark, (_, column) in zip(marks, pairs, strict=True)
    ]
    return not _depends(problem, stays) and problem.reading.is_rowwise
