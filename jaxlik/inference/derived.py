"""A user's function of the parameters, traced and then evaluated for many lanes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.errors import InputError
from jaxlik.inputs.checks import brief
from jaxlik.inputs.layout import Layout
from jaxlik.lanes import full_batches
from jaxlik.tracing.audit import check_function_indexing
from jaxlik.tracing.capture import capture
from jaxlik.tracing.compiler import jit
from jaxlik.tracing.conversion import Purpose
from jaxlik.tracing.graph import Graph
from jaxlik.tracing.mistakes import explained

_BATCH_CELLS = 2**20
_WIDEST = 1024


@partial(jit, static_argnums=0)
def _values(graph: Graph, thetas: Array) -> Array:
    return jax.vmap(graph)(thetas)[0]


@partial(jit, static_argnums=0)
def _jacobians(graph: Graph, thetas: Array) -> Array:
    return jax.vmap(jax.jacfwd(graph))(thetas)[0]


@dataclass(frozen=True)
class Derived:
    """Quantities that depend on the parameters. Equal functions are equal, and compile once.

    Attributes:
        graph: From theta to the flat vector of quantities.
        layout: The names and shapes of what the function returns.
    """

    graph: Graph
    layout: Layout

    @property
    def names(self) -> tuple[str, ...]:
        return self.layout.names

    def values(self, thetas: np.ndarray) -> np.ndarray:
        """The quantities at each row of `thetas`, with shape (lanes, quantities)."""
        return self._in_batches(_values, thetas, ())

    def jacobian(self, thetas: np.ndarray) -> np.ndarray:
        """Their derivatives in theta, with shape (lanes, quantities, entries)."""
        return self._in_batches(_jacobians, thetas, thetas.shape[1:])

    def _in_batches(
        self, kernel: Callable[..., Array], thetas: np.ndarray, tail: tuple[int, ...]
    ) -> np.ndarray:
        """Run a kernel at one of two widths, so that the number of lanes compiles nothing new."""
        count = len(thetas)
        if not count:
            return np.empty((0, self.layout.size, *tail))
        cells = max(kind.size for kind in self.graph.types) * max(tail, default=1)
        width = 1 if count < 4 else int(np.clip(_BATCH_CELLS // cells, 1, _WIDEST))
        batches = full_batches(count, width)
        return np.concatenate([kernel(self.graph, thetas[batch]) for batch in batches])[:count]


def _flat(function: Any, params: Layout, role: str, theta: Array) -> tuple[list[Array], Layout]:
    with explained(role):
        result = function(params.unflatten(theta))
    layout, values = Layout.of(result, f"What {role} returns", jnp)
    return [values], layout


def derive(function: Any, params: Layout, role: str = "of") -> Derived:
    """Trace `function(params)`, which returns a number, an array or a dict of these."""
    if not callable(function):
        raise InputError(
            f"{role} must be a function of the parameters, such as "
            f"lambda params: jnp.exp(params['slope']), not {brief(function)}."
        )
    theta = jax.ShapeDtypeStruct((params.size,), float)
    derived = Derived(
        *capture(partial(_flat, function, params, role), [theta], Purpose.DERIVATIVES)
    )
    check_function_indexing(derived.graph, role, np.ones(params.size))
    return derived
