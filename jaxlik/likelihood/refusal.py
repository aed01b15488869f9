"""Which of many data sets `Model.fit` would refuse, found for a whole batch at once."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.lanes import full_batches
from jaxlik.likelihood.function import Inputs, Likelihood
from jaxlik.likelihood.objective import PerLane, lane_of
from jaxlik.likelihood.problem import Problem
from jaxlik.tracing.audit import misindexed, off_zero
from jaxlik.tracing.compiler import one_core_jit, working_bytes

_BATCH_BYTES = 2**22
_WIDEST = 256


def faulty(likelihood: Likelihood, axes: Inputs, inputs: Inputs, starts: Array | None) -> Array:
    """`refused` as a JAX function. `axes` has 0 for each input that differs by lane, else None."""
    theta = jnp.asarray(inputs.anchor)
    if starts is not None:
        theta = likelihood.coordinates.constrain(starts[..., 0, :], theta, jnp)

    def lane(starts: Array | None, own: Inputs) -> Array:
        pairs = zip(own.columns, axes.columns, strict=True)
        faults = [jnp.isnan(column).any() for column, axis in pairs if axis == 0]
        if (weights := own.weights) is not None:
            faults += [~((weights >= 0) & (weights < np.inf)).all(), ~weights.any()]
        if starts is not None:
            faults.append(~jnp.isfinite(jax.vmap(likelihood, (0, None))(starts, own)).any())
        return jnp.array(faults, bool).any()

    of_start = 0 if theta.ndim > 1 else None
    found = jax.vmap(lane, (of_start, axes))(starts, inputs)
    if of_start is None and 0 not in axes.columns:
        return found
    return found | misindexed(
        likelihood.graph, (of_start, *axes.columns), off_zero(theta), *inputs.columns
    )


_faulty = one_core_jit(faulty, static_argnums=(0, 1))


def refused(problem: Problem, inputs: Inputs, starts: np.ndarray | None, count: int) -> np.ndarray:
    """The lanes with a missing value, bad weights, an index out of range or no possible start.

    Args:
        problem: Gives the likelihood.
        inputs: Those of `count` lanes.
        starts: Points of shape (starts, free), or (count, starts, free); None to try none.
        count: The number of lanes.
    """
    axes = jax.tree.map(lambda leaf: 0 if isinstance(leaf, PerLane) else None, inputs)
    if not jax.tree.leaves(axes):
        return np.zeros(count, bool)
    fitting = max(1, _BATCH_BYTES // working_bytes(problem.reading.graph))
    found = []
    for batch in full_batches(count, min(_WIDEST, 1 << (fitting.bit_length() - 1))):
        lanes = slice(batch[0], batch[-1] + 1) if batch[-1] - batch[0] == len(batch) - 1 else batch
        points = starts[lanes] if starts is not None and starts.ndim == 3 else starts
        found.append(_faulty(problem.likelihood, axes, lane_of(inputs, lanes), points))
    return np.concatenate(found)[:count]
