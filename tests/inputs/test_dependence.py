"""Counts stand for gathered rows only if no row reaches another's term."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlik.likelihood.dependence import Dependence, dependence
from jaxlik.likelihood.preparation import prepare

rng = np.random.default_rng(0)
DATA = {"x": rng.normal(size=12), "X": rng.normal(size=(12, 12)), "g": np.arange(12) % 2}
OUTSIDE = rng.normal(size=12)


def scanned(b, x):
    return jax.lax.scan(lambda carry, value: (0.5 * carry + value, carry * b), 0.0, x)[1]


CASES = {
    "plain": (lambda b, d: -((d["x"] - b[0]) ** 2), True, Dependence.NONE),
    "square design": (lambda b, d: jnp.exp(d["X"] @ jnp.tile(b, 6)), True, Dependence.NONE),
    "indexed": (lambda b, d: b[d["g"]] * d["X"][:, 3], True, Dependence.NONE),
    "classes": (
        lambda b, d: jax.nn.logsumexp(d["x"][:, None] * b, axis=1),
        True,
        Dependence.NONE,
    ),
    "picked by row number": (
        lambda b, d: (d["x"][:, None] * b)[jnp.arange(len(d["x"])), d["g"]],
        False,
        Dependence.NONE,
    ),
    "centred": (lambda b, d: b[0] * (d["x"] - d["x"].mean()), False, Dependence.SYMMETRIC),
    "scaled by the maximum": (
        lambda b, d: b[0] * d["x"] / d["x"].max(),
        False,
        Dependence.SYMMETRIC,
    ),
    "risk sets": (
        lambda b, d: jnp.log((d["x"][:, None] <= d["x"]) @ jnp.exp(b[0] * d["g"])),
        False,
        Dependence.SYMMETRIC,
    ),
    "total": (lambda b, d: jnp.sum(b[0] * d["x"]), False, Dependence.SYMMETRIC),
    "lagged": (lambda b, d: (d["x"] - b[0] * jnp.roll(d["x"], 1)) ** 2, False, Dependence.ORDERED),
    "shortened": (lambda b, d: d["x"][1:] * d["x"][:-1] * b[0], False, Dependence.ORDERED),
    "cumulative": (lambda b, d: b[0] * jnp.cumsum(d["x"]), False, Dependence.ORDERED),
    "recursive": (lambda b, d: scanned(b[0], d["x"]), False, Dependence.ORDERED),
    "trend": (lambda b, d: b[0] * d["x"] * jnp.arange(len(d["x"])), False, Dependence.ORDERED),
    "column from outside": (lambda b, d: b[0] * d["x"] * OUTSIDE, False, Dependence.ORDERED),
}


@pytest.mark.parametrize("case", CASES)
def test_dependence(case):
    loglik, is_proved, expected = CASES[case]
    problem = prepare(loglik, DATA, np.array([0.0, 1.0]), ())
    assert (problem.reading.is_rowwise and not problem.is_total) == is_proved
    assert dependence(problem, problem.anchor) is expected
