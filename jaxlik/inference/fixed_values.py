"""The null that some parameters have given values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from jaxlik.errors import InputError
from jaxlik.inference.covariance import covariance
from jaxlik.inference.null import Null, Restricted
from jaxlik.inference.penalty import Gauge
from jaxlik.inference.restriction import enforce
from jaxlik.inputs.checks import listing
from jaxlik.inputs.domains import Interval
from jaxlik.likelihood.function import Inputs
from jaxlik.likelihood.objective import FIRST_LANE, PerLane
from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.loop import is_finite
from jaxlik.solvers.matrices import diagonal
from jaxlik.solvers.solve import solve
from jaxlik.solvers.status import CONVERGED, FAILED
from jaxlik.solvers.verdict import Solution, has_maximum

# Shares of the way from an edge to the start: the edge itself, a hair inside it, and a ladder.
_GAPS = np.array([0.0, 1e-100, *10.0 ** -np.arange(3, 17)])


def _carried_over(full: Problem, restricted: Problem, points: np.ndarray) -> np.ndarray:
    """The restricted problem's points that keep as much of these as is easy."""
    base = restricted.coordinates.unconstrain(restricted.anchor)
    result = np.tile(base, (len(points), 1))
    for old, new in zip(full.coordinates.blocks, restricted.coordinates.blocks, strict=True):
        if (old.held == new.held).all():
            result[:, new.slots] = points[:, old.slots]
        elif isinstance(old.domain, Interval):
            result[:, new.slots] = points[:, old.slots][:, ~new.held[~old.held]]
    return result


@dataclass(frozen=True, eq=False, kw_only=True)
class FixedValues(Null):
    """The null that the entries of theta at `positions` equal `values`.

    Attributes:
        signs: -1 where the residual was given as the value minus the parameter, and otherwise 1.
        restricted: The problem with those entries fixed.
        starts: Its points to try besides each lane's own estimate.
        is_exact: False where the likelihood cannot be computed on an edge, so that `restricted`
            holds a value just inside it.
    """

    positions: np.ndarray
    values: np.ndarray
    signs: np.ndarray
    restricted: Problem
    starts: np.ndarray
    is_exact: bool

    def fit(self, solution: Solution, inputs: Inputs | None = None) -> Restricted:
        problem = self.restricted
        objective = problem.objective(inputs and inputs._replace(anchor=problem.anchor))

        def attempt(lanes: np.ndarray, starts: np.ndarray) -> Solution:
            starts = np.broadcast_to(starts, (len(lanes), starts.shape[-1])).copy()
            return solve(objective, problem.coordinates, problem.anchor, starts, lanes=lanes)

        def improve(lanes: np.ndarray, starts: np.ndarray) -> None:
            if len(lanes):
                new = attempt(lanes, starts)
                is_better = has_maximum(new) & ~(new.supremum < best.supremum[lanes] + 1e-6)
                best.put(lanes[is_better], new.take(is_better))

        own = _carried_over(self.problem, problem, solution.point)
        own[solution.status != CONVERGED] = self.starts[0]
        best = attempt(np.arange(len(solution)), own)
        for start in self.starts:  # the observed data deserve every start; others, if they need it
            improve(np.flatnonzero(~has_maximum(best) | (inputs is None)), start)
        if (impossible := best.status == FAILED).any():
            some = replace(solution.take(slice(None)), supremum=solution.supremum.copy())
            some.supremum[~impossible] = np.nan
            values = problem.anchor[self.positions]
            gauge = Gauge(self.problem, None)
            pulled = enforce(self.problem, some, inputs, gauge, self.positions, values)
            lanes = np.flatnonzero(has_maximum(pulled))
            improve(lanes, _carried_over(self.problem, problem, pulled.point[lanes]))
        return Restricted(problem, best)

    def residuals(self, thetas: np.ndarray) -> np.ndarray:
        return self.signs * (thetas[:, self.positions] - self.values)

    def jacobian(self, thetas: np.ndarray) -> np.ndarray:
        rows = self.signs[:, None] * (self.positions[:, None] == np.arange(thetas.shape[1]))
        return np.broadcast_to(rows, (len(thetas), *rows.shape))

    def covariance(self, solution: Solution, free: np.ndarray) -> np.ndarray:
        cov = covariance(self.problem, solution, free)[:, self.positions][:, :, self.positions]
        return cov * np.outer(self.signs, self.signs)


def _next_to_edge(full: Problem, restricted: Problem) -> tuple[Problem, bool]:
    """Move an anchor off its edge, if need be, to where the likelihood best shows its limit.

    A weight of zero inside a logarithm spoils derivatives; a dispersion of zero, the value too.
    """
    coordinates = restricted.coordinates
    anchors = restricted.anchor + _GAPS[:, None] * (full.anchor - restricted.anchor)
    points = np.tile(coordinates.unconstrain(restricted.anchor), (len(anchors), 1))
    objective = restricted.objective(restricted.inputs._replace(anchor=PerLane(anchors)))
    local = objective(points, np.arange(len(anchors)))
    values = np.where(is_finite(local), local.value, np.nan)
    changes = np.nan_to_num(np.abs(np.diff(values[2:])), nan=np.inf)
    # The changes shrink down the ladder until rounding error takes over.
    rung = int(np.argmin([*(changes[1:] < changes[:-1]), False]))
    if not changes[rung] < 1e-3:
        return restricted, True
    agrees = np.abs(values[:2] - values[rung + 3]) < 1e-3
    chosen = int(np.argmax(agrees)) if agrees.any() else rung + 3
    return replace(restricted, anchor=anchors[chosen]), bool(agrees.any())


def _lost(full: Problem, solution: Solution, values: Mapping[int, float]) -> tuple[str, ...]:
    """The other parameters that do nothing at the null, as a frequency does at amplitude zero."""
    if solution.status[0] != CONVERGED:
        return ()
    coordinates, estimate, there = full.coordinates, solution.theta[0], full.fixing(values)
    theta = there.coordinates.with_fixed(estimate, values)
    if not (coordinates.slack(theta) > 0)[~coordinates.held].all():
        theta += 1e-14 * (estimate - theta)
    if not (coordinates.slack(theta) > 0)[~coordinates.held].all():
        return ()
    local = full.objective()(coordinates.unconstrain(theta)[None], FIRST_LANE)
    usual = np.abs(diagonal(solution.information))
    is_idle = (np.abs(diagonal(local.information)) + local.score**2 < 1e-10 * usual)[0]
    moves = coordinates.jacobian(solution.point[0], full.anchor) != 0
    is_lost = ~(moves & ~is_idle).any(axis=1) & ~there.coordinates.held
    return tuple(np.array(full.names, dtype=object)[is_lost])


@np.errstate(all="ignore")
def fixed_values(
    problem: Problem,
    solution: Solution,
    values: Mapping[int, float],
    starts: np.ndarray,
    signs: np.ndarray | None = None,
) -> FixedValues:
    """Check and prepare the null for a fit's `solution`. `starts` are points of `problem`."""
    names, positions = np.array(problem.names, dtype=object), np.array(list(values))
    if (held := problem.coordinates.held[positions]).any():
        raise InputError(
            f"The null gives a value to {listing(names[positions[held]])}, which this fit holds "
            "fixed. Fit again without fixing it, or leave it out of the null."
        )
    restricted = problem.fixing(values)
    restricted.coordinates.check_inside(restricted.anchor, "The null")
    df = problem.coordinates.size - restricted.coordinates.size
    on_edge = restricted.coordinates.slack(restricted.anchor)[positions] == 0
    is_exact = True
    if on_edge.any():
        restricted, is_exact = _next_to_edge(problem, restricted)
    return FixedValues(
        problem=problem,
        text=listing(f"{names[position]} = {value:.10g}" for position, value in values.items()),
        df=df,
        edges=min(df, int(on_edge.sum())),
        lost=_lost(problem, solution, values),
        positions=positions,
        values=np.array(list(values.values())),
        signs=np.ones(len(values)) if signs is None else signs,
        restricted=restricted,
        starts=_carried_over(problem, restricted, starts),
        is_exact=is_exact,
    )
