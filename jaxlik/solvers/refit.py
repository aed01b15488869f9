"""Fitting a model to each of many data sets, as stages for the replicate engine.

The first stage tries the quick path and abandons its slowest few lanes, the second gives those
their time, and the last hands whatever remains to the safeguarded loop.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxlik.engine import Stage, lanes_for
from jaxlik.inputs.layout import Path
from jaxlik.likelihood.function import Inputs
from jaxlik.likelihood.objective import PerLane
from jaxlik.likelihood.problem import Problem
from jaxlik.likelihood.refusal import faulty, refused
from jaxlik.solvers.quick.batch import Outcome, Prepared, Quick, Wanted
from jaxlik.solvers.quick.planning import plan
from jaxlik.solvers.solve import solve
from jaxlik.solvers.starts import best_of
from jaxlik.solvers.status import CONVERGED, FAILED, UNIDENTIFIED
from jaxlik.solvers.verdict import Solution, is_unbounded
from jaxlik.tracing.compiler import jit, one_core_jit

_PILOTS = 8
_PILOT_ROWS = 2400  # small samples get more pilots, since they are the ones with several maxima
_STRAGGLERS = 1 / 12
_CAREFUL_LANES = 512
_DRAWN_TOGETHER = 32

Drawn = tuple[tuple[Any, ...], Any]  # the columns that vary, and the weights or None
Summarise = Callable[[Sequence[Solution], Sequence[Inputs]], Mapping[str, np.ndarray]]


@dataclass(frozen=True, eq=False)
class Draws:
    """A recipe for data set i, as changes to a problem's own data.

    Attributes:
        draw: A hashable JAX function `draw(arrays, seed_words, index)`. It gives a column for each
            of `paths`, and weights for the rows or None.
        exposure: Given only with weights. From each row's leverage, it gives that of the unit with
            which the row is drawn.
        limit: The number of data sets, if there are only so many.
    """

    draw: Callable[[Any, Array, Array], Drawn]
    arrays: Any
    paths: tuple[Path, ...] = ()
    exposure: Callable[[np.ndarray], np.ndarray] | None = None
    limit: int | None = None


@dataclass(frozen=True, eq=False)
class Target:
    """A model to fit to each data set.

    Attributes:
        problem: Gives the likelihood, and whatever part of the data does not vary.
        starts: Points, shape (starts, free), from which a fit of its own would search. Or a
            function from a batch's `Inputs` and its size to points of shape (lanes, starts, free).
        centre: A one-lane solution that the refits lie around, as a bootstrap's do. Without it, a
            few pilot data sets find one, which is used only if it leads to the same optima.
        needs_start: Whether a fit of its own would begin at `starts`, and so refuse a data set
            that is impossible there.
    """

    problem: Problem
    starts: np.ndarray | Callable[[Inputs, int], np.ndarray]
    centre: Solution | None = None
    needs_start: bool = False


def _draw(draw: Any, arrays: Any, seed_words: Array, indices: Array) -> Drawn:
    return jax.vmap(draw, (None, None, 0))(arrays, seed_words, indices)


_draw_only = jit(_draw, static_argnums=0)


@partial(one_core_jit, static_argnums=(0, 1, 2, 3, 4))
def _draw_and_refit(
    draw: Any,
    quicks: tuple[Quick, ...],
    picks: tuple[tuple[int, ...], ...],
    screens: bool,
    with_data: bool,
    arrays: tuple[Any, tuple[Prepared, ...]],
    seed_words: Array,
    indices: Array,
    stragglers: Array,
) -> tuple[list[Outcome], Drawn | None]:
    columns, weights = drawn = _draw(draw, arrays[0], seed_words, indices)
    outcomes = []
    for quick, prepared, pick in zip(quicks, arrays[1], picks, strict=True):
        own = dict(zip(quick.centred.varying, (columns[k] for k in pick), strict=True))
        outcome = quick(prepared, tuple(own.values()), weights, len(indices), stragglers)
        if screens and (own or weights is not None):
            usual = list(enumerate(prepared.inputs.columns))
            inputs = Inputs(
                prepared.inputs.anchor, tuple(own.get(*each) for each in usual), weights
            )
            axes = Inputs(None, tuple(0 if k in own else None for k, _ in usual), 0)
            is_faulty = faulty(quick.centred.likelihood, axes, inputs, None)
            outcome = outcome._replace(vouched=outcome.vouched & ~is_faulty)
        outcomes.append(outcome)
    return outcomes, drawn if with_data else None


def as_solution(problem: Problem, outcome: Outcome) -> Solution:
    """Every lane as converged; those not vouched for are replaced at a later stage."""
    point = np.asarray(outcome.point)
    theta, lanes = problem.theta(point), len(point)
    value = np.full(lanes, np.nan) if outcome.value is None else np.asarray(outcome.value)
    return Solution(
        point=point,
        theta=theta,
        limit=theta,
        concerned=np.zeros(theta.shape, bool),
        loose=np.zeros(point.shape, bool),
        value=value,
        supremum=value,
        information=np.empty((lanes, 0, 0))
        if outcome.information is None
        else np.asarray(outcome.information),
        status=np.full(lanes, CONVERGED),
        iterations=np.zeros(lanes, int),
    )


def _is_lost(solution: Solution) -> np.ndarray:
    """The lanes that have found neither a maximum nor a limit."""
    return (solution.status > UNIDENTIFIED) | is_unbounded(solution)


class Refits:
    """The engine's `arrays` and `stages` for fitting each target to each data set.

    Args:
        draws: The data sets.
        targets: The models.
        summarise: Gives a batch's outputs from a `Solution` and the `Inputs` for each target. It
            must bear lanes that hold nonsense, since it also sees those that are then deferred.
        wanted: The most that `summarise` reads of a solution.
        with_data: Whether it reads the inputs, as starts that are a function do. If not, they may
            be empty.
    """

    def __init__(
        self,
        draws: Draws,
        targets: Sequence[Target],
        summarise: Summarise,
        *,
        wanted: Wanted = "estimates",
        with_data: bool = False,
    ) -> None:
        self.draws, self.targets, self.summarise = draws, tuple(targets), summarise
        self.wanted: Wanted = wanted
        self.with_data = with_data

    def _varying(self, target: Target) -> dict[int, int]:
        """For each column of the target that varies, its place among the drawn ones."""
        paths = target.problem.table.paths
        return {k: self.draws.paths.index(p) for k, p in enumerate(paths) if p in self.draws.paths}

    def _inputs(self, target: Target, drawn: Drawn, lanes: Any = slice(None)) -> Inputs:
        (columns, weights), usual, varying = drawn, target.problem.inputs, self._varying(target)
        return Inputs(
            usual.anchor,
            tuple(
                PerLane(np.asarray(columns[varying[k]])[lanes]) if k in varying else column
                for k, column in enumerate(usual.columns)
            ),
            usual.weights if weights is None else PerLane(np.asarray(weights, float)[lanes]),
        )

    def drawn(self, arrays: Any, seed_words: Any, indices: np.ndarray) -> Drawn:
        """Any number of data sets as NumPy arrays, from one compilation."""
        width = min(_DRAWN_TOGETHER, lanes_for(self._data_bytes))
        batches = np.resize(indices, (-(-len(indices) // width), width))
        pieces = [_draw_only(self.draws.draw, arrays, seed_words, batch) for batch in batches]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(indices)], *pieces)

    @cached_property
    def _data_bytes(self) -> int:
        table = self.targets[0].problem.table
        columns = {
            target.problem.table.paths[k]: target.problem.table.columns[k].nbytes
            for target in self.targets
            for k in self._varying(target)
        }
        return 8 * table.n_rows + sum(columns.values())

    def _solve_from(
        self, target: Target, drawn: Drawn, lanes: np.ndarray, starts: np.ndarray
    ) -> Solution:
        """The best of `starts`, shape (lanes, starts, free), for some lanes of a batch."""
        problem, (_, each, size) = target.problem, starts.shape
        solution = solve(
            problem.objective(self._inputs(target, drawn)),
            problem.coordinates,
            problem.anchor,
            starts.reshape(len(lanes) * each, size),
            lanes=np.repeat(lanes, each),
        )
        return solution if each == 1 else best_of(solution, each)

    def _starts(self, target: Target, drawn: Drawn, lanes: np.ndarray) -> np.ndarray:
        if callable(target.starts):
            return target.starts(self._inputs(target, drawn, lanes), len(lanes))
        return np.broadcast_to(target.starts, (len(lanes), *target.starts.shape))

    @property
    def _may_be_refused(self) -> bool:
        """Resamples that only count rows again hold none that the fit has not accepted."""
        return bool(self.draws.paths) or self.draws.exposure is None

    def refused(self, target: Target, drawn: Drawn, count: int) -> np.ndarray:
        """Which data sets `Model.fit` would refuse."""
        if not self._may_be_refused:
            return np.zeros(count, bool)
        inputs = self._inputs(target, drawn)
        starts = target.starts(inputs, count) if callable(target.starts) else target.starts
        return refused(target.problem, inputs, starts if target.needs_start else None, count)

    def _solve(self, target: Target, centre: Solution | None, drawn: Drawn, count: int) -> Solution:
        solution = self._search(target, centre, drawn, count)
        if len(lanes := np.flatnonzero(self.refused(target, drawn, count))):
            solution.status[lanes], solution.concerned[lanes] = FAILED, False
            for values in (solution.theta, solution.limit, solution.value, solution.supremum):
                values[lanes] = np.nan
        return solution

    def _search(
        self, target: Target, centre: Solution | None, drawn: Drawn, count: int
    ) -> Solution:
        lanes = np.arange(count)
        if centre is None or centre.status[0] != CONVERGED:
            return self._solve_from(target, drawn, lanes, self._starts(target, drawn, lanes))
        warm = np.broadcast_to(centre.point, (count, *centre.point.shape))
        if self._searches(target):  # the centre goes first, to win ties and so keep its labelling
            starts = np.concatenate([warm, self._starts(target, drawn, lanes)], axis=1)
            return self._solve_from(target, drawn, lanes, starts)
        solution = self._solve_from(target, drawn, lanes, warm)
        if len(lost := np.flatnonzero((solution.status == UNIDENTIFIED) | _is_lost(solution))):
            again = self._solve_from(target, drawn, lost, self._starts(target, drawn, lost))
            better = again.status < solution.status[lost]
            solution.put(lost[better], again.take(better))
        return solution

    @staticmethod
    def _searches(target: Target) -> bool:
        return not callable(target.starts) and len(target.starts) > 1

    def _pilot(self, target: Target) -> tuple[Problem, Solution | None]:
        """A problem with typical data, and a centre unless starting there would change a fit."""
        if target.centre is not None or self._searches(target):
            return target.problem, target.centre
        count = max(_PILOTS, _PILOT_ROWS // max(target.problem.table.n_rows, 5))
        indices = np.unique(np.linspace(0, (self.draws.limit or count) - 1, count).astype(int))
        drawn = self.drawn(self.draws.arrays, np.zeros(2, np.uint32), indices)
        lanes = np.arange(len(indices))
        starts = self._starts(target, drawn, lanes)
        cold = self._solve_from(target, drawn, lanes, starts)
        if starts.shape[1] > 1 or not len(good := np.flatnonzero(cold.status == CONVERGED)):
            return target.problem, None
        points, few = cold.point[good], good[:: -(-len(good) // _PILOTS)]
        information = cold.information[few].mean(axis=0)  # of few, which seldom hold a wild one
        offsets = points - np.median(points, axis=0)
        typical = good[np.argmin(np.vecdot(offsets @ information, offsets))]
        centre = cold.take([typical])
        centre.point[0], centre.information[0] = np.median(points, axis=0), information
        warm = self._solve_from(target, drawn, good, np.repeat(centre.point[None], len(good), 0))
        gaps = warm.point - points
        agrees = np.einsum("li,lij,lj->l", gaps, cold.information[good], gaps) < 1e-6
        agrees |= _is_lost(warm)  # such a lane is fitted again from its own start
        columns = self._inputs(target, drawn).columns
        own = tuple(c.values[typical] if isinstance(c, PerLane) else c for c in columns)
        return target.problem.with_columns(own), centre if agrees.all() else None

    @cached_property
    def _pilots(self) -> list[tuple[Problem, Solution | None]]:
        return [self._pilot(target) for target in self.targets]

    @cached_property
    def _plans(self) -> list[tuple[Quick, Prepared]]:
        """A quick plan for every target, or for none."""
        plans = []
        for target, (problem, centre) in zip(self.targets, self._pilots, strict=True):
            if centre is None or centre.status[0] != CONVERGED or self._searches(target):
                return []
            point, information = centre.point[0], centre.information[0]
            varying, exposure = tuple(self._varying(target)), self.draws.exposure
            made = plan(problem, point, information, varying, self.wanted, exposure)
            if made is None:
                return []
            quick, prepared = made
            if target.needs_start and self._may_be_refused and not callable(target.starts):
                start = np.linalg.solve(prepared.frame.basis, target.starts[0] - point)
                prepared = prepared._replace(start=start)
            plans.append((quick, prepared))
        return plans

    @property
    def arrays(self) -> Any:
        return self.draws.arrays, tuple(prepared for _, prepared in self._plans)

    def _quick(self, share: float, arrays: Any, seed_words: Array, indices: np.ndarray) -> Any:
        outcomes, drawn = _draw_and_refit(
            self.draws.draw,
            tuple(quick for quick, _ in self._plans),
            tuple(tuple(self._varying(target).values()) for target in self.targets),
            self._may_be_refused,
            self.with_data,
            arrays,
            seed_words,
            indices,
            int(share * len(indices)),
        )
        pairs = list(zip(self.targets, outcomes, strict=True))
        solutions = [as_solution(target.problem, outcome) for target, outcome in pairs]
        inputs = [] if drawn is None else [self._inputs(target, drawn) for target in self.targets]
        vouched = np.all([np.asarray(outcome.vouched) for outcome in outcomes], axis=0)
        for target in self.targets:
            if callable(target.starts):  # which only the host can work out
                vouched &= ~self.refused(target, drawn, len(indices))
        with np.errstate(all="ignore"):
            return {**self.summarise(solutions, inputs), "deferred": ~vouched}

    def _careful(self, arrays: Any, seed_words: Array, indices: np.ndarray) -> Any:
        return self.carefully(self.drawn(arrays[0], seed_words, indices), len(indices))

    def carefully(self, drawn: Drawn, count: int) -> Mapping[str, np.ndarray]:
        """The outputs for `count` data sets that are already drawn, by the safeguarded loop."""
        pairs = zip(self.targets, self._pilots, strict=True)
        solutions = [self._solve(target, centre, drawn, count) for target, (_, centre) in pairs]
        return self.summarise(solutions, [self._inputs(target, drawn) for target in self.targets])

    def stages(self) -> list[Stage]:
        size = max(target.problem.coordinates.size for target in self.targets)
        each = max(1 if callable(t.starts) else len(t.starts) for t in self.targets)
        careful_bytes = 4 * self._data_bytes + 120 * each * size**2
        careful_lanes = max(1, min(_CAREFUL_LANES // each, 2**24 // careful_bytes))
        stages = [Stage(self._careful, careful_lanes, careful_bytes, padded=False)]
        if self._plans:
            quicks = [quick for quick, _ in self._plans]
            lanes = min(quick.lanes for quick in quicks)
            lane_bytes = 3 * self._data_bytes + max(quick.lane_bytes for quick in quicks)
            runs = (partial(self._quick, share) for share in (_STRAGGLERS, 0.0))
            stages[:0] = [Stage(run, lanes, lane_bytes) for run in runs]
        return stages
