"""BFGS on scores alone, for a batch in whitened coordinates. Lanes are the last axis."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlik.solvers.quick.algebra import times, total, trace

_MOST_STEPS = 24


class Iterate(NamedTuple):
    """Where each lane stands.

    Attributes:
        inverse: The estimated inverse information, and `step` its product with `score`.
        reach: The share of `step` to try next.
    """

    v: Array
    score: Array
    inverse: Array
    step: Array
    reach: Array
    active: Array
    done: Array
    trials: Array


def is_tame(inverse: Array) -> Array:
    """Whether no direction has lost most of its information, as it does under separation."""
    return trace(inverse) < 2 * len(inverse) + 30


def converge(
    score_at: Callable[[Array], Array],
    score: Array,
    inverse: Array,
    tolerance: float,
    stragglers: Array,
) -> tuple[Array, Array, Array]:
    """Climb from v = 0. Gives each lane's v, its inverse information, and whether it got there.

    Args:
        score_at: The scores at a v for each lane.
        score: The scores at zero.
        inverse: The inverse information at zero, or an estimate of it.
        tolerance: The estimated distance, in standard errors, from which the last step is taken
            unchecked. It is tightened for lanes that converge slowly.
        stragglers: Give up once only this many lanes are left. No other result depends on it.
    """

    def advance(now: Iterate) -> Iterate:
        move = jnp.where(now.active, now.reach * now.step, 0)
        new_score = score_at(now.v + move)
        change = now.score - new_score
        slope, curvature = total(now.score * move), total(change * move)
        # Far past the top, or outside the support, the secant says little: try a shorter step.
        accepted = now.active & (curvature < 4 * slope)
        old_step = times(now.inverse, new_score)
        mapped = now.step - old_step
        # Over a very short step, the change in the score may be mostly rounding.
        learns = accepted & (slope > (10 * tolerance) ** 2)
        weight = jnp.where(learns, 1 / curvature, 0)
        half = weight * (0.5 * (1 + weight * total(change * mapped)) * move - mapped)
        half = jnp.where(learns, half, 0)
        inverse = now.inverse + half[:, None] * move + move[:, None] * half
        score = jnp.where(accepted, new_score, now.score)
        step = old_step + half * total(move * score) + move * total(half * score)
        step = jnp.where(accepted, step, now.step)
        squared = total(step * score)
        is_quick = squared < 0.02 * slope
        is_close = squared < jnp.where(is_quick, tolerance, 0.3 * tolerance) ** 2
        # Upward curvature may mean several maxima, among which only the safeguarded loop chooses.
        is_sound = ~(curvature <= 0) & (squared >= 0) & is_tame(inverse)
        return Iterate(
            jnp.where(accepted, now.v + move, now.v),
            score,
            inverse,
            step,
            jnp.where(accepted, 1, 0.3 * now.reach),
            now.active & is_sound & ~is_close,
            now.done | (now.active & is_sound & is_close),
            now.trials + 1,
        )

    step = times(inverse, score)
    squared = total(step * score)
    is_sound = is_tame(inverse) & jnp.isfinite(squared)
    is_close = squared < (0.3 * tolerance) ** 2
    first = Iterate(
        jnp.zeros_like(score),
        score,
        inverse,
        step,
        jnp.ones_like(squared),
        is_sound & ~is_close,
        is_sound & is_close,
        jnp.array(0),
    )
    last = lax.while_loop(
        lambda now: (now.active.sum() > stragglers) & (now.trials < _MOST_STEPS), advance, first
    )
    return last.v + jnp.where(last.done, last.step, 0), last.inverse, last.done
