"""Time one small fit with its standard errors: compiled, and for a model never seen before.

The model is a logistic regression with 200 rows and 6 coefficients, written in plain JAX.
"""

import time
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from iminuit import Minuit

import jaxlik as jl

ROWS, COLUMNS = 200, 6


def simulate(rows):
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(rows), rng.normal(size=(rows, COLUMNS - 1))])
    chance = 1 / (1 + np.exp(-design @ np.linspace(-0.5, 0.5, COLUMNS)))
    return {"X": design, "y": (rng.random(rows) < chance).astype(float)}


def loglik(beta, data):
    eta = data["X"] @ beta
    return data["y"] * eta - jnp.logaddexp(0.0, eta)


def loss(beta, data):
    return -loglik(beta, data).sum()


MODEL = jl.Model(loglik, np.zeros(COLUMNS))


def by_jaxlik(data):
    fit = MODEL.fit(data)
    return fit.params, fit.se


def by_iminuit(data):
    """With a NumPy likelihood and its gradient, which is quicker at this size than calling JAX."""
    design, y = data["X"], data["y"]

    def value(beta):
        eta = design @ beta
        return np.logaddexp(0, eta).sum() - y @ eta

    def gradient(beta):
        return (1 / (1 + np.exp(-design @ beta)) - y) @ design

    minuit = Minuit(value, np.zeros(COLUMNS), grad=gradient)
    minuit.errordef = Minuit.LIKELIHOOD
    minuit.migrad().hesse()
    return np.array(minuit.values), np.array(minuit.errors)


def by_optimistix(data):
    solver = optimistix.BFGS(rtol=1e-8, atol=1e-8)
    beta = optimistix.minimise(loss, solver, np.zeros(COLUMNS), args=data).value
    hessian = jax.jit(jax.hessian(loss))(beta, data)
    return np.asarray(beta), np.sqrt(np.linalg.inv(hessian).diagonal())


def compiled(run):
    data = simulate(ROWS)
    run(data)
    return min(timeit.repeat(lambda: run(data), number=20, repeat=20)) / 20


def first(run):
    """The median over new numbers of rows, each of which is traced and compiled afresh."""
    times = []
    for data in map(simulate, range(ROWS + 1, ROWS + 6)):
        began = time.perf_counter()
        run(data)
        times.append(time.perf_counter() - began)
    return np.median(times)


def main():
    data = simulate(ROWS)
    estimates, errors = by_jaxlik(data)
    print("| job | jaxlik | peer | ratio | peer's gap in standard errors |\n|---|---|---|---|---|")
    for job, measure, peer in (("compiled", compiled, by_iminuit), ("first", first, by_optimistix)):
        ours, theirs = measure(by_jaxlik), measure(peer)
        gap = np.abs((peer(data)[0] - estimates) / errors).max()
        name = peer.__name__.removeprefix("by_")
        print(f"| {job} fit | {1e3 * ours:.2f} ms | {name} {1e3 * theirs:.2f} ms |", end=" ")
        print(f"{theirs / ours:.2f} | {gap:.0e} |")


if __name__ == "__main__":
    main()
