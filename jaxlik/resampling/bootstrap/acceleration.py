"""BCa's acceleration: a sixth of the skewness of the estimate's linear approximation."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxlik import engine
from jaxlik.resampling.bootstrap.design import Design
from jaxlik.resampling.bootstrap.ragged import SelectionJob
from jaxlik.resampling.bootstrap.resamples import Selection
from jaxlik.resampling.bootstrap.schemes import Groups

MOST_EXACT_UNITS = 2000
GROUPS = 500
_LEAST_GROUPS_A_STRATUM = 4


def sums(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The sum of the rows of `values` that have each code."""
    return np.column_stack([np.bincount(codes, column) for column in values.T])


@np.errstate(all="ignore")
def from_influence(
    influence: np.ndarray, strata: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """The acceleration of each column, from each unit's effect on it. NaN where there is none."""
    weights = np.ones(len(strata)) if weights is None else weights
    means = sums(strata, weights[:, None] * influence) / np.bincount(strata, weights)[:, None]
    centred = influence - means[strata]
    scaled = centred / np.abs(centred).max(axis=0)
    squares = scaled * scaled
    return weights @ (squares * scaled) / (6 * (weights @ squares) ** 1.5)


def units_of(design: Design) -> tuple[np.ndarray, np.ndarray]:
    """The unit of each row, and the stratum of each unit. Here a block is a unit too."""
    strata = design.strata
    if design.clusters is not None:
        return design.clusters.codes, strata.codes
    if design.length is None:
        return np.arange(len(strata.codes)), strata.codes
    counts = strata.sizes // round(design.length)
    own = strata.ranks * counts[strata.codes].astype(int) // strata.sizes[strata.codes]
    return (np.cumsum(counts) - counts)[strata.codes] + own, np.repeat(range(len(counts)), counts)


def _grouped(strata: np.ndarray) -> np.ndarray:
    """Deal units at random into about `GROUPS` groups within strata. Small strata stay exact."""
    sizes = np.bincount(strata)
    caps = np.arange(1, GROUPS + 1)
    cap = caps[np.minimum(sizes, caps[:, None]).sum(axis=1) <= GROUPS].max(initial=1)
    counts, shuffle = np.minimum(sizes, cap), np.random.default_rng(0).permutation(len(strata))
    ranks = np.empty(len(strata), int)
    ranks[shuffle] = Groups.of(strata[shuffle]).ranks
    return (np.cumsum(counts) - counts)[strata] + ranks % counts[strata]


def jackknife_values(job: engine.Job, count: int, progress: bool | None) -> np.ndarray:
    """The "values" of a job that draws nothing."""
    options = engine.Options(0, progress)
    return engine.run(job, count, options, label="jackknife samples").outputs["values"]


@np.errstate(all="ignore")
def from_jackknife(
    design: Design,
    estimate: np.ndarray,
    apply: Callable[[Selection], Mapping[str, np.ndarray]],
    progress: bool | None,
    by_single_rows: Callable[[], np.ndarray] | None = None,
) -> np.ndarray:
    """The acceleration from leaving out each unit, or each random group where units are many.

    `by_single_rows` is a quicker way than `apply` to the values with each row left out in turn.
    """
    table, (units, strata) = design.table, units_of(design)
    samples = np.repeat(np.arange(len(table.sizes)), table.sizes)
    groups = np.arange(len(strata))
    if len(strata) > MOST_EXACT_UNITS:
        if _LEAST_GROUPS_A_STRATUM * (strata.max() + 1) > GROUPS:
            strata = samples[Groups.of(units).firsts]
        groups = _grouped(strata)
    members = Groups.of(groups)
    strata, shares = (
        strata[members.firsts],
        members.sizes / np.bincount(strata)[strata[members.firsts]],
    )
    by_row, removable = groups[units].astype(np.int32), np.flatnonzero(shares < 1)
    if not len(removable):
        return np.full(len(estimate), np.nan)

    removed = np.zeros((len(shares), len(table.sizes)), int)
    np.add.at(removed, (by_row, samples), 1)

    def compute(_: Any, indices: np.ndarray) -> Mapping[str, np.ndarray]:
        kept = by_row != removable[indices, None]
        rows = np.broadcast_to(np.arange(table.n_rows, dtype=np.int32), kept.shape)[kept]
        sizes = np.array(table.sizes) - removed[removable[indices]]
        return apply(Selection(rows, sizes, None if design.clusters is None else units[rows]))

    if by_single_rows and np.array_equal(by_row, removable):
        values = by_single_rows()
    else:
        values = jackknife_values(SelectionJob(design, compute), len(removable), progress)
    effects = np.zeros((len(shares), len(estimate)))
    effects[removable] = (estimate - values) * (1 - shares[removable, None])
    effects -= shares[:, None] * sums(strata, effects)[strata]
    is_rounding = np.abs(effects).max(axis=0) <= 1e-15 * np.abs(estimate)
    return np.where(is_rounding, np.nan, from_influence(effects, strata))
