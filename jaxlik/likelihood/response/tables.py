"""Tables to draw responses from."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlik.likelihood.response.density import Density
from jaxlik.likelihood.response.integration import integrate, refusal
from jaxlik.likelihood.response.rows import Rows, per_row
from jaxlik.random.bits import stream_of
from jaxlik.random.variates import uniform


@dataclass(frozen=True)
class TableDraw:
    path: Any
    dtype: Any

    def __call__(self, key: Any, arrays: Any) -> Any:
        low, cumulative = arrays
        u = uniform(stream_of(key).words(jnp.arange(len(low))))
        return ((low + (u > cumulative).sum(axis=0)).astype(self.dtype),)

    def by_path(self, key: Any, arrays: Any) -> Any:
        return {self.path: self(key, arrays)[0]}


def tabulate(problem: Any, responses: Any, theta: Any, group: Any, table: Any) -> Any:
    """The draw and its arrays."""
    columns = per_row(problem.table.columns, problem.table.n_rows)
    rows = Rows(np.broadcast_to(theta, (problem.table.n_rows, len(theta))), columns)
    rows = rows.take(responses.first)
    moving = tuple(np.flatnonzero(~problem.coordinates.held).tolist())
    slot, sizes = responses.plan(rows.columns)
    lines = responses.lines(
        Density(responses.graph, responses.positions, moving), rows, slot, sizes
    )
    integral = integrate(lines, sizes[slot])
    if integral.failed.any():
        raise refusal(problem, integral, responses.first, rows.theta)
    (k,) = responses.positions
    arrays = lines.low[group], integral.probability.cumsum(axis=1)[group, :-1].T
    return TableDraw(table.paths[k], table.columns[k].dtype), arrays
