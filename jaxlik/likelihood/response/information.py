"""The expected information E[ss'], from a model's declared response or its simulator."""

from typing import Any

import jax
import numpy as np

from jaxlik.errors import InputError
from jaxlik.likelihood.function import Inputs
from jaxlik.likelihood.objective import PerLane
from jaxlik.likelihood.problem import Problem
from jaxlik.likelihood.response.density import Density
from jaxlik.likelihood.response.integration import integrate, refusal
from jaxlik.likelihood.response.monte_carlo import simulated_information
from jaxlik.likelihood.response.rows import Responses, Rows, chunks, per_row, responses_of

_ROWS_AT_ONCE = 2**14


def has_expectation(problem: Problem) -> bool:
    """Whether the model declares a response or a simulator."""
    return problem.declared is not None


def require_expectation(problem: Problem, purpose: str) -> None:
    """Refuse `purpose` for a model that declares neither a response nor a simulator."""
    if not has_expectation(problem):
        raise InputError(
            f"{purpose} needs to know which data could have occurred. Declare the domain of the "
            "response, as in jl.Model(loglik, start, response={'y': jl.counts}), or for a censored "
            "or recursive model give simulator=, a function of key, params and data."
        )


def expected_information(
    problem: Problem, points: np.ndarray, inputs: Inputs | None = None, *, strict: bool = True
) -> np.ndarray:
    """E[ss'] in free coordinates, summed over the weighted rows, with shape (lanes, p, p).

    Args:
        problem: Has a declared response or a simulator.
        points: One row for each lane.
        inputs: In place of the problem's own. Row k of a `PerLane` leaf goes with `points[k]`.
        strict: If False, a lane gets NaN where a mass is not 1 or an integral is not accurate.

    Raises:
        InputError: If there is no declaration, it does not fit the likelihood, or, if `strict`,
            some row's mass is not 1 or its integral cannot be vouched for.
    """
    require_expectation(problem, "The expected information")
    points = np.asarray(points, float)
    if not points.size:
        return np.zeros((*points.shape, points.shape[1]))
    lanes = [_lane(problem.inputs if inputs is None else inputs, k) for k in range(len(points))]
    if not problem.declared.domains:
        return simulated_information(problem, points, lanes)
    coordinates = problem.coordinates
    anchors = np.array([lane.anchor for lane in lanes])
    theta = coordinates.constrain(points, anchors)
    moving = np.flatnonzero(~coordinates.held)
    responses = responses_of(problem, points[0])
    density = Density(responses.graph, responses.positions, tuple(moving.tolist()))
    together = max(1, _ROWS_AT_ONCE // problem.table.n_rows)
    runs = (slice(first, first + together) for first in range(0, len(lanes), together))
    with np.errstate(all="ignore"):
        sums = [_summed(problem, responses, density, theta[k], lanes[k], strict) for k in runs]
        jacobian = coordinates.jacobian(points, anchors)[:, moving]
        return np.swapaxes(jacobian, 1, 2) @ np.concatenate(sums) @ jacobian


def _lane(inputs: Inputs, lane: int) -> Inputs:
    return jax.tree.map(
        lambda x: np.asarray(x.values)[lane] if isinstance(x, PerLane) else x, inputs
    )


def _merged(problem: Problem, responses: Responses, inputs: Inputs) -> tuple[Any, ...]:
    """The numbers of the rows that need an integral, their total weights, and their columns."""
    table = problem.table
    weights = np.ones(table.n_rows) if inputs.weights is None else np.asarray(inputs.weights)
    pairs = enumerate(zip(inputs.columns, table.columns, strict=True))
    numbers = np.arange(table.n_rows)
    if all(new is old or k in responses.positions for k, (new, old) in pairs):
        numbers, weights = responses.first, np.bincount(responses.group, weights)
    numbers, weights = numbers[weights != 0], weights[weights != 0]
    columns = per_row(inputs.columns, table.n_rows)
    return numbers, weights, *(c if len(numbers) == len(c) else c[numbers] for c in columns)


def _summed(
    problem: Problem,
    responses: Responses,
    density: Density,
    theta: np.ndarray,
    lanes: list[Inputs],
    strict: bool,
) -> np.ndarray:
    """The information in the moving entries of theta, for lanes whose rows go in one list."""
    merged = [_merged(problem, responses, inputs) for inputs in lanes]
    lane = np.repeat(np.arange(len(lanes)), [len(each[0]) for each in merged])
    numbers, weights, *columns = (
        merged[0] if len(lanes) == 1 else map(np.concatenate, zip(*merged, strict=True))
    )
    slot, sizes = responses.plan(columns)
    sums = np.zeros((len(lanes), len(density.moving), len(density.moving)))
    for chunk in chunks(len(lane), slot, sizes):
        rows = Rows(theta[lane[chunk]], [column[chunk] for column in columns])
        lines = responses.lines(density, rows, slot, sizes)
        integral = integrate(lines, sizes[slot])
        if strict and integral.failed.any():
            raise refusal(problem, integral, numbers[chunk], rows.theta)
        shares = np.where(integral.failed, np.nan, weights[chunk])
        starts = np.flatnonzero(np.diff(lane[chunk], prepend=-1))
        sums[lane[chunk][starts]] += np.add.reduceat(
            shares[:, None, None] * integral.moments, starts
        )
    return sums
