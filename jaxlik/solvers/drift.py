"""Noticing parameters that run off towards a supremum which no finite point attains.

There the score vanishes as it does at a maximum. The difference is that the steps do not shrink,
while the variances grow with each one.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlik.solvers.lanes import Lanes, choose
from jaxlik.solvers.quadratic import Quadratic

_NEAR = 0.1  # in standard errors; farther out, slow progress says nothing
_RUN = 3  # consecutive steps that make a drift
_REAL_GAIN = 1e-3


def is_slow(distance: Any, last_distance: Any) -> Any:
    """Whether a step near the top has closed too little of the distance for Newton's method."""
    return (distance > 0.3 * last_distance) & (distance < _NEAR)


@dataclass
class Drift(Lanes):
    """The last point at which each lane was seen drifting, and the evidence so far.

    Attributes:
        distance: The estimated distance to the supremum at `point`; NaN if there was no drift.
        direction: The step at `point`.
        running: Coordinates that head for infinity.
        loose: Coordinates whose variance grows without limit; those that run, and perhaps others.
        age: Evaluations since `point`.
        swamped: Whether rounding error has since grown as large as the gains.
        first_variances: The variances when progress first became slow.
    """

    point: np.ndarray
    value: np.ndarray
    distance: np.ndarray
    direction: np.ndarray
    running: np.ndarray
    loose: np.ndarray
    swamped: np.ndarray
    age: np.ndarray
    streak: np.ndarray
    last_step: np.ndarray
    last_variances: np.ndarray
    first_variances: np.ndarray

    @classmethod
    def none(cls, count: int, size: int) -> "Drift":
        point, direction, step, last, first = np.full((5, count, size), np.nan)
        value, distance = np.full((2, count), np.nan)
        running, loose = np.zeros((2, count, size), bool)
        age, streak = np.zeros((2, count), int)
        swamped = np.zeros(count, bool)
        return cls(
            point,
            value,
            distance,
            direction,
            running,
            loose,
            swamped,
            age,
            streak,
            step,
            last,
            first,
        )

    def is_live(self, value: np.ndarray) -> np.ndarray:
        """Where a drift was seen and nothing of substance has been gained since."""
        return self.swamped | (value < self.value + _REAL_GAIN)

    def in_doubt(self, value: np.ndarray) -> np.ndarray:
        """The lanes that have just left a drift, for a maximum or through rounding error."""
        return np.flatnonzero(
            (self.age == 1) & ~np.isnan(self.value) | (self.age > 1) & self.is_live(value)
        )

    def weigh(self, lanes: np.ndarray, value: np.ndarray, noise: np.ndarray) -> None:
        """Take note of how much rounding error these lanes' values have."""
        is_no_gain = value - self.value[lanes] < _REAL_GAIN + 30 * noise
        self.swamped[lanes] = is_no_gain & (noise > 0.02 * self.distance[lanes] ** 2)

    def watch(
        self,
        model: Quadratic,
        point: np.ndarray,
        value: np.ndarray,
        moved: np.ndarray,
        faithful: np.ndarray,
        last_distance: np.ndarray,
    ) -> None:
        """Take note of a new iterate.

        Args:
            model: The quadratic model there.
            point: The iterate.
            value: The function's value there.
            moved: Lanes that have just taken a step.
            faithful: Lanes whose last trial gained about what was predicted.
            last_distance: The estimated distance before that trial.
        """
        self.age += 1
        watched = moved & faithful & is_slow(model.distance, last_distance)
        if not watched.any():
            self.streak[moved] = 0
            return
        step, variances = model.newton_step, model.variances()
        loose = variances > 1.2 * self.last_variances
        matters = step**2 > 1e-6 * variances * model.distance[:, None] ** 2
        running = loose & matters & (step / self.last_step > 0.8)
        continues = watched & running.any(axis=1)
        self.streak = np.where(continues, self.streak + 1, np.where(moved, 0, self.streak))
        self.last_step = choose(watched, step, self.last_step)
        self.last_variances = choose(watched, variances, self.last_variances)
        is_first = np.isnan(self.first_variances[:, 0]) | (
            (self.streak == 1) & ~self.is_live(value)
        )
        self.first_variances = choose(watched & is_first, variances, self.first_variances)
        seen = continues & (self.streak >= _RUN)
        self.point[seen], self.value[seen], self.age[seen] = point[seen], value[seen], 0
        self.distance[seen], self.direction[seen] = model.distance[seen], step[seen]
        self.running[seen], self.loose[seen] = running[seen], loose[seen]
        self.loose[seen] |= variances[seen] > 100 * self.first_variances[seen]
