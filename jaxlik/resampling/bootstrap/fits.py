"""The bootstrap of a fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
from jax import Array

from jaxlik import engine
from jaxlik.errors import InputError
from jaxlik.fit import Fit
from jaxlik.inference import delta
from jaxlik.inference.covariance import free_covariance, require_trust
from jaxlik.inference.derived import Derived
from jaxlik.inference.scores import Clusters
from jaxlik.likelihood.dependence import Dependence, dependence
from jaxlik.likelihood.function import Inputs
from jaxlik.likelihood.objective import PerLane
from jaxlik.likelihood.problem import Problem
from jaxlik.likelihood.response import Simulator, simulator
from jaxlik.resampling.bootstrap import audit
from jaxlik.resampling.bootstrap.acceleration import from_influence, from_jackknife, sums, units_of
from jaxlik.resampling.bootstrap.design import Design, Request, require_whole
from jaxlik.resampling.bootstrap.ragged import Batch, SelectionJob, batches, merged
from jaxlik.resampling.bootstrap.resamples import (
    Counted,
    Gathered,
    Selection,
    arrays_of,
    cluster_rows,
    drawn_units,
    sample_of,
)
from jaxlik.resampling.results import value_codes
from jaxlik.solvers.refit import Drawn, Draws, Refits, Target
from jaxlik.solvers.status import CONVERGED, is_converged
from jaxlik.solvers.verdict import Solution
from jaxlik.tracing.graph import digest_of

_MOST_INFLUENCE_CELLS = 2**22


@dataclass(frozen=True)
class _Simulated:
    draw: Any
    key_impl: str

    def __call__(self, arrays: Any, seed_words: Array, index: Array) -> Drawn:
        return tuple(
            self.draw(engine.replicate_key(seed_words, index, self.key_impl), arrays)
        ), None


class _Job(Refits):
    def __init__(
        self, fitted: "FitSubject", draws: Draws, problem: Problem, with_errors: bool
    ) -> None:
        needs_rows = with_errors and fitted.cov_type != "hessian"
        super().__init__(
            draws,
            [Target(problem, fitted.starts, fitted.solution)],
            partial(fitted.summarise, problem, with_errors, None),
            wanted="information" if with_errors else "estimates",
            with_data=needs_rows,
        )
        self.fingerprint = partial(fitted.fingerprint, with_errors)


@dataclass(frozen=True, eq=False)
class FitSubject:
    """A converged fit, and how its data are resampled.

    Attributes:
        solution: One lane.
        starts: The fit's starts, in free coordinates.
        of: The quantities wanted, or None for the parameters.
        is_counted: Whether a resample can be given as weights on the rows.
    """

    problem: Problem
    solution: Solution
    starts: np.ndarray
    cov_type: str
    of: Derived | None
    design: Design
    is_counted: bool

    noun: ClassVar[str] = "a fit"
    advice: ClassVar[str] = "The model may have too many parameters for these data."
    precision: ClassVar[float] = 2e-4

    @classmethod
    def prepared(cls, fit: Fit, of: Derived | None, request: Request) -> "FitSubject":
        problem, solution, cov_type = fit._problem, fit._solution, fit.cov_type
        point, kind = solution.point[0], request.kind
        if kind == "parametric":
            require_trust(cov_type, "kind='parametric'", "Resample cases instead.")
        if kind == "bayesian":
            problem.require_terms("kind='bayesian'")
        link = dependence(problem, point)
        moves_rows = kind not in ("parametric", "bayesian")
        if link is Dependence.ORDERED and moves_rows:
            _check_order(problem, kind)
        is_plain = all(x is None for x in (kind, request.cluster, request.strata))
        if link is Dependence.SYMMETRIC and is_plain and problem.table.clusters is None:
            audit.refuse_grouped_rows(problem.reading, problem.table, partial(problem.terms, point))
        is_counted = link is Dependence.NONE or kind == "bayesian"
        if (
            problem.table.weights is not None
            and moves_rows
            and (request.in_blocks or not is_counted)
        ):
            problem = _written_out(problem, solution)
        design = Design.of(problem.table, request)
        if not is_counted:
            design = audit.with_labels(design, problem.reading, partial(problem.terms, point))
        if problem.table.clusters is not None and design.clusters is not None:
            problem = replace(problem, table=replace(problem.table, clusters=design.clusters.codes))
        return cls(problem, solution, fit._search.starts, cov_type, of, design, is_counted)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.problem if self.of is None else self.of).names

    @cached_property
    def estimate(self) -> np.ndarray:
        if self.of is None:
            return delta.attained(self.problem, self.solution, None)[0]
        return delta.estimates(self.solution, self.of)[0]

    @cached_property
    def _simulator(self) -> Simulator:
        return simulator(self.problem, self.solution.point[0])

    def _copies(self, inputs: Inputs) -> Clusters | None:
        """The fit's clusters, with how often each was drawn where weights say that."""
        clusters, usual = self.design.clusters, self.problem.table.weights
        if self.problem.table.clusters is None or clusters is None or not self.is_counted:
            return None
        copies = inputs.weights.values[:, clusters.firsts]
        return Clusters(
            clusters.codes, PerLane(copies / (1 if usual is None else usual[clusters.firsts]))
        )

    def summarise(
        self,
        problem: Problem,
        with_errors: bool,
        clusters: Clusters | None,
        solutions: Sequence[Solution],
        inputs: Sequence[Inputs],
    ) -> dict[str, np.ndarray]:
        """A batch's "values" and "status", and its "errors" if they are wanted."""
        (solution,) = solutions
        values, status = delta.attained(problem, solution, self.of), solution.status
        if self.of is not None:
            status = np.where(is_converged(status), np.maximum(status, value_codes(values)), status)
        outputs = {"values": values, "status": status.astype(CONVERGED.dtype)}
        if with_errors:
            own = inputs[0] if inputs else None
            clusters = clusters or (None if own is None else self._copies(own))
            free = free_covariance(problem, solution, self.cov_type, own, clusters)
            outputs["errors"] = delta.standard_errors(problem, solution, free, self.of)
        return outputs

    def _on_batch(self, batch: Batch, with_errors: bool) -> Mapping[str, np.ndarray]:
        usual, paths = self.problem, tuple((k,) for k in range(len(batch.columns)))
        columns = tuple(column[0] for column in batch.columns)
        table = replace(usual.table, paths=paths, columns=columns, sizes=batch.sizes)
        problem = replace(usual, reading=replace(usual.reading, graph=batch.graph), table=table)
        clusters = None if table.clusters is None else Clusters(PerLane(batch.places))
        draws = Draws(Counted(None), (), paths)
        summarise = partial(self.summarise, problem, with_errors, clusters)
        refits = Refits(draws, [Target(problem, self.starts, self.solution)], summarise)
        return refits.carefully((batch.columns, None), len(batch.lanes))

    def _on_selection(
        self, selection: Selection, with_errors: bool = False, pad: bool = True
    ) -> dict[str, np.ndarray]:
        each = batches(self.problem.reading, self.design, selection, pad=pad)
        return merged([(batch.lanes, self._on_batch(batch, with_errors)) for batch in each])

    def _ragged(self, with_errors: bool, seed_words: Any, indices: np.ndarray) -> Any:
        drawn = drawn_units(self.design, seed_words, indices)
        return self._on_selection(cluster_rows(self.design, drawn), with_errors)

    def fingerprint(self, with_errors: bool) -> dict[str, str]:
        """Identify the run. What a solver has computed is rounded, since its last bits may vary."""
        problem, coordinates = self.problem, self.problem.coordinates
        computed = [f"{x:.6g}" for x in (*self.starts.ravel(), self.solution.value[0])]
        fixed = coordinates.fixed, problem.anchor[list(coordinates.fixed)].tolist()
        model = [problem.reading.graph.digest, coordinates.constraints, fixed, computed]
        if self.design.kind == "parametric":
            is_custom = problem.declared.simulator is not None
            model.append(self._simulator.draw.traits if is_custom else problem.declared.domains)
        wanted = digest_of(self.of and self.of.graph.digest, with_errors and self.cov_type)
        return {**self.design.fingerprint(), "model": digest_of(*model), "quantities": wanted}

    def _job(self, with_errors: bool) -> engine.Job:
        design, problem = self.design, self.problem
        if design.kind == "parametric":
            made = self._simulator
            paths = tuple(made.problem.table.paths[k] for k in made.replaced)
            draws = Draws(_Simulated(made.draw, made.key_impl), made.arrays, paths)
            return _Job(self, draws, made.problem, with_errors)
        if self.is_counted:
            draws = Draws(Counted(design.drawing[0]), arrays_of(design), exposure=design.exposure)
        elif not design.is_ragged:
            draws = Draws(Gathered.of(design), arrays_of(design, True), design.table.paths)
        elif with_errors and self.cov_type == "expected":
            raise InputError(
                "A studentized interval cannot use cov_type='expected' on resamples that differ "
                "in size. Fit again with another cov_type."
            )
        else:
            identity = partial(self.fingerprint, with_errors)
            return SelectionJob(design, partial(self._ragged, with_errors), identity)
        return _Job(self, draws, problem, with_errors)

    def run(
        self, count: int, options: engine.Options, with_errors: bool = False
    ) -> engine.Replicates:
        """The outputs of `summarise` for every replicate."""
        return engine.run(self._job(with_errors), count, options, label="refits")

    def errors(self, count: int, options: engine.Options) -> np.ndarray:
        """Each replicate's standard errors, of the fit's own kind."""
        return self.run(count, options, with_errors=True).outputs["errors"]

    def own_error(self, bootstrap_se: np.ndarray) -> np.ndarray:
        """The estimate's standard error, of the kind that `errors` gives."""
        free = free_covariance(self.problem, self.solution, self.cov_type)
        return delta.standard_errors(self.problem, self.solution, free, self.of)[0]

    @np.errstate(all="ignore")
    def _from_scores(self) -> np.ndarray:
        problem, solution, design = self.problem, self.solution, self.design
        free = free_covariance(problem, solution, "hessian")
        if self.of is None:
            slopes = problem.coordinates.jacobian(solution.point, problem.anchor)[0]
            slopes = np.where(solution.concerned[0, :, None], np.nan, slopes)
        else:
            slopes = delta.gradients(problem, solution, free, self.of)[0]
        scores, (units, strata) = problem.row_scores(solution.point[0]), units_of(design)
        weights = problem.table.weights
        if design.clusters is not None or design.length is not None:
            scores, weights = (
                sums(units, scores if weights is None else weights[:, None] * scores),
                None,
            )
        pieces = -(-len(slopes) * len(scores) // _MOST_INFLUENCE_CELLS)
        parts = np.array_split(slopes @ free[0], min(pieces, len(slopes)))
        return np.concatenate([from_influence(scores @ part.T, strata, weights) for part in parts])

    def acceleration(self, progress: bool | None) -> np.ndarray:
        """BCa's acceleration, or NaN if it needs refits of other sizes that cannot be had."""
        unknown = np.full(len(self.estimate), np.nan)
        if not self.problem.coordinates.size:
            return unknown
        if self.is_counted:
            return self._from_scores()
        if self.problem.table.weights is not None:
            return unknown
        pad = self.design.is_ragged or len(self.design.strata.sizes) > 2
        try:
            return from_jackknife(
                self.design, self.estimate, partial(self._on_selection, pad=pad), progress
            )
        except InputError:
            return unknown

    def sample(self, seed_words: Any, index: int) -> Any:
        if self.design.kind != "parametric":
            return sample_of(self.design, seed_words, index)
        made = self._simulator
        return made.data(engine.replicate_key(seed_words, index, made.key_impl))


def _check_order(problem: Problem, kind: str | None) -> None:
    """Refuse to move the rows of a likelihood that depends on their order, unless told how."""
    audit.refuse_outside_rows(
        problem.reading, audit.holds_rows(problem.reading, problem.table.sizes)
    )
    if kind is None:
        raise InputError(
            "In this likelihood the order of the rows matters, as in a time series, and "
            "resampling cases would destroy it. Choose kind='block' or kind='stationary', or "
            "kind='parametric' with a simulator. For whole series, give kind='cases' and cluster."
        )


def _written_out(problem: Problem, solution: Solution) -> Problem:
    """The problem with each row repeated as often as its weight says."""
    require_whole(problem.table, "Resampling blocks, or rows that affect each other,")
    written = problem.written_out()
    if not np.isclose(written.terms(solution.point[0]).sum(), solution.value[0], rtol=1e-9):
        raise InputError(
            "In this likelihood rows affect each other, as through a mean, in a way that ignores "
            "their weights. So the fit is not that of the repeated rows, and resampling them "
            "would describe another estimate. Repeat the rows, and fit without weights."
        )
    return written
