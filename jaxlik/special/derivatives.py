"""Every order and mode of derivative for an elementwise function that only forward mode can follow.

Reverse mode cannot go through a loop of unknown length, and it lets NaN leak out of a branch that
was not taken. An elementwise function does not need it: its partial derivatives are arrays of its
own shape, which forward mode gives, and the rest is multiplication.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

Elementwise = Callable[..., Any]


def _with_partials(function: Elementwise, moving: list[int]) -> Elementwise:
    """`function` and its derivatives in the `moving` arguments, stacked, from a single pass."""

    def expanded(*arguments: Array) -> tuple:
        def of_moving(*values: Array) -> Any:
            replaced = dict(zip(moving, values, strict=True))
            return function(*(replaced.get(i, old) for i, old in enumerate(arguments)))

        def along(direction: Array) -> tuple:
            at = [arguments[i] for i in moving]
            return jax.jvp(of_moving, at, [jnp.full_like(at[0], step) for step in direction])

        return jax.vmap(along, out_axes=(None, 0))(jnp.eye(len(moving)))

    return expanded


def differentiable(function: Elementwise, slope: Elementwise | None = None) -> Elementwise:
    """Give derivative rules to a function of arrays of one shape.

    Args:
        function: Elementwise, and differentiable in forward mode.
        slope: Its derivative in its last argument, if that has a closed form.
    """
    ruled = jax.custom_jvp(function)

    def rule(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        changes = []
        if slope is not None and moving[-1] == len(primals) - 1:
            moving.pop()
            # The slope at infinity is zero, and the tangent there is often infinite.
            dx = jnp.where(jnp.isinf(primals[-1]), 0, tangents[-1])
            changes.append(jax.tree.map(lambda s: s * dx, differentiable(slope)(*primals)))
        if moving:
            value, partials = differentiable(
                _with_partials(function, moving), slope and _with_partials(slope, moving)
            )(*primals)
            for row, i in enumerate(moving):
                changes.append(jax.tree.map(lambda p, r=row, i=i: p[r] * tangents[i], partials))
        else:
            value = ruled(*primals)
        return value, jax.tree.map(lambda *terms: reduce(operator.add, terms), *changes)

    ruled.defjvp(rule, symbolic_zeros=True)
    return ruled
