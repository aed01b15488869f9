"""Stand-ins for JAX operations whose derivatives are wrong, missing or slow."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxlik import special
from jaxlik.errors import InputError
from jaxlik.special import elementary
from jaxlik.stats.sorting import sort


def _one_sided(extreme: Callable[..., Array], takes_larger: bool) -> Callable[..., Array]:
    """max or min with the derivative that holds just past a tie.

    JAX averages the two sides, which is wrong for smooth functions built from both, as `betaln`
    is. Here the first operand that varies always counts as the larger.
    """
    function = jax.custom_jvp(lambda a, b: extreme(a, b))

    def jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
        (a, b), (da, db) = primals, tangents
        if isinstance(da, SymbolicZero):
            (a, b), (da, db) = (b, a), (db, da)
        db = 0 if isinstance(db, SymbolicZero) else db
        return function(*primals), jnp.where(a >= b if takes_larger else a < b, da, db)

    function.defjvp(jvp, symbolic_zeros=True)
    return function


def _xlogy(x: Array, y: Array) -> Array:
    return x * elementary.log(jnp.where((x == 0) & (y <= 0), 1, y))


def _xlog1py(x: Array, y: Array) -> Array:
    return x * elementary.log1p(jnp.where((x == 0) & (y <= -1), 0, y))


_betainc = jax.custom_jvp(lambda a, b, x: lax.betainc(a, b, x))


@partial(_betainc.defjvp, symbolic_zeros=True)
def _betainc_jvp(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    if not all(isinstance(tangent, SymbolicZero) for tangent in tangents[:2]):
        raise InputError(
            "JAX's betainc, which its beta.cdf also uses, has no derivative in its shape "
            "arguments, and here they depend on the parameters. Use jl.special.betainc instead."
        )
    a, b, x = primals
    return jax.jvp(lambda x: lax.betainc(a, b, x), (x,), (tangents[2],))


# For primitives, where every operand is a float.
PRIMITIVES: dict[str, Callable[..., Array]] = {
    "exp": elementary.exp,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "pow": elementary.power,
    "logistic": elementary.sigmoid,
    "erf": elementary.erf,
    "lgamma": elementary.lgamma,
    "digamma": elementary.digamma,
    "max": _one_sided(jnp.maximum, takes_larger=True),
    "min": _one_sided(jnp.minimum, takes_larger=False),
    "igamma": lambda a, x: special.gammainc(a, x),
    "igammac": lambda a, x: special.gammaincc(a, x),
    "regularized_incomplete_beta": _betainc,
}

# For elementwise functions of JAX's or ours that appear in a trace under their own names.
FUNCTIONS: dict[str, tuple[int, Callable[..., Array]]] = {
    "logaddexp": (2, elementary.logaddexp),
    "softplus": (1, elementary.softplus),
    "log_ndtr": (1, elementary.log_ndtr),
    "_betaln": (2, lambda a, b: special.betaln(a, b)),
    "xlogy": (2, _xlogy),
    "xlog1py": (2, _xlog1py),
}


def stand_in(name: str, params: dict[str, Any], operands: int) -> Callable[..., Array] | None:
    """What to run in place of a primitive on floats, if anything."""
    if name == "sort" and operands == 1:
        return partial(sort, axis=params["dimension"])
    return PRIMITIVES.get(name)
