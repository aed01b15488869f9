"""The checks that every sampler makes of its shape and dtype."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxlik.errors import InputError

Shape = int | Sequence[int] | None


def result_shape(shape: Shape, *parameters: Array) -> tuple[int, ...]:
    """The shape asked for, or else that of the parameters together."""
    shapes = [parameter.shape for parameter in parameters]
    try:
        if shape is None:
            return np.broadcast_shapes(*shapes)
        wanted = tuple(np.ravel(shape).tolist())
        if np.broadcast_shapes(wanted, *shapes) == wanted:
            return wanted
    except ValueError:
        pass
    raise InputError(
        f"Parameters of shape {' and '.join(map(str, shapes))} do not broadcast to shape={shape}. "
        "Give the shape of the whole result, or leave it out to draw once for each parameter."
    )


def float_dtype(dtype: DTypeLike | None) -> np.dtype:
    """The dtype asked for, or else float64."""
    dtype = jnp.dtype(float if dtype is None else dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise InputError(f"dtype must be a floating type for this distribution, not {dtype}.")
    return dtype
