"""What an expert would write by hand: jit(vmap(Newton)), warm-started, at its best batch size."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from timing import timed

# Newton's error after a step is about the square of the distance before it, so this gives 1e-4.
LAST_DISTANCE = 1e-2
BATCH_SIZES = (1, 4, 16, 64, 256, 1024, 4096, 16384, 65536)


def newton(total, start, most=50):
    """Maximise `total` by plain Newton steps. Gives the optimum and the last information."""

    def step(state):
        theta, _, _, count = state
        score, information = jax.grad(total)(theta), -jax.hessian(total)(theta)
        move = jax.scipy.linalg.solve(information, score, assume_a="pos")
        return theta + move, information, move @ score, count + 1

    def unfinished(state):
        return (state[2] > LAST_DISTANCE**2) & (state[3] < most)

    return jax.lax.while_loop(unfinished, step, (start, jnp.eye(len(start)), jnp.inf, 0))[:2]


def resampled_rows(key, n):
    return jax.random.randint(key, (n,), 0, n)


def bootstrap_refit(loglik, by_counts, maximise=newton):
    """One replicate, from a key, by gathering rows or by weighting them with counts."""

    def replicate(key, start, data):
        n = len(data["y"])
        rows = resampled_rows(key, n)
        if by_counts:
            counts = jnp.zeros(n).at[rows].add(1.0)
            return maximise(lambda theta: counts @ loglik(theta, data), start)[0]
        resample = jax.tree.map(lambda column: column[rows], data)
        return maximise(lambda theta: loglik(theta, resample).sum(), start)[0]

    return replicate


def time_batches(replicate, arguments, size, seconds):
    """The first call's time, the time for one replicate, and some keys with their results."""
    arguments = jax.device_put(arguments)

    @jax.jit
    def batch(seed, *arguments):
        keys = jax.random.split(jax.random.key(seed), size)
        return keys, jax.vmap(lambda key: replicate(key, *arguments))(keys)

    first, example = timed(lambda: jax.block_until_ready(batch(0, *arguments)))
    began, batches = time.perf_counter(), 0
    while batches < 2 or time.perf_counter() - began < seconds:
        batches += 1
        jax.tree.map(np.asarray, batch(batches, *arguments)[1])
    return first, (time.perf_counter() - began) / (batches * size), example


def best_batch(replicate, arguments, cells, seconds=0.3):
    """The least time for one replicate over batch sizes, and the size that gives it.

    `cells` is the size of one replicate's data, which rules out sizes far too small or large.
    """
    least, most = (1e4, 1e7) if jax.default_backend() == "cpu" else (1e6, 3e8)
    sizes = [size for size in BATCH_SIZES if least <= size * cells <= most] or [1]
    return min((time_batches(replicate, arguments, size, seconds)[1], size) for size in sizes)
