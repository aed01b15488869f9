"""The variability of the score, measured from the rows or from clusters of them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlik.likelihood.function import Inputs, Likelihood, Local
from jaxlik.likelihood.objective import Objective, PerLane
from jaxlik.likelihood.problem import Problem

_MOST_TANGENT_CELLS = 2**23


class Clusters(NamedTuple):
    """Each row's cluster. Either field may be `PerLane`.

    Attributes:
        codes: Whole numbers from 0, below the number of rows.
        copies: For each code, how many separate clusters it stands for, where a resample is given
            as weights that already count those copies. None means one each.
    """

    codes: Any
    copies: Any = None


def clusters_of(problem: Problem) -> Clusters | None:
    """The clusters that a problem was given."""
    return None if problem.table.clusters is None else Clusters(problem.table.clusters)


def _row_scores(likelihood: Likelihood, point: Array, inputs: Inputs) -> tuple[Array, Array]:
    """The terms' gradients, with shape (free, terms) and zero at weight zero; and the weights."""

    def along(direction: Array) -> Array:
        return jax.jvp(lambda x: likelihood.terms(x, inputs), (point,), (direction,))[1]

    axes, together = jnp.eye(len(point)), max(1, _MOST_TANGENT_CELLS // likelihood.n_terms)
    if together >= len(point):
        scores = jax.vmap(along)(axes)
    else:
        scores = lax.map(along, axes, batch_size=together)
    weights = jnp.ones(likelihood.n_terms) if inputs.weights is None else inputs.weights
    return jnp.where(weights != 0, scores, 0.0), weights.astype(float)


@dataclass(frozen=True)
class _RowProducts:
    likelihood: Likelihood

    def in_forward_mode(self) -> "_RowProducts":
        return self

    def __call__(self, point: Array, inputs: Inputs) -> Local:
        scores, weights = _row_scores(self.likelihood, point, inputs)
        return Local(jnp.zeros(()), scores @ weights, (scores * weights) @ scores.T)


@dataclass(frozen=True)
class _ClusterProducts:
    likelihood: Likelihood
    n_codes: int

    def __call__(self, point: Array, given: tuple[Inputs, Clusters]) -> Local:
        inputs, (codes, copies) = given
        scores, weights = _row_scores(self.likelihood, point, inputs)
        sums = jax.ops.segment_sum((scores * weights).T, codes, self.n_codes)
        is_present = jax.ops.segment_sum(weights, codes, self.n_codes) > 0
        copies = jnp.where(is_present, 1.0 if copies is None else copies, 0.0)
        count = copies.sum()
        products = (sums.T / jnp.where(copies > 0, copies, 1.0)) @ sums
        factor = jnp.where(count > 1, count / (count - 1), jnp.nan)
        return Local(jnp.zeros(()), sums.sum(axis=0), factor * products)


def _array(leaf: Any) -> np.ndarray:
    return leaf.values if isinstance(leaf, PerLane) else leaf


def score_products(
    problem: Problem,
    points: np.ndarray,
    inputs: Inputs | None = None,
    clusters: Clusters | None = None,
) -> np.ndarray:
    """The sum of the scores' outer products in each lane, in free coordinates.

    The sum is over rows, or over `clusters` and then times G / (G - 1).
    """
    given: Any = problem.inputs if inputs is None else inputs
    if clusters is None:
        local = problem.summed(_RowProducts)
    else:
        n_codes = problem.table.n_rows  # a fixed number, so that other labels compile nothing
        if clusters.copies is not None:
            n_codes = _array(clusters.copies).shape[-1]
        local, given = _ClusterProducts(problem.likelihood, n_codes), (given, clusters)
    objective = Objective(local, given, problem.table.n_rows)
    return objective(points, np.arange(len(points))).information


def select(inputs: Any, lanes: np.ndarray) -> Any:
    """A pytree such as `Inputs`, with its `PerLane` leaves cut down to some lanes."""

    def cut(leaf: Any) -> Any:
        return (
            replace(leaf, values=np.asarray(leaf.values)[lanes])
            if isinstance(leaf, PerLane)
            else leaf
        )

    return jax.tree.map(cut, inputs)
