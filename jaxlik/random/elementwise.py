"""Lay the draws of all lanes of a `vmap` out as one table, with a row for each stream."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxlik.lanes import over_lanes, unfused
from jaxlik.random.bits import Stream

SHORTEST_VECTORISED_ROW = 128


def sample(
    table: Callable[[Stream, Array, int], Array],
    stream: Stream,
    parameter: Array,
    shape: tuple[int, ...],
) -> Array:
    """Draw an array by `table(streams, parameters, size)`, which gives `size` draws a stream.

    The parameters have a row for each stream too, of length 1 or `size`.
    """
    size = math.prod(shape)
    if size == 0:
        return jnp.zeros(shape)
    if parameter.size > 1:
        parameter = jnp.broadcast_to(parameter, shape)
    streams = Stream(stream.seed[None], stream.step[None])
    draw = over_lanes(lambda streams, parameters: table(streams, parameters, size))
    return draw(streams, parameter.reshape(1, -1)).reshape(shape)


def tabulate(
    draw: Callable[[Stream, Array, Array], Array], streams: Stream, parameters: Array, size: int
) -> Array:
    """The table of `draw(stream, column, parameter)`, which works element by element."""
    columns = jnp.arange(size, dtype=jnp.int64)
    if size >= min(SHORTEST_VECTORISED_ROW, len(parameters)):
        return draw(Stream(streams.seed[:, None], streams.step[:, None]), columns[None], parameters)
    # Only the innermost axis is vectorised, so the lanes go there when rows are short.
    by_column = Stream(streams.seed[None], streams.step[None])
    parameters = parameters.T
    transposed = unfused(lambda: draw(by_column, columns[:, None], parameters))
    return unfused(lambda: transposed.T)
