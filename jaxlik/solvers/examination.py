"""Deciding what the point where a lane ended really is. A vanished score is not proof enough."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlik.likelihood.function import Local
from jaxlik.likelihood.long import LongObjective
from jaxlik.solvers.drift import Drift
from jaxlik.solvers.lanes import Lanes
from jaxlik.solvers.loop import Climbable, State, acceptable_distance, is_finite
from jaxlik.solvers.quadratic import EPSILON, FLAT, Quadratic, dot, natural_scale
from jaxlik.solvers.status import CONVERGED, DIVERGED, FAILED, STALLED, UNIDENTIFIED

_PROBE = 1e-4  # standard errors


@dataclass
class Finding(Lanes):
    """The verdict on each lane, in free coordinates.

    Attributes:
        direction: Where a diverged lane is heading; zero in coordinates that are not.
        loose: Coordinates that the likelihood does not pin down.
        unbounded: Whether the likelihood of a diverged lane rises without limit.
        drifted: Whether the lane was seen running off step by step.
    """

    point: np.ndarray
    value: np.ndarray
    information: np.ndarray
    status: np.ndarray
    iterations: np.ndarray
    direction: np.ndarray
    loose: np.ndarray
    unbounded: np.ndarray
    drifted: np.ndarray

    @classmethod
    def blank(
        cls, point: np.ndarray, value: np.ndarray, information: np.ndarray, status: Any
    ) -> "Finding":
        """A finding that blames no coordinate."""
        count = len(point)
        return cls(
            point.copy(),
            value.copy(),
            information.copy(),
            np.full(count, status, np.int8),
            np.zeros(count, int),
            np.zeros(point.shape),
            np.zeros(point.shape, bool),
            *np.zeros((2, count), bool),
        )

    @classmethod
    def at(cls, state: State, status: Any) -> "Finding":
        """A blank finding where the lanes stand."""
        finding = cls.blank(state.point, state.value, state.information, status)
        finding.iterations += state.iterations
        return finding


def _model(state: State, objective: Climbable) -> Quadratic:
    return Quadratic(state.point, state.local, natural_scale(state.local, objective.rows))


def _is_quadratic(
    state: State, model: Quadratic, objective: Climbable, suspect: np.ndarray
) -> np.ndarray:
    """Whether a tiny step in every direction changes the score as the information says it should.

    On a plateau or a ridge the standard errors are so large that this step goes a long way. Lanes
    that are `suspect`, or that do not pass easily, get a closer look.
    """
    root = np.sqrt(model.sizes)
    slope = (model.slopes / root).sum(axis=1)

    def probe(reach: np.ndarray) -> Local:
        """The function `reach` standard errors away, with the model's value taken off its own."""
        points = state.point + model.step(reach[:, None] / root)
        if isinstance(objective, LongObjective):  # another Hessian would take a third of the fit
            there = Local(*objective.slope(points, state.lane), state.information)
        else:
            there = objective(points, state.lane)
        predicted = reach * (slope - 0.5 * root.shape[1] * reach)
        return Local(there.value - state.value - predicted, there.score, there.information)

    def surprise(near: Local, far: Local, reach: np.ndarray) -> np.ndarray:
        fall = model.along_vectors((near.score - far.score) / model.scale)
        return np.abs(fall / root / reach[:, None] - 1).max(axis=1)

    reach = np.maximum(_PROBE, 30 * model.resolution)
    there = probe(reach)
    change = there.information.diagonal(0, 1, 2) / state.information.diagonal(0, 1, 2) - 1
    change = np.abs(change).max(axis=1)
    passed = np.maximum(surprise(state.local, there, reach), change) < 0.03
    rounding = 100 * EPSILON * np.abs(state.value)
    passed &= (np.abs(there.value) < 0.25 * reach**2 + rounding) & ~suspect
    if passed.all():
        return passed

    # A sharply curved valley is quadratic closer in, where steps both ways cancel its bend. A ridge
    # or a drift is not so over many times the distance that is left.
    depth = (reach / np.fmin(change, 10)) ** 2  # of the part over which the curvature holds
    reach = np.maximum(50 * (model.distance - model.resolution), 5 * model.resolution)
    reach = np.maximum(reach, 3e-3 * _PROBE)
    holds = np.ones(len(reach), bool)
    for each in (reach, 2.7 * reach):
        behind, ahead = probe(-each), probe(each)
        # Rounding error can shape a false maximum, but none much deeper than itself.
        noise = np.abs([behind.value, ahead.value]).max(axis=0) - rounding
        holds &= (surprise(behind, ahead, 2 * each) < 0.25) & (noise < 0.01 * depth + each**2)
    # And the values themselves must fall on both sides.
    fall = 0.5 * np.fmin(0.1 * depth, 1)
    reach = np.sqrt(2 * fall / root.shape[1])
    for each in (reach, -reach):
        holds &= ~(probe(each).value > 0.75 * fall + rounding)
    return passed | holds


def _flat_coordinates(model: Quadratic, threshold: np.ndarray | float) -> np.ndarray:
    is_flat = model.sizes <= np.reshape(threshold, (-1, 1))
    return ((model.vectors**2) * is_flat[:, None, :]).sum(axis=2) > 1e-10


def _examine_plateau(finding: Finding, state: State, objective: Climbable) -> None:
    """Tell a one-sided plateau, reached in a leap, from a ridge that is flat both ways."""
    model = _model(state, objective)
    # The part of the point which, by the information here, could be undone at no cost.
    position = model.along_vectors(state.point * model.scale)
    position = np.where(np.sqrt(model.sizes) * np.abs(position) < 1e-2, position, 0.0)
    outward, cost = model.step(position), dot(model.sizes, position**2)
    farther, back = (objective(state.point + sign * outward, state.lane) for sign in (1, -1))
    rounding = 100 * EPSILON * np.abs(state.value)
    holds_up = farther.value >= state.value - 1e-6 - cost - rounding
    one_sided = holds_up & (back.value < state.value - 1e-3 - cost - rounding) & is_finite(back)
    before = np.abs(back.information.diagonal(0, 1, 2))
    lost = model.variances(flat=1 / FLAT) * before > 1e4
    lost |= (state.information.diagonal(0, 1, 2) == 0) & (before > 0)
    one_sided &= lost.any(axis=1)

    weakest = np.clip(1e3 * model.sizes.min(axis=1), 10 * FLAT, 1e-6)
    flat = _flat_coordinates(model, weakest)
    flat[~flat.any(axis=1)] = True
    curves_up = model.values[:, 0] < -1e-6
    finding.status = np.where(one_sided, DIVERGED, np.where(curves_up, STALLED, UNIDENTIFIED))
    finding.direction = np.where(one_sided[:, None] & lost, outward, 0.0)
    finding.loose = np.where(one_sided[:, None], lost | _flat_coordinates(model, FLAT), flat)


def _examine_unsettled(finding: Finding, state: State, model: Quadratic, start: np.ndarray) -> None:
    """Recognise a likelihood without an upper bound: a spike, or a slope that never ends."""
    steep = model.distance > 0.3
    spiked = (model.scale > 1e7 * state.first_scale) & (state.first_scale > 0) & steep[:, None]
    moved = state.point - start
    fled = np.abs(moved) > 1e12 * (1 + np.abs(start))
    fled &= (steep | (state.status == DIVERGED))[:, None]
    finding.unbounded = (spiked | fled).any(axis=1) | (state.status == DIVERGED)
    finding.status = np.where(finding.unbounded, DIVERGED, state.status)
    finding.direction = np.where(fled, moved, 0.0)
    uphill = np.abs(state.score / model.scale)
    finding.loose = np.where(
        finding.unbounded[:, None],
        spiked | fled,
        uphill >= 0.1 * uphill.max(axis=1, keepdims=True),
    )


@np.errstate(all="ignore")
def examine(objective: Climbable, state: State, drift: Drift, start: np.ndarray) -> Finding:
    """Give each lane its verdict. `objective` must have the observed information."""
    finding = Finding.at(state, state.status)
    rows = np.flatnonzero(state.status != FAILED)
    if not start.shape[1] or not len(rows):
        finding.status[rows] = CONVERGED
        return finding
    if len(rows) < len(start):
        state, drift = state.take(rows), drift.take(rows)
    model = _model(state, objective)
    drifting = drift.is_live(state.value) & (state.status != DIVERGED)
    level = (state.status == CONVERGED) | (model.distance <= acceptable_distance(model))
    # A true maximum at the end of a drift is reached in a rush.
    doubtful = drifting & (drift.swamped | (model.distance > 1e-2 * drift.distance))
    sound = level & model.is_concave & ~doubtful
    if sound.all():
        sound = _is_quadratic(state, model, objective, drifting)
    elif sound.any():
        candidates = state.take(sound)
        model = _model(candidates, objective)
        sound[sound] = _is_quadratic(candidates, model, objective, drifting[sound])
    finding.status[rows[sound]] = CONVERGED
    if sound.all():
        return finding

    if (runaway := drifting & ~sound).any():
        seen, where = drift.take(runaway), rows[runaway]
        there = state.take(runaway)
        there.point = seen.point
        there.value, there.score, there.information = objective(seen.point, there.lane)
        flat = _flat_coordinates(_model(there, objective), FLAT)
        finding.point[where], finding.value[where] = seen.point, there.value
        finding.information[where], finding.status[where] = there.information, DIVERGED
        finding.direction[where] = np.where(seen.running, seen.direction, 0.0)
        finding.loose[where], finding.drifted[where] = seen.loose | flat, True
    if (plateau := level & ~sound & ~drifting).any():
        part = finding.take(rows[plateau])
        _examine_plateau(part, state.take(plateau), objective)
        finding.put(rows[plateau], part)
    if (unsettled := ~level & ~drifting).any():
        part, ended = finding.take(rows[unsettled]), state.take(unsettled)
        _examine_unsettled(part, ended, _model(ended, objective), start[rows[unsettled]])
        finding.put(rows[unsettled], part)
    return finding
