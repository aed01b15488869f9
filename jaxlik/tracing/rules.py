"""Stand-ins for JAX operations whose derivatives are wrong, missing or slow."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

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


def _jax(name: str) -> Callable[..., Array]:
    """One of JAX's special functions, which are slow to import."""
    return lambda *operands: getattr(import_module("jax.scipy.special"), name)(*operands)


class Rule(NamedTuple):
    """A stand-in for an operation on floats.

    Attributes:
        original: JAX's own function, if the stand-in's values may differ from it.
        is_faithful: Whether they differ by no more than rounding, for every argument.
    """

    stand_in: Callable[..., Array]
    original: Callable[..., Array] | None = None
    is_faithful: bool = False


PRIMITIVES = {
    "exp": Rule(elementary.exp, lax.exp, is_faithful=True),
    "log": Rule(elementary.log, lax.log, is_faithful=True),
    "log1p": Rule(elementary.log1p, lax.log1p),
    "pow": Rule(elementary.power, jnp.power),
    "logistic": Rule(elementary.sigmoid, lax.logistic),
    "erf": Rule(elementary.erf, lax.erf),
    "lgamma": Rule(elementary.lgamma, lax.lgamma),
    "digamma": Rule(elementary.digamma, lax.digamma),
    "max": Rule(_one_sided(jnp.maximum, takes_larger=True)),
    "min": Rule(_one_sided(jnp.minimum, takes_larger=False)),
    "igamma": Rule(lambda a, x: special.gammainc(a, x), lax.igamma),
    "igammac": Rule(lambda a, x: special.gammaincc(a, x), lax.igammac),
    "regularized_incomplete_beta": Rule(_betainc),
}

# Elementwise functions of JAX's or ours that a trace shows by name, with their number of operands.
FUNCTIONS = {
    ("logaddexp", 2): Rule(elementary.logaddexp, jnp.logaddexp),
    ("softplus", 1): Rule(elementary.softplus, jax.nn.softplus),
    ("log_ndtr", 1): Rule(elementary.log_ndtr, _jax("log_ndtr")),
    ("_betaln", 2): Rule(lambda a, b: special.betaln(a, b), _jax("betaln")),
    ("xlogy", 2): Rule(_xlogy, _jax("xlogy")),
    ("xlog1py", 2): Rule(_xlog1py, _jax("xlog1py")),
}


def for_primitive(name: str, params: dict[str, Any], operands: int) -> Rule | None:
    """What to run in place of a primitive on floats, if anything."""
    if name == "sort" and operands == 1:
        return Rule(partial(sort, axis=params["dimension"]))
    return PRIMITIVES.get(name)


def with_original_values(rule: Rule) -> Callable[..., Array]:
    """JAX's own values to the last bit, with the stand-in's derivatives."""
    stand_in, original, _ = rule
    assert original is not None
    function = jax.custom_jvp(lambda *operands: original(*operands))

    def jvp(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        moving = {k: t for k, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def moved(new: dict[int, Array]) -> Array:
            return stand_in(*(new.get(k, old) for k, old in enumerate(primals)))

        return function(*primals), jax.jvp(moved, ({k: primals[k] for k in moving},), (moving,))[1]

    function.defjvp(jvp, symbolic_zeros=True)
    return function
