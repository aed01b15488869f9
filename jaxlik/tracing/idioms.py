"""Recognising what JAX writes out as many operations, and putting it back as one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxlik.tracing import rules
from jaxlik.tracing.graph import Graph, Node

_MARK = -0.165322962780713e-02


def _formula(graph: Graph, results: Sequence[int], operands: Sequence[int]) -> list[Any]:
    """The arithmetic that leads from the operands to the results, in order, with its constants."""
    given = [graph.constants[value] for value in operands if value in graph.constants]

    def own(node: Node) -> list[Any]:  # a constant operand is a new value wherever it is read
        constants = (graph.constants[value] for value in node.inputs if value in graph.constants)
        is_first = node.op in ("min", "max")
        return [
            x.tolist()
            for x in constants
            if not (is_first and any(np.array_equal(x, y) for y in given))
        ]

    return [
        (node.op, own(node))
        for node in graph.needed(results, operands)
        if node.elementwise and node.op != "convert_element_type"
    ]


def gather_betaln(graph: Graph, written: Callable[[], Graph]) -> None:
    """Put a stand-in where JAX 0.10 has written out its `betaln`, which is off by up to 1e-6.

    That is `where(maximum(a, b) < 8, ...)` over a series with a telltale coefficient. `written`
    gives the graph of JAX's function alone, which the whole formula must match.
    """
    if not any(x.dtype == float and x.size == 1 and x == _MARK for x in graph.constants.values()):
        return
    makers, known = graph.makers(), written()
    expected = _formula(known, known.outputs, known.inputs)
    for position, node in enumerate(graph.nodes):
        test = makers.get(node.inputs[0]) if node.op == "select_n" else None
        larger = makers.get(test.inputs[0]) if test is not None and test.op == "lt" else None
        if larger is None or larger.op != "max":
            continue
        if _formula(graph, node.outputs, larger.inputs) == expected:
            stand_in = rules.FUNCTIONS["_betaln", 2].stand_in
            graph.nodes[position] = Node(
                "_betaln", larger.inputs, node.outputs, {}, stand_in=stand_in, elementwise=True
            )


def _is_row_number(graph: Graph, makers: dict[int, Node], value: int) -> bool:
    """Whether a vector or a column holds 0, 1, 2 and so on."""
    if value in graph.constants:
        return np.array_equal(graph.constants[value].ravel(), np.arange(graph.shape(value)[0]))
    if (node := makers.get(value)) is None:
        return False
    if node.op == "select_n":  # as JAX wraps negative indices, of which there are none
        test = makers.get(node.inputs[0])
        if test is None:
            is_never = not np.any(graph.constants.get(node.inputs[0], True))
        else:
            zero = graph.constants.get(test.inputs[-1], 1)
            is_never = test.op == "lt" and test.inputs[0] == node.inputs[1] and not np.any(zero)
        return is_never and _is_row_number(graph, makers, node.inputs[1])
    if node.op in ("broadcast_in_dim", "convert_element_type"):
        before, after = graph.types[node.inputs[0]], graph.types[value]
        is_whole = before.shape[:1] == after.shape[:1] and after.dtype.itemsize >= 4
        is_upright = tuple(node.params.get("broadcast_dimensions", (0,)))[:1] == (0,)
        return is_whole and is_upright and _is_row_number(graph, makers, node.inputs[0])
    return node.op == "iota" and node.params["dimension"] == 0


def by_row(graph: Graph, makers: dict[int, Node], node: Node) -> Iterator[Node]:
    """`x[arange(n), j]` and its scatters as `vmap` writes them, to show that rows stay apart."""
    is_indexing = node.op == "gather" or node.op.startswith("scatter")
    joined = makers.get(node.inputs[1]) if is_indexing else None
    if joined is not None and joined.op == "concatenate" and len(joined.inputs) > 1:
        first, *rest = joined.inputs
        window, dropped, indexed, *batching = numbers = node.params["dimension_numbers"]
        n = graph.shape(node.inputs[0])[0]
        if (
            graph.shape(first) == (n, 1)
            and joined.params["dimension"] == 1
            and indexed[0] == 0
            and 0 in dropped
            and not any(batching)
            and _is_row_number(graph, makers, first)
        ):
            indices = graph.add(graph.types[first].update(shape=(n, len(indexed) - 1)))
            yield joined._replace(inputs=tuple(rest), outputs=(indices,))
            numbers = type(numbers)(window, tuple(dropped[1:]), tuple(indexed[1:]), (0,), (0,))
            promises = {"unique_indices": False, "indices_are_sorted": False}
            node = node._replace(
                inputs=(node.inputs[0], indices, *node.inputs[2:]),
                params=node.params | promises | {"dimension_numbers": numbers},
            )
    yield node
