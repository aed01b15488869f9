"""The likelihood ratio of a fit and its null, on rearranged or on simulated data."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxlik import engine
from jaxlik.errors import InputError
from jaxlik.fit import Fit
from jaxlik.inference.covariance import require_trust
from jaxlik.inference.fixed_values import FixedValues
from jaxlik.inputs.layout import Path
from jaxlik.inputs.source import column_name
from jaxlik.inputs.table import Table
from jaxlik.likelihood.problem import Problem
from jaxlik.likelihood.response import has_expectation, simulator
from jaxlik.likelihood.response.custom import widen
from jaxlik.likelihood.response.simulation import unweighted
from jaxlik.resampling.significance.arrangements import masked
from jaxlik.resampling.significance.comparison import Comparison
from jaxlik.resampling.significance.data_sets import DataSets
from jaxlik.resampling.significance.design import Design
from jaxlik.resampling.significance.invariance import is_unchanged
from jaxlik.resampling.significance.result import ResamplingTest
from jaxlik.resampling.significance.selection import counterparts
from jaxlik.solvers.refit import Drawn, Draws

_NOT_EXCHANGEABLE = (
    "The null model's likelihood changes with the arrangement too. The p-value holds only if, "
    "under the null, every arrangement is equally likely, as for a randomised treatment. Where the "
    "column is related to other covariates, use fit.test(null, 'signflip') or jl.bootstrap_test."
)


def _apart(path: Path) -> Path:
    """A name for the null model's column that none of the larger model's has."""
    return (None, *path)


def _renamed(problem: Problem) -> Problem:
    table = problem.table
    return replace(problem, table=replace(table, paths=tuple(map(_apart, table.paths))))


def _require_poolable(table: Table) -> None:
    pairs = zip(table.paths, table.columns, strict=True)
    kinds = Counter((path[1:], column.dtype) for path, column in pairs if column.ndim)
    if set(kinds.values()) != {len(table.sizes)}:
        raise InputError(
            "The samples are pooled, so loglik must read the same columns of each, and a column "
            "must hold floats in all samples or integers in all."
        )


def permute_ratio(fit: Fit, null: Any, design: Design, options: engine.Options) -> ResamplingTest:
    """Refit both models to each arrangement of the data."""
    require_trust(fit.cov_type, "A likelihood ratio", "Use fit.test(null, 'signflip').")
    models = Comparison.of(fit, null)
    full = unweighted(models.full.problem, "A permutation test")
    smaller = models.null.problem
    is_shared = smaller.table is models.full.problem.table
    smaller = (
        replace(smaller, reading=full.reading, table=full.table)
        if is_shared
        else unweighted(smaller)
    )
    models, table = models.on(full, smaller), full.table
    if table.source.is_samples:
        _require_poolable(table)
        return models.run("Permutation", design.arrange(table, "loglik"), design.count, options)
    cells = design.cells(table, "loglik")
    columns, theirs = masked(table, cells), counterparts(cells, table, smaller.table)
    if not theirs or (design.flip is None and is_unchanged(smaller, theirs)):
        arrangements = design.moving(table, columns)
        return models.with_fixed_null().run("Permutation", arrangements, design.count, options)
    if not is_shared:  # one name may stand for different matrices in the two models
        columns |= {_apart(path): each for path, each in masked(smaller.table, theirs).items()}
        models = models.on(models.full.problem, _renamed(smaller))
    notes = (_NOT_EXCHANGEABLE,) if design.strata is None else ()
    return models.run("Permutation", design.moving(table, columns), design.count, options, notes)


@dataclass(frozen=True)
class _Simulate:
    """Draws with a simulator, and gives the columns at these paths of its own, as these types."""

    draw: Any
    key_impl: str
    columns: tuple[tuple[Path, np.dtype], ...]

    def __call__(self, arrays: Any, seed_words: Array, index: Array) -> Drawn:
        drawn = self.draw.by_path(engine.replicate_key(seed_words, index, self.key_impl), arrays)
        return tuple(drawn[path].astype(dtype) for path, dtype in self.columns), None


def _sources(drawn: Collection[Path], smaller: Table, table: Table) -> dict[Path, Path]:
    """For each of the larger model's columns that is simulated, the null model's name for it."""
    only_theirs = [
        (path, column)
        for path, column in zip(smaller.paths, smaller.columns, strict=True)
        if path in drawn and path not in table.paths
    ]
    sources = {path: path for path in table.paths if path in drawn}
    for theirs, observed in only_theirs:
        pairs = zip(table.paths, table.columns, strict=True)
        if not (same := [path for path, column in pairs if np.array_equal(column, observed)]):
            raise InputError(
                f"The null model simulates {column_name(theirs)}, which the larger model does not "
                "read. Fit both models to the same data, with the same response."
            )
        sources.update(dict.fromkeys(same, theirs))
    return sources


def simulate_ratio(fit: Fit, null: Any, count: int, options: engine.Options) -> ResamplingTest:
    """Refit both models to data sets drawn from the fitted null model."""
    require_trust(fit.cov_type, "The bootstrap test", "Use fit.test(null, 'signflip').")
    if isinstance(null, Fit) and not has_expectation(null._problem):
        as_values = fit._null(null)  # then the larger model's own declaration serves
        null = as_values if isinstance(as_values, FixedValues) else null
    models = Comparison.of(fit, null)
    made = simulator(models.null.problem, models.under_null.point[0])
    key = engine.replicate_key(np.zeros(2, np.uint32), 0, made.key_impl)
    drawn = jax.eval_shape(made.draw.by_path, key, made.arrays)
    full = unweighted(models.full.problem)
    sources = _sources(drawn, made.problem.table, full.table)
    full = widen(full, {path: drawn[source].dtype for path, source in sources.items()})
    smaller = _renamed(made.problem)
    sources |= {_apart(path): path for path in made.problem.table.paths if path in drawn}
    tables = (full.table, smaller.table)
    types = {p: x.dtype for t in tables for p, x in zip(t.paths, t.columns, strict=True)}
    draw = _Simulate(made.draw, made.key_impl, tuple((s, types[p]) for p, s in sources.items()))
    data_sets = DataSets(
        full.table, Draws(draw, made.arrays, tuple(sources)), "data sets from the null", made.digest
    )
    return models.on(full, smaller).centred().run("Bootstrap", data_sets, count, options)
