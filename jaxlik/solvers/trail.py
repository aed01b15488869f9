"""The points that each start went through."""

import numpy as np


class Trail:
    """A `Recorder` that keeps every lane's points and values. Lane k begins at `starts[k]`."""

    def __init__(self, starts: np.ndarray) -> None:
        self.starts = starts
        self.points: list[list[np.ndarray]] = [[] for _ in starts]
        self.values: list[list[float]] = [[] for _ in starts]

    def __call__(self, lanes: np.ndarray, points: np.ndarray, values: np.ndarray) -> None:
        for lane, point, value in zip(lanes.tolist(), points, values.tolist(), strict=True):
            self.add(lane, point, value)

    def add(self, lane: int, point: np.ndarray, value: float) -> None:
        """Note a point, unless the lane is there already."""
        if not self.points[lane] or point.tobytes() != self.points[lane][-1].tobytes():
            self.points[lane].append(point.copy())
            self.values[lane].append(value)
        self.values[lane][-1] = value

    def rewind(self, lane: int, iteration: int) -> None:
        """Forget what came after an iteration."""
        del self.points[lane][iteration + 1 :], self.values[lane][iteration + 1 :]

    def end_at(self, lane: int, point: np.ndarray, value: float) -> None:
        """Make this the lane's last point. A drift is reported at its last sound one."""
        seen = [each.tobytes() for each in self.points[lane]]
        if point.tobytes() in seen:
            self.rewind(lane, seen.index(point.tobytes()))
        self.add(lane, point, value)

    def branch(self, lane: int, iteration: int) -> "Trail":
        """A new trail of one lane, which follows this one up to an iteration."""
        trail = Trail(self.starts[lane][None])
        trail.points, trail.values = [self.points[lane][:]], [self.values[lane][:]]
        trail.rewind(0, iteration)
        return trail

    @property
    def ends(self) -> np.ndarray:
        """Where each lane stands."""
        pairs = zip(self.points, self.starts, strict=True)
        return np.array([points[-1] if points else start for points, start in pairs])

    @property
    def steps(self) -> np.ndarray:
        """How many iterations each lane has taken."""
        return np.array([max(len(points) - 1, 0) for points in self.points])
