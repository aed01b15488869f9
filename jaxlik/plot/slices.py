"""The log-likelihood along one or two parameters, with the others held at their estimates."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.errors import InputError
from jaxlik.fit import Fit
from jaxlik.inputs.coordinates import Coordinates
from jaxlik.inputs.domains import Simplex
from jaxlik.likelihood.function import Inputs, Likelihood
from jaxlik.tracing.compiler import jit

_BATCH_CELLS = 2**18


def free_entries(fit: Fit) -> list[int]:
    """The entries of theta that can move, less those that the others then determine."""
    entries = []
    for domain, span, slots, held in fit._problem.coordinates.blocks:
        own = np.flatnonzero(~held & (domain.mirror(len(held)) >= np.arange(len(held))))
        entries += (span.start + own[: slots.stop - slots.start]).tolist()
    return entries


@partial(jit, static_argnums=(0, 1))
def _along(
    likelihood: Likelihood, order: int, thetas: Array, direction: Array, inputs: Inputs
) -> Array:
    def derivatives(theta: Array) -> Any:
        def value(t: Any) -> Array:
            return likelihood(theta + t * direction, inputs)

        def with_slope(t: Any) -> Any:
            return jax.jvp(value, (t,), (1.0,))

        if not order:
            return (value(0.0),)
        first, (_, second) = jax.jvp(with_slope, (0.0,), (1.0,))
        return *first, second

    rows = max(likelihood.n_terms, *(column.size for column in inputs.columns), 1)
    together = min(len(thetas), max(1, _BATCH_CELLS // rows))
    return jnp.stack(jax.lax.map(derivatives, thetas, batch_size=together))


class Slice:
    """Some entries of a fit's theta, as the only ones that move.

    The rest of a simplex keeps its proportions, and a symmetric matrix stays symmetric.
    """

    def __init__(self, fit: Fit, entries: Sequence[int]) -> None:
        self.fit, self.entries = fit, list(entries)
        coordinates = fit._problem.coordinates
        self.centre = fit._theta[self.entries]
        self.is_whole = coordinates.size == len(entries) and not coordinates.held[entries].any()
        self.moves = np.eye(coordinates.layout.size)[self.entries]
        for domain, span, _, held in coordinates.blocks:
            block = self.moves[:, span]
            block[:] = np.maximum(block, block[:, domain.mirror(len(held))])
            if isinstance(domain, Simplex) and block.any():
                others = fit._theta[span] * (~held & ~block.any(axis=0))
                if not others.any():
                    raise InputError("One entry of a simplex must be left to take up the rest.")
                block -= block.sum(axis=1, keepdims=True) * others / others.sum()

    def __call__(self, positions: np.ndarray, order: int = 0) -> np.ndarray:
        """The log-likelihood at each row and, if `order`, two derivatives; NaN off its domain."""
        problem = self.fit._problem
        thetas = self.fit._theta + (positions - self.centre) @ self.moves
        unconstrained = Coordinates.of(problem.coordinates.layout, ())
        likelihood = Likelihood(problem.reading.graph, unconstrained)
        found = np.asarray(_along(likelihood, order, thetas, self.moves[0], problem.inputs))
        is_inside = (problem.coordinates.slack(thetas) >= 0).all(axis=1)
        return np.where(is_inside & np.isfinite(found[0]), found, np.nan)

    def path(self) -> np.ndarray:
        """The optimiser's iterates in these entries."""
        return self.fit._problem.theta(self.fit._search.path)[:, self.entries]

    def extent(self, directions: np.ndarray, fall: float) -> np.ndarray:
        """For each direction, about where the log-likelihood has fallen this far, or ends."""
        steps = 2.0 ** np.arange(-12, 7, 0.125)
        positions = self.centre + steps[None, :, None] * directions[:, None, :]
        values = self(positions.reshape(-1, len(self.entries)))[0].reshape(positions.shape[:2])
        is_past = ~(values > self.fit.loglik - fall)
        first = np.where(is_past.any(axis=1), is_past.argmax(axis=1), np.searchsorted(steps, 3))
        ends = positions[np.arange(len(directions)), first]
        # An estimate that has run off is already far along its open side.
        reach = np.where(np.isinf(self.fit._solution.limit[0, self.entries]), 1.3, np.inf)
        ends = np.clip(ends, *(self.centre + np.outer([-1, 1], reach * self.scales())))
        return np.clip(ends, *self.fit._problem.coordinates.limits[:, self.entries])

    def scales(self) -> np.ndarray:
        """Each entry's standard error, or failing that its own size."""
        errors = self.fit._se[self.entries]
        return np.where(errors > 0, errors, np.maximum(np.abs(self.centre), 1.0))
