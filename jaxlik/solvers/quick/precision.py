"""Measuring whether float32 is fine enough for a model, wherever its replicates may land."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.quick.batch import Prepared
from jaxlik.solvers.quick.centred import Centred, Frame
from jaxlik.solvers.quick.sums import Sums
from jaxlik.tracing.compiler import sized_jit

_NEAR_PROBES = 6
_MOST_FAR_ENTRIES = 8
# In standard errors: where the rare replicate goes, and where none does.
_FAR, _BEYOND_REACH = 4.0, 6.0
# A far probe stands for the worst replicate, and so may have this many times the typical error.
_FAR_ALLOWANCE = 3.0


@sized_jit
def _scores(centred: Centred, prepared: Prepared, v: Array) -> Array:
    lanes, inputs = v.shape[1], prepared.inputs
    own = (inputs.columns[k] for k in centred.varying)
    varying = tuple(jnp.broadcast_to(column, (lanes, *column.shape)) for column in own)
    weights = None
    if centred.blocks > 1 and inputs.weights is None:
        weights = jnp.ones((lanes, next(len(column) for column in inputs.columns if column.ndim)))
    return Sums(centred, prepared.frame, prepared.shared, inputs, varying, weights, lanes).score(v)


def _probes(problem: Problem, centred: Centred, frame: Frame) -> np.ndarray:
    """Points as far out as replicates usually go, then both extremes of each shape parameter."""
    near = 1.5 * np.random.default_rng(0).standard_normal((_NEAR_PROBES, len(frame.centre)))
    slopes = problem.coordinates.jacobian(frame.centre[None], frame.anchor)[0] @ frame.basis
    slopes = slopes[centred.outside_predictors[-_MOST_FAR_ENTRIES:]]
    far = _FAR * slopes / (np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300)
    return np.vstack([near, far, -far]).astype(np.float32)


@np.errstate(all="ignore")
def rounding_error(problem: Problem, centred: Centred, prepared: Prepared) -> float:
    """The typical error of a float32 score, in standard errors."""
    frame = prepared.frame
    v = _probes(problem, centred, frame)
    exact = problem.objective()(frame.centre + v @ frame.basis.T, np.zeros(len(v), int))
    scores = exact.score @ frame.basis
    errors = np.linalg.norm(np.asarray(_scores(centred, prepared, v.T)).T - scores, axis=1)
    curvature = np.linalg.norm(scores, axis=1) / np.linalg.norm(v, axis=1)
    # A probe that meets far steeper slopes than any optimum has has larger errors in step.
    errors /= np.maximum(1, curvature / 2) * np.sqrt(np.clip(curvature, 0.1, 1))
    inside, is_near = np.isfinite(exact.value + curvature), np.arange(len(v)) < _NEAR_PROBES
    typical = np.sqrt(np.sum(errors[inside & is_near] ** 2) / np.sum(inside & is_near))
    return float(np.max(errors[inside & ~is_near] / _FAR_ALLOWANCE, initial=typical))


@sized_jit
def _nearest_pole(centred: Centred, frame: Frame, columns: tuple[Array, ...]) -> Array:
    graph = centred.graph
    pairs = zip(graph.inputs[1:], columns, strict=True)
    known = {value: x[: graph.shape(value)[0]] if x.ndim else x for value, x in pairs}

    def divisors(v: Array) -> Array:
        values = graph.compute(known | {graph.inputs[0]: centred.theta(v, frame)}, centred.divisors)
        return jnp.concatenate([value.ravel() for value in values])

    zero = jnp.zeros(len(frame.centre))
    return jnp.nanmin(jnp.abs(divisors(zero)) / jnp.linalg.norm(jax.jacfwd(divisors)(zero), axis=1))


def may_divide_by_zero(centred: Centred, prepared: Prepared) -> bool:
    """Whether a replicate may land where a divisor vanishes, as an extreme-value shape can.

    Rounding errors are large in a thin layer around such a point, which probes would miss.
    """
    if not centred.divisors:
        return False
    return bool(_nearest_pole(centred, prepared.frame, prepared.inputs.columns) < _BEYOND_REACH)
