"""Expected information as an average over data sets from a user's simulator.

The outer product of the total score is right by definition, but noisy: a data set gives one
reading, however long it is. The terms' own outer products, and minus the Hessian, give a reading
for each row. The first is right if the terms are densities given the rows before them, the second
if the density is smooth. Each is used only where the same draws bear it out.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlik.likelihood.function import Inputs, Likelihood
from jaxlik.likelihood.problem import Problem
from jaxlik.likelihood.response.custom import CustomDraw, custom_draw
from jaxlik.tracing.compiler import jit

_ROWS_DRAWN = 2**21
_GROUPS = 32
_BATCH_CELLS = 2**16
# Differences of more standard errors than this are not put down to chance.
_DISAGREEMENT = 5.0


@partial(jit, static_argnums=(0, 1, 2, 3))
def _group_means(
    likelihood: Likelihood, draw: CustomDraw, steps: int, width: int, point: Array, inputs: Inputs
) -> Array:
    """The three estimates in each group of `steps * width` data sets: (groups, 3, p, p)."""
    theta = likelihood.coordinates.constrain(point, inputs.anchor, jnp)
    weights = jnp.ones(likelihood.n_terms) if inputs.weights is None else inputs.weights
    root = jax.random.key(0, impl=draw.key_impl)

    def estimates(key: Array) -> Array:
        drawn = dict(zip(draw.replaced, draw(key, (theta, inputs.columns)), strict=True))
        columns = tuple(drawn.get(k, column) for k, column in enumerate(inputs.columns))

        def score(x: Array) -> tuple[Array, Array]:
            by_term = jax.jacfwd(likelihood.terms)(x, Inputs(inputs.anchor, columns))
            return weights @ by_term, jnp.sqrt(weights)[:, None] * by_term

        hessian, scores = jax.jacfwd(score, has_aux=True)(point)
        total = scores.sum(axis=0)
        return jnp.stack([jnp.outer(total, total), scores.T @ scores, -hessian])

    def add(sums: Array, step: Array) -> tuple[Array, None]:
        keys = jax.random.split(jax.random.fold_in(root, step), width)
        return sums.at[step // steps].add(jax.vmap(estimates)(keys).mean(axis=0) / steps), None

    zeros = jnp.zeros((_GROUPS, 3, len(point), len(point)))
    return lax.scan(add, zeros, jnp.arange(_GROUPS * steps))[0]


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two estimates, given by group, have the same diagonal within their noise."""
    gap = np.diagonal(first - second, axis1=1, axis2=2)
    noise = gap.std(axis=0, ddof=1) / np.sqrt(_GROUPS)
    rounding = 1e-10 * np.abs(np.diagonal(first[0]))
    return bool((np.abs(gap.mean(axis=0)) <= _DISAGREEMENT * noise + rounding).all())


def _steadiest(groups: np.ndarray, has_terms: bool) -> np.ndarray:
    """The mean of the least variable estimate among those that the draws bear out."""
    total, outer, curvature = np.swapaxes(groups, 0, 1)
    if _agree(outer, curvature):
        sound = [outer, curvature]
    elif has_terms and _agree(total, outer):
        sound = [outer]
    else:
        sound = [curvature if _agree(total, curvature) else total]
    size = np.diagonal(outer.mean(axis=0)) + np.finfo(float).tiny
    return min(sound, key=lambda each: np.max(np.diagonal(each.std(axis=0)) / size)).mean(axis=0)


def simulated_information(problem: Problem, points: np.ndarray, lanes: list[Inputs]) -> np.ndarray:
    """The average at each point, on that lane's inputs, always from the same keys."""
    draw, problem = custom_draw(problem)
    n, p = problem.table.n_rows, points.shape[1]
    per_group = int(np.clip(_ROWS_DRAWN // (n * _GROUPS), 8 if problem.is_total else 1, 2**13))
    width = int(np.clip(_BATCH_CELLS // (n * p), 1, per_group))
    steps = -(-per_group // width)
    result = []
    for point, inputs in zip(points, lanes, strict=True):
        pairs = zip(inputs.columns, problem.table.columns, strict=True)
        inputs = inputs._replace(columns=tuple(np.asarray(new, old.dtype) for new, old in pairs))
        groups = np.asarray(_group_means(problem.likelihood, draw, steps, width, point, inputs))
        with np.errstate(all="ignore"):
            result.append(_steadiest(groups, not problem.is_total))
    return np.array(result)
