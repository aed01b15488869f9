"""Random permutations by the inside-out Fisher-Yates shuffle."""

import operator
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlik.errors import InputError
from jaxlik.lanes import over_lanes, pick, read, write
from jaxlik.random.bits import below, stream_of


def permutation(
    key: ArrayLike, x: int | ArrayLike, axis: int = 0, independent: bool = False
) -> Array:
    """Shuffle an array or a range, as `jax.random.permutation` does.

    Args:
        key: A random key.
        x: An array, or an integer that stands for `arange(x)`.
        axis: The axis to shuffle along.
        independent: Whether each vector along that axis gets a shuffle of its own.

    Raises:
        InputError: If `x` is a scalar but no count, or has no such axis.

    Examples:
        >>> sorted(permutation(jax.random.key(0), 4).tolist())
        [0, 1, 2, 3]
    """
    array = x if isinstance(x, int) else jnp.asarray(x)
    if isinstance(array, int) or array.ndim == 0:
        if not jnp.issubdtype(jnp.result_type(array), jnp.integer) or operator.index(x) < 0:  # type: ignore[arg-type]
            raise InputError(f"x must be an array or an integer of at least 0, not {x}.")
        return _orders(key, 1, operator.index(x))[0].astype(jnp.result_type(array))  # type: ignore[arg-type]
    if not -array.ndim <= axis < array.ndim:
        raise InputError(f"x has shape {array.shape}, and so no axis {axis} to shuffle along.")
    n = array.shape[axis]
    if array.size == 0:
        return array
    if not independent:
        order = _orders(key, 1, n)[0]
        return array.at[(slice(None),) * (axis % array.ndim) + (order,)].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
    rows = jnp.moveaxis(array, axis, -1)
    orders = _orders(key, array.size // n, n).reshape(rows.shape)
    return jnp.moveaxis(jnp.take_along_axis(rows, orders, -1, mode="promise_in_bounds"), -1, axis)


def within_strata(key: ArrayLike, members: Array, starts: Array, earlier: Array) -> Array:
    """A permutation of the rows that keeps each in its stratum.

    Args:
        key: A random key.
        members: The row numbers as int32, stably sorted by stratum.
        starts: For each row, where its stratum begins in `members`.
        earlier: For each row, how many rows of its stratum come before it.
    """
    picks = starts + below(stream_of(key).words(jnp.arange(len(members))), earlier + 1)
    return _shuffled(pick(members, picks)[None])[0]


@partial(jax.jit, static_argnums=(1, 2))
def _orders(key: ArrayLike, rows: int, n: int) -> Array:
    """`rows` permutations of `range(n)`."""
    if n < 2:
        return jnp.zeros((rows, n), jnp.int32)
    words = stream_of(key).words(jnp.arange(rows * n).reshape(rows, n))
    return _shuffled(below(words, jnp.arange(1, n + 1, dtype=jnp.uint32)[None]))


@over_lanes
def _shuffled(targets: Array) -> Array:
    """In each row, step i moves the occupant of `targets[i] <= i` to place i, and puts i there."""
    return lax.platform_dependent(targets, cpu=shuffle_in_turn, default=shuffle_at_once)


def shuffle_in_turn(targets: Array) -> Array:
    """Take the steps one by one, in one loop over all rows."""
    rows, n = targets.shape
    starts = n * jnp.arange(rows, dtype=jnp.uint32)[:, None]
    # Two steps a pass halve the loop's overhead. A spare last step swaps a place with itself.
    spare = jnp.full(targets.size % 2, targets.size, jnp.uint32)
    flat_targets = jnp.concatenate([(targets.astype(jnp.uint32) + starts).ravel(), spare])

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        i, order = state
        for place in (i, i + 1):
            target = read(flat_targets, place)
            order = write(write(order, place, read(order, target)), target, place)
        return i + 2, order

    start = (jnp.uint32(0), jnp.zeros_like(flat_targets))
    _, order = lax.while_loop(lambda state: state[0] < rows * n, step, start)
    return (order[: rows * n].reshape(rows, n) - starts).astype(jnp.int32)


@jax.vmap
def shuffle_at_once(targets: Array) -> Array:
    """The same result in a logarithmic number of whole-array steps, for accelerators."""
    places = jnp.arange(len(targets), dtype=jnp.int32)
    sorted_targets, steps = lax.sort((targets, places), num_keys=2)
    follows = (sorted_targets == jnp.roll(sorted_targets, 1)) & (places > 0)
    previous = jnp.empty_like(places).at[steps].set(jnp.where(follows, jnp.roll(steps, 1), -1))
    # Step i picks up what the previous step with its target left there or, if there was none,
    # what the target itself picked up at its own step.
    source = jnp.where(previous < 0, targets, places)
    source = lax.while_loop(lambda s: jnp.any(s[s] != s), lambda s: s[s], source)
    picked_up = previous[source]
    last_arrival = jnp.full_like(places, -1).at[targets].max(places)
    return jnp.where(last_arrival < 0, jnp.where(picked_up < 0, source, picked_up), last_arrival)
