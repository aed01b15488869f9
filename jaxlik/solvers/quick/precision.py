"""Measuring whether float32 is fine enough for a model, wherever its replicates may land."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.quick.batch import Prepared
from jaxlik.solvers.quick.centred import Centred, Frame
from jaxlik.solvers.quick.sums import Sums, own_parts
from jaxlik.tracing.compiler import sized_jit

_NEAR_PROBES = 6
_MOST_FAR_ENTRIES = 8
# In standard errors: where the rare replicate goes, and where none does.
_FAR, _BEYOND_REACH = 4.0, 6.0
# A far probe stands for the worst replicate, and so may have this many times the typical error.
_FAR_ALLOWANCE = 3.0
_FLAT_SIDE = 0.5  # of the slope that a quadratic would have at a far probe
# Typical rounding errors of a float32 score, in standard errors.
_ENOUGH_ALONE, _ENOUGH_WITH_POLISH = 1.5e-5, 1e-4

Precision = Literal["single", "polish", "double"]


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


def _probes(problem: Problem, centred: Centred, frame: Frame) -> np.ndarray:
    """Points as far out as replicates usually go, then both extremes of each shape parameter."""
    near = 1.5 * np.random.default_rng(0).standard_normal((_NEAR_PROBES, len(frame.centre)))
    slopes = problem.coordinates.jacobian(frame.centre[None], frame.anchor)[0] @ frame.basis
    slopes = slopes[centred.outside_predictors[-_MOST_FAR_ENTRIES:]]
    far = _FAR * slopes / (np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300)
    return np.vstack([near, far, -far]).astype(np.float32)


@sized_jit
def _nearest_pole(centred: Centred, frame: Frame, columns: tuple[Array, ...]) -> Array:
    """The distance, in standard errors, to where a divisor vanishes."""
    graph = centred.graph
    pairs = zip(graph.inputs[1:], columns, strict=True)
    known = {value: x[: graph.shape(value)[0]] if x.ndim else x for value, x in pairs}

    def divisors(v: Array) -> Array:
        values = graph.compute(known | {graph.inputs[0]: centred.theta(v, frame)}, centred.divisors)
        return jnp.concatenate([value.ravel() for value in values])

    zero = jnp.zeros(len(frame.centre))
    return jnp.nanmin(jnp.abs(divisors(zero)) / jnp.linalg.norm(jax.jacfwd(divisors)(zero), axis=1))


@np.errstate(all="ignore")
def precision_needed(problem: Problem, centred: Centred, prepared: Prepared) -> Precision:
    """Whether float32 may take every step, every step but the last, or none."""
    frame = prepared.frame
    v = _probes(problem, centred, frame)
    exact = problem.objective()(frame.centre + v @ frame.basis.T, np.zeros(len(v), int))
    scores = exact.score @ frame.basis
    errors = np.linalg.norm(np.asarray(_scores(centred, prepared, v.T)).T - scores, axis=1)
    curvature = np.linalg.norm(scores, axis=1) / np.linalg.norm(v, axis=1)
    # A probe that meets far steeper slopes than any optimum has has larger errors in step.
    errors /= np.maximum(1, curvature / 2) * np.sqrt(np.clip(curvature, 0.1, 1))
    inside, is_near = np.isfinite(exact.value + curvature), np.arange(len(v)) < _NEAR_PROBES
    near, far = inside & is_near, inside & ~is_near
    typical = np.sqrt(np.sum(errors[near] ** 2) / near.sum())
    error = np.max(errors[far] / _FAR_ALLOWANCE, initial=typical)
    if not error <= _ENOUGH_ALONE:
        return "polish" if error <= _ENOUGH_WITH_POLISH else "double"
    # Probes would miss the large errors far out on a flat side, as of a dispersion, and those in
    # the thin layer where a divisor vanishes, as an extreme-value shape can.
    has_flat_side = (np.vecdot(scores, -v) < _FLAT_SIDE * _FAR**2)[far].any()
    columns = prepared.inputs.columns
    has_pole = centred.divisors and _nearest_pole(centred, frame, columns) < _BEYOND_REACH
    return "polish" if has_flat_side or has_pole else "single"
