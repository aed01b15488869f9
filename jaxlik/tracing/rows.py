"""Proving from two traces of a function that it treats each row by itself.

Traced for two numbers of rows, the values that run over rows are those whose shapes differ. If
every operation carries that axis through whole, no row can reach another's result.
"""

import numpy as np

from jaxlik.tracing.graph import Graph, Node, digest_of

# Applied along the rows, these would change their number.
_RESHAPING = frozenset(
    """argmax argmin broadcast_in_dim concatenate dot_general reduce_and reduce_max reduce_min
    reduce_or reduce_prod reduce_sum slice split squeeze stack transpose unstack""".split()  # noqa: SIM905
)
# These keep the number of rows; the parameter says along which axes they mix.
_MIXING = {
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"], "axis"),
    "sort": "dimension",
    "iota": "dimension",
    "rev": "dimensions",
}


def keeps_rows_apart(graph: Graph, other: Graph, n: int, n_other: int) -> bool:
    """Whether `graph`, traced for n rows and as `other` for n_other, has a result for each row."""
    if [node.op for node in graph.nodes] != [node.op for node in other.nodes]:
        return False
    axes: dict[int, int | None] = {}

    def locate(value: int, twin: int) -> bool:
        shape, twin_shape = graph.shape(value), other.shape(twin)
        if value in graph.constants or twin in other.constants:
            axes[value] = None
            return digest_of(graph.constants.get(value)) == digest_of(other.constants.get(twin))
        if len(shape) != len(twin_shape):
            return False
        differing = [k for k in range(len(shape)) if shape[k] != twin_shape[k]]
        axes[value] = differing[0] if differing else None
        return [(shape[k], twin_shape[k]) for k in differing] in ([], [(n, n_other)])

    for node, twin in zip(graph.nodes, other.nodes, strict=True):
        values, twins = node.inputs + node.outputs, twin.inputs + twin.outputs
        if len(values) != len(twins) or not all(map(locate, values, twins)):
            return False
        if node.body is not None and twin.body is not None and not node.elementwise:
            if any(axes[v] is not None for v in values) and not keeps_rows_apart(
                node.body, twin.body, n, n_other
            ):
                return False
        elif not _carries_rows(graph, node, axes):
            return False
    return all(map(locate, graph.outputs, other.outputs)) and all(
        axes[value] is not None for value in graph.outputs
    )


def _carries_rows(graph: Graph, node: Node, axes: dict[int, int | None]) -> bool:
    incoming, outgoing = ([axes[v] for v in values] for values in (node.inputs, node.outputs))
    if all(axis is None for axis in incoming + outgoing):
        return True
    axis = outgoing[0]
    if axis is None or None in outgoing:
        return False
    if node.elementwise or node.op in _RESHAPING:
        return True
    if node.op in _MIXING:
        return axis not in np.atleast_1d(node.params[_MIXING[node.op]])
    if node.op == "pad":
        return tuple(node.params["padding_config"][axis]) == (0, 0, 0)
    if node.op == "reshape" and incoming[0] is not None:
        before = np.prod(graph.shape(node.inputs[0])[: incoming[0]])
        after = np.prod(graph.shape(node.outputs[0])[:axis])
        return bool(before == after) and node.params["dimensions"] is None
    if node.op == "gather":
        batched = node.params["dimension_numbers"].operand_batching_dims
        if incoming[0] is None or incoming[0] in batched:
            return True
        # Whole columns, picked by constant indices.
        return (
            incoming[1] is None
            and incoming[0] not in node.params["dimension_numbers"].start_index_map
        )
    return False
