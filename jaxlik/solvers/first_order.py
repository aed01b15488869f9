"""L-BFGS and other optax optimisers, run in coordinates that have no units."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxlik.likelihood.objective import FIRST_LANE, Objective
from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.loop import IDLE_GAIN
from jaxlik.solvers.probes import MOST_DENSE, line_search, scale_at, slope_at
from jaxlik.solvers.quadratic import Quadratic, natural_scale
from jaxlik.solvers.trail import Trail
from jaxlik.tracing.compiler import jit, quick_jit

_MEMORY = 20
_SETTLED = 1e-6  # the length of the scaled score
_LBFGS_PATIENCE = 15
_OPTAX_PATIENCE = 200


@cache
def _lbfgs() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """optax's two-loop recursion, which holds no likelihood and so compiles once for each size."""
    import optax

    transformation = optax.scale_by_lbfgs(_MEMORY)
    return quick_jit(transformation.init), jax.jit(transformation.update)


@np.errstate(all="ignore")
def run_lbfgs(
    objective: Objective, trail: Trail, lane: int, max_iter: int, least_gain: float = IDLE_GAIN
) -> None:
    """Extend one lane by L-BFGS, until a run of its steps each gain less than `least_gain`."""
    init, update = _lbfgs()
    point = origin = trail.ends[lane]
    value, score = slope_at(objective, point)
    if not np.isfinite(value + score.sum()):
        return
    trail.add(lane, point, value)
    scale, state, idle = scale_at(objective, point), init(point), 0
    for _ in range(max_iter):
        if idle >= _LBFGS_PATIENCE or np.linalg.norm(score / scale) < _SETTLED:
            return
        descent, state = update(-score / scale, state, (point - origin) * scale)
        found = line_search(objective, point, value, score, -np.asarray(descent) / scale)
        if found is None:
            return
        idle = idle + 1 if found[1] - value < least_gain else 0
        point, value, score = found
        trail.add(lane, point, value)


def _stretch(basis: Any, vector: Any) -> Any:
    return basis @ vector if basis.ndim == 2 else basis * vector


def _basis(objective: Objective, point: np.ndarray) -> np.ndarray:
    """A matrix, or only its diagonal, whose columns are each about one standard error long."""
    if len(point) > MOST_DENSE:
        return 1 / scale_at(objective, point)
    local = objective(point[None], FIRST_LANE)
    local = local._replace(information=np.nan_to_num(local.information, posinf=0, neginf=0))
    model = Quadratic(point[None], local, natural_scale(local, objective.rows))
    vectors, sizes = model.vectors[0], np.where(model.sizes[0] > 1e-10, model.sizes[0], 1.0)
    return (vectors / np.sqrt(sizes)) @ vectors.T / model.scale[0][:, None]


@lru_cache(maxsize=32)
def _optax_step(optimiser: Any, local: Any) -> Callable[..., Any]:
    import optax

    def step(position: Array, state: Any, loss: Array, gradient: Array, frame: Any) -> Any:
        origin, basis, nobs, inputs = frame

        def with_gradient(position: Array) -> tuple[Array, Array]:
            value, score = local.value_and_score(origin + _stretch(basis, position), inputs)
            return -value / nobs, -_stretch(basis.T, score) / nobs

        def loss_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
            loss, gradient = with_gradient(*primals)
            return loss, gradient @ tangents[0]

        loss_at = jax.custom_jvp(lambda position: with_gradient(position)[0])
        loss_at.defjvp(loss_jvp)
        change, state = optax.with_extra_args_support(optimiser).update(
            gradient, state, position, value=loss, grad=gradient, value_fn=loss_at
        )
        return position + change, state

    return jit(step)


@np.errstate(all="ignore")
def run_optax(optimiser: Any, problem: Problem, trail: Trail, lane: int, max_iter: int) -> None:
    """Extend one lane by an optax optimiser, until it stops improving on its best point.

    The optimiser minimises the mean negative log-likelihood, whose curvature at the start is 1.
    """
    objective, origin, nobs = problem.objective(), trail.starts[lane], float(problem.nobs)
    value, score = slope_at(objective, origin)
    if not np.isfinite(value + score.sum()):
        return
    trail.add(lane, origin, value)
    basis = np.sqrt(nobs) * _basis(objective, origin)
    frame = jax.device_put((origin, basis, nobs, problem.inputs))
    step, position = _optax_step(optimiser, objective.local), np.zeros(len(origin))
    state, record, idle = optimiser.init(jax.device_put(position)), value, 0
    for _ in range(max_iter):
        gradient = -_stretch(basis.T, score) / nobs
        if idle >= _OPTAX_PATIENCE or np.linalg.norm(gradient) * np.sqrt(nobs) < _SETTLED:
            break
        position, state = step(position, state, np.float64(-value / nobs), gradient, frame)
        point = origin + _stretch(basis, np.asarray(position))
        value, score = slope_at(objective, point)
        if not np.isfinite(value + score.sum()):
            break
        trail.points[lane].append(point)  # even if it has not moved, as in a warm-up
        trail.values[lane].append(value)
        record, idle = (value, 0) if value > record + 10 * IDLE_GAIN else (record, idle + 1)
    else:
        return
    trail.rewind(lane, int(np.argmax(trail.values[lane])))
