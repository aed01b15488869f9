"""The variability of the score, measured from the rows or from clusters of them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlik.likelihood.function import Inputs, Likelihood, Local, OuterProduct
from jaxlik.likelihood.objective import Objective, PerLane
from jaxlik.likelihood.problem import Problem

_MOST_TANGENT_CELLS = 2**23


class Clusters(NamedTuple):
    """Each row's cluster. Either field may be `PerLane`.

    Attributes:
        codes: Whole numbers from 0.
        copies: For each code, how many separate clusters it stands for, where a resample is given
            as weights that already count those copies. None means one each.
    """

    codes: Any
    copies: Any = None


def clusters_of(problem: Problem) -> Clusters | None:
    """The clusters that a problem was given."""
    return None if problem.table.clusters is None else Clusters(problem.table.clusters)


@dataclass(frozen=True)
class _ClusterProducts:
    likelihood: Likelihood
    n_codes: int

    def __call__(self, point: Array, given: tuple[Inputs, Clusters]) -> Local:
        inputs, (codes, copies) = given
        weights = jnp.ones(len(codes)) if inputs.weights is None else inputs.weights

        def totals(x: Array) -> Array:
            terms = jnp.where(weights != 0, weights * self.likelihood.terms(x, inputs), 0.0)
            return jax.ops.segment_sum(terms, codes, self.n_codes)

        def along(direction: Array) -> Array:
            return jax.jvp(totals, (point,), (direction,))[1]

        together = min(len(point), max(1, _MOST_TANGENT_CELLS // len(codes)))
        sums = lax.map(along, jnp.eye(len(point)), batch_size=together).T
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
        local = problem.summed(OuterProduct)
    else:
        # Rounding up lets other labels share the compiled code.
        n_codes = 1 << int(np.max(_array(clusters.codes))).bit_length()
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
