"""Refits whose optima lie far apart, as those of genes do, so that no one centre suits them all.

Lanes that the quick path leaves get damped Newton steps on the device. Only a plain, well-formed
maximum is vouched for; the rest go on to the safeguarded loop, which is several times slower.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlik.engine import Stage, lanes_for
from jaxlik.likelihood.function import Local
from jaxlik.likelihood.objective import PerLane
from jaxlik.solvers.quick.algebra import invert, times, total
from jaxlik.solvers.quick.batch import Outcome
from jaxlik.solvers.refit import Refits, as_solution
from jaxlik.tracing.compiler import one_core_jit

_MOST_TRIALS = 36
_STRAGGLERS = 1 / 8
_CLOSE = 1e-6  # in standard errors; one more step is then taken unchecked
_UNSEEN_GAIN = 1e-4  # rounding in the log-likelihood may hide this much
_PROBE = 1e-4  # in standard errors, which along a drift or a ridge is a long way
_MOST_INFLATION = 1e7


class _Climb(NamedTuple):
    """Where each lane stands, and the `step` to try. Lanes are the last axis.

    Attributes:
        is_probing: The score has vanished, and `step` only tests whether the curvature holds.
    """

    point: Array
    local: Local
    damping: Array
    step: Array
    is_probing: Array
    is_active: Array
    is_vouched: Array
    trials: Array


def _diagonal(matrices: Array) -> Array:
    return jnp.diagonal(matrices).T


def _advance(evaluate: Any, now: _Climb) -> _Climb:
    trial, (value, score, information) = evaluate(now.point + now.step), now.local
    change = _diagonal(trial.information) / _diagonal(information) - 1
    holds = now.is_active & now.is_probing & (jnp.abs(change) < 0.01).all(axis=0)
    is_active = now.is_active & ~now.is_probing

    predicted = total(now.step * (score - 0.5 * times(information, now.step)))
    needed = jnp.where(predicted < _UNSEEN_GAIN, -_UNSEEN_GAIN, 0.1 * predicted)
    is_finite = jnp.isfinite(trial.value + total(trial.score + total(trial.information)))
    accepted = is_active & is_finite & (trial.value - value > needed)
    point = jnp.where(accepted, now.point + now.step, now.point)
    local = Local(*map(partial(jnp.where, accepted), trial, now.local))
    eased = jnp.where(now.damping > 0.1, now.damping / 8, 0)
    damping = jnp.where(accepted, eased, jnp.maximum(4 * now.damping, 0.5))

    curvatures, size = jnp.abs(_diagonal(local.information)), len(point)
    inverse = invert(local.information + jnp.eye(size)[:, :, None] * damping * curvatures)
    step, variances = times(inverse, local.score), _diagonal(inverse)
    is_close = is_active & (damping == 0) & (total(step * local.score) < _CLOSE**2)
    is_active &= ~(is_close & (total(variances * curvatures) > _MOST_INFLATION))
    uneven = np.sqrt(1 + np.arange(size) / size)[:, None]  # so as to follow no ridge
    return _Climb(
        jnp.where(is_close, point + step, point),
        local,
        damping,
        jnp.where(is_close, _PROBE * uneven * jnp.sqrt(variances), step),
        is_close,
        is_active & jnp.isfinite(local.value),
        now.is_vouched | holds,
        now.trials + 1,
    )


@partial(one_core_jit, static_argnums=(0, 1, 2))
def _climb(
    local: Any, structure: Any, axes: tuple[Any, ...], leaves: Any, starts: Array, stragglers: Array
) -> Outcome:
    def one(point: Array, *own: Array) -> Local:
        return local(point, jax.tree.unflatten(structure, own))

    def evaluate(points: Array) -> Local:
        return jax.vmap(one, (1, *axes), -1)(points, *leaves)

    (size, lanes), no = starts.shape, jnp.zeros(starts.shape[1], bool)
    zero = jnp.zeros_like(starts)
    nowhere = Local(jnp.full(lanes, -jnp.inf, float), zero, jnp.zeros((size, size, lanes)))
    last = lax.while_loop(
        lambda now: (now.is_active.sum() > stragglers) & (now.trials < _MOST_TRIALS),
        partial(_advance, evaluate),
        _Climb(starts, nowhere, jnp.zeros(lanes), zero, no, ~no, no, jnp.array(0)),
    )
    information = jnp.moveaxis(last.local.information, -1, 0)
    return Outcome(last.point.T, last.is_vouched, last.local.value, information)


class ScatteredRefits(Refits):
    """`Refits` of one target, with stages of Newton's method before the safeguarded loop."""

    def _newton(self, share: float, arrays: Any, seed_words: Array, indices: np.ndarray) -> Any:
        (target,), ((_, centre),) = self.targets, self._pilots
        assert centre is not None
        inputs = self._inputs(target, drawn := self.drawn(arrays[0], seed_words, indices))
        leaves, structure = jax.tree.flatten(inputs)
        outcome = _climb(
            target.problem.objective(inputs).local,
            structure,
            tuple(0 if isinstance(leaf, PerLane) else None for leaf in leaves),
            [leaf.values if isinstance(leaf, PerLane) else leaf for leaf in leaves],
            np.repeat(centre.point.T, len(indices), axis=1),
            int(share * len(indices)),
        )
        with np.errstate(all="ignore"):
            found = self.summarise([as_solution(target.problem, outcome)], [inputs])
        deferred = ~np.asarray(outcome.vouched) | self.refused(target, drawn, len(indices))
        return {**found, "deferred": deferred}

    def stages(self) -> list[Stage]:
        *quick, careful = super().stages()
        problem = self.targets[0].problem
        if not quick or not (size := problem.coordinates.size):
            return [*quick, careful]
        cells = size * (problem.table.n_rows + size)
        lanes, lane_bytes = lanes_for(16 * cells, most=64), 3 * self._data_bytes + 64 * cells
        runs = (partial(self._newton, share) for share in (_STRAGGLERS, 0.0))
        return [*quick, *(Stage(run, lanes, lane_bytes) for run in runs), careful]
