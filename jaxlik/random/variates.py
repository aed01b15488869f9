"""Uniform, exponential and normal variates from random words, in arithmetic that XLA vectorises.

XLA calls the C library for each float64 logarithm and cosine, which stops the whole loop around
the call from being vectorised. The series here are as accurate, on the ranges that samplers need.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MANTISSA_BITS = 52
BITS_OF_ONE = 1023 << MANTISSA_BITS
BITS_OF_ROOT_HALF = 0x3FE6A09E667F3BCD
ATANH_SERIES = [2 / (2 * k + 1) for k in range(10)]
SINE_SERIES = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11)]


def uniform(words: Array) -> Array:
    """Uniform on the midpoints of 2**52 equal cells of (0, 1)."""
    one_to_two = lax.bitcast_convert_type(words >> 12 | np.uint64(BITS_OF_ONE), jnp.float64)
    return one_to_two - (1 - 2.0**-53)


def exponential(words: Array) -> Array:
    """Standard exponential, and never 0."""
    return -log(uniform(words))


def cosine(words: Array) -> Array:
    """Distributed as the cosine of a uniform angle."""
    turn = uniform(words) - 0.5
    return turn * polynomial(SINE_SERIES, turn * turn)


def normal(first_words: Array, second_words: Array) -> Array:
    """Standard normal, by Box and Muller's method."""
    return jnp.sqrt(2 * exponential(first_words)) * cosine(second_words)


def log(x: Array) -> Array:
    """The logarithm of finite, positive float64 values."""
    bits = lax.bitcast_convert_type(x, jnp.int64)
    exponent = (bits - BITS_OF_ROOT_HALF) >> MANTISSA_BITS
    mantissa = lax.bitcast_convert_type(bits - (exponent << MANTISSA_BITS), jnp.float64)
    s = (mantissa - 1) * (1 / (mantissa + 1))
    return exponent.astype(jnp.int32) * np.float64(math.log(2)) + s * polynomial(
        ATANH_SERIES, s * s
    )


def log1p(x: Array) -> Array:
    """log(1 + x) for finite x > -1, with the rounding of the sum put right."""
    return log(1 + x) + (x - (jnp.maximum(1 + x, 0) - 1)) / (1 + x)


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """The power series with these coefficients, the constant first, by Estrin's short chains."""
    terms: list[Any] = list(coefficients)
    while len(terms) > 1:
        pairs = [terms[i] + terms[i + 1] * x for i in range(0, len(terms) - 1, 2)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]
