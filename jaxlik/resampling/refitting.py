"""The bootstrap of a fit, as a job for the engine."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from jaxlik import engine
from jaxlik.fit import Fit
from jaxlik.inputs.table import take_rows
from jaxlik.likelihood.dependence import Dependence, dependence
from jaxlik.resampling.schemes import Cases
from jaxlik.solvers.refit import Drawn, Draws, Refits, Target


@dataclass(frozen=True)
class Counted:
    """A resample as weights on the shared rows."""

    scheme: Any

    def __call__(self, arrays: Any, seed_words: Array, index: Array) -> Drawn:
        return (), self.scheme.counts(engine.replicate_key(seed_words, index), arrays)


@dataclass(frozen=True)
class Gathered:
    """A resample as columns of its own, for likelihoods whose rows affect each other."""

    scheme: Any
    segments: tuple[tuple[int, int] | None, ...]

    def __call__(self, arrays: Any, seed_words: Array, index: Array) -> Drawn:
        rows = self.scheme.rows(engine.replicate_key(seed_words, index), arrays[0])
        return take_rows(zip(arrays[1], self.segments, strict=True), rows), None


class CasesRefits(Refits):
    def __init__(self, fit: Fit) -> None:
        problem, table = fit._problem, fit._problem.table
        scheme = Cases(table.n_rows)
        if dependence(problem, fit._solution.point[0]) is Dependence.NONE:
            draws = Draws(Counted(scheme), (), exposure=lambda leverages: leverages)
        else:
            draws = Draws(Gathered(scheme, table.segments()), ((), table.columns), table.paths)
        super().__init__(
            draws,
            [Target(problem, fit._search.starts, fit._solution)],
            lambda solutions, _: {"values": solutions[0].limit, "status": solutions[0].status},
        )

    def fingerprint(self) -> dict[str, str]:
        return {}


def refit_cases(fit: Fit, count: int, options: engine.Options) -> dict[str, np.ndarray]:
    return engine.run(CasesRefits(fit), count, options).outputs
