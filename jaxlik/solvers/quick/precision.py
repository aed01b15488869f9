"""Ruling out float32 where it would not come close enough for a last step in float64.

This only saves time. A lane that float32 leads astray is found out by that step.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.quick.batch import Prepared
from jaxlik.solvers.quick.centred import Centred
from jaxlik.solvers.quick.sums import Sums, own_parts
from jaxlik.tracing.compiler import sized_jit

_PROBES = 6
_REACH = 1.5  # in standard errors: about as far out as replicates go
_MOST_ERROR = 1e-4  # of a float32 score, in standard errors


@sized_jit
def _scores(centred: Centred, prepared: Prepared, v: Array) -> Array:
    lanes, inputs = v.shape[1], prepared.inputs
    own = (inputs.columns[k] for k in centred.varying)
    varying = tuple(jnp.broadcast_to(column, (lanes, *column.shape)) for column in own)
    weights = None
    if centred.blocks > 1 and inputs.weights is None:
        weights = jnp.ones((lanes, next(len(column) for column in inputs.columns if column.ndim)))
    parts = own_parts(centred, prepared.frame, inputs, varying)
    return Sums(centred, prepared.frame, prepared.shared, inputs, parts, weights, lanes).score(v)


@np.errstate(all="ignore")
def is_too_coarse(problem: Problem, centred: Centred, prepared: Prepared) -> bool:
    """Whether scores in float32 are far from the exact ones, at a few typical points."""
    frame = prepared.frame
    v = _REACH * np.random.default_rng(0).standard_normal((_PROBES, len(frame.centre)), np.float32)
    exact = problem.objective()(frame.centre + v @ frame.basis.T, np.zeros(len(v), int))
    scores = exact.score @ frame.basis
    errors = np.linalg.norm(np.asarray(_scores(centred, prepared, v.T)).T - scores, axis=1)
    curvature = np.linalg.norm(scores, axis=1) / np.linalg.norm(v, axis=1)
    # A probe that meets far steeper slopes than any optimum has has larger errors in step.
    errors /= np.maximum(1, curvature / 2) * np.sqrt(np.clip(curvature, 0.1, 1))
    inside = np.isfinite(exact.value + curvature)
    return not np.sqrt(np.sum(errors[inside] ** 2) / inside.sum()) <= _MOST_ERROR
