"""How the benchmarks time a call."""

import time

import jax


def timed(function, *arguments, **options):
    """The seconds that one call takes, and its result."""
    began = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - began, result


def seconds(function, *arguments, **options):
    """The seconds that one call takes."""
    return timed(function, *arguments, **options)[0]


def least_seconds(function, *arguments, repeats=3):
    """The least time of several calls, each with the wait for any JAX arrays that it gives."""
    return min(seconds(lambda: jax.block_until_ready(function(*arguments))) for _ in range(repeats))


def compile_for(function, *arguments):
    """A JAX function compiled ahead for these arguments, so that this can be timed apart."""
    return jax.jit(function).lower(*arguments).compile()
