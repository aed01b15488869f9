"""The fewest values through which the parameters reach a row's response.

In a regression these are the linear predictor and perhaps a scale. Scores in them are all that
need integrating, however many coefficients lie behind.
"""

import math
from dataclasses import replace
from functools import lru_cache

import jax.numpy as jnp
import numpy as np

from jaxlik.likelihood.response.density import Density

_UNCUT = 2**24


@lru_cache(maxsize=256)
def bottleneck(density: Density) -> Density:
    """The density with scores in a minimum cut of its graph, if that is narrower than theta."""
    from scipy.sparse import csgraph, csr_array

    graph = density.graph
    theta = graph.inputs[0]
    with_response = graph.downstream(graph.inputs[1 + k] for k in density.responses)
    between = graph.downstream([theta]) - with_response
    # Value v is an edge from vertex 2v to 2v + 1, as wide as its number of cells.
    sink = 2 * len(graph.types)
    edges = {(2 * v + 1, sink): _UNCUT for v in graph.outputs if v in between}
    for value in between:
        is_float = jnp.issubdtype(graph.types[value].dtype, jnp.floating)
        edges[2 * value, 2 * value + 1] = math.prod(graph.shape(value)) if is_float else 0
    for node in graph.nodes:
        for value in between.intersection(node.inputs):
            for result in node.outputs:
                edges[2 * value + 1, sink if result in with_response else 2 * result] = _UNCUT
    widths = np.array(list(edges.values()), np.int32)
    network = csr_array((widths, np.array(list(edges), np.int32).T), shape=(sink + 1, sink + 1))
    flow = csgraph.maximum_flow(network, 2 * theta, sink)
    if not 0 < flow.flow_value < len(density.moving):
        return density
    spare = (network - flow.flow) > 0
    near = set(csgraph.breadth_first_order(spare, 2 * theta, return_predecessors=False).tolist())
    cut = (v for v in sorted(between) if 2 * v in near and 2 * v + 1 not in near)
    through = tuple(v for v in cut if edges[2 * v, 2 * v + 1])
    return replace(density, through=through)
