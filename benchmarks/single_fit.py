"""Time one small fit with its standard errors, for models of 200 rows and 6 parameters.

    python benchmarks/single_fit.py [compiled | first] [model ...]

`compiled` is against iminuit with HESSE, and `first` against optimistix and `jax.hessian` with
compiling included. Name either, and any of the models, to run only those.
"""

import sys
import timeit

import jax
import numpy as np
from isolation import isolated
from timing import timed
from workloads import workload

import jaxlik as jl

ROWS, SIZE = 200, 6
MODELS = ("logistic", "poisson", "negative binomial", "weibull", "student t")
ACCURACY = 1e-4  # standard errors


def by_jaxlik(loglik, start):
    model = jl.Model(loglik, start)

    def run(data):
        fit = model.fit(data)
        return fit.params, fit.se

    return run


def minuit_fit(value, start, gradient):
    from iminuit import Minuit

    minuit = Minuit(value, start, grad=gradient)
    minuit.errordef, minuit.strategy = Minuit.LIKELIHOOD, 0  # HESSE follows anyway
    minuit.tol = 500 * ACCURACY**2  # it stops when half the squared distance is under tol / 1000
    minuit.migrad().hesse()
    return np.array(minuit.values), np.array(minuit.errors)


def by_iminuit(loglik, start):
    """On the same JAX function and its gradient, both compiled, with the data on the device."""

    def loss(theta, *columns):
        return -loglik(theta, dict(zip(names, columns, strict=True))).sum()

    names, value, gradient = [], jax.jit(loss), jax.jit(jax.grad(loss))

    def run(data):
        names[:], columns = data, jax.device_put(list(data.values()))
        return minuit_fit(
            lambda theta: float(value(theta, *columns)),
            start,
            lambda theta: np.asarray(gradient(theta, *columns)),
        )

    return run


def logistic_by_hand(data):
    """iminuit on a likelihood and a gradient that were worked out by hand in NumPy."""
    design, y = data["X"], data["y"]

    def value(beta):
        eta = design @ beta
        return np.logaddexp(0, eta).sum() - y @ eta

    def gradient(beta):
        return (1 / (1 + np.exp(-design @ beta)) - y) @ design

    return minuit_fit(value, np.zeros(SIZE), gradient)


def by_optimistix(loglik, start):
    """The solver and the Hessian in one `jit`, which compiles sooner than the two apart."""
    import optimistix

    def loss(theta, data):
        return -loglik(theta, data).sum()

    @jax.jit
    def solve(data):
        theta = optimistix.minimise(loss, optimistix.BFGS(1e-6, 1e-6), start, args=data).value
        return theta, jax.hessian(loss)(theta, data)

    def run(data):
        theta, hessian = jax.device_get(solve(data))
        return theta, np.sqrt(np.linalg.inv(hessian).diagonal())

    return run


def report(job, name, peer, times, results):
    (ours, theirs), ((estimates, errors), (other, _)) = times, results
    gap = np.abs((other - estimates) / errors).max()
    print(f"| {job} | {name} | {1e3 * ours:.2f} | {peer} | {1e3 * theirs:.2f} |", end=" ")
    print(f"{theirs / ours:.2f} | {gap:.0e} |", flush=True)


def compiled(name):
    loglik, start, data = workload(name, ROWS, SIZE)
    peers = {"iminuit": by_iminuit(loglik, start)}
    if name == "logistic":
        peers["iminuit, NumPy by hand"] = logistic_by_hand
    for label, peer in peers.items():
        runs = by_jaxlik(loglik, start), peer
        results = [run(data) for run in runs]
        rounds = [[timeit.timeit(lambda r=r: r(data), number=5) for r in runs] for _ in range(20)]
        report("compiled", name, label, np.min(rounds, axis=0) / 5, results)


def first_fits(library, name):
    """The time of a process's first fit, and of one that follows a fit of another model."""
    times = []
    for each, rows in ((name, ROWS), (MODELS[MODELS.index(name) - 1], ROWS + 1)):
        loglik, start, data = workload(each, rows, SIZE)
        times.append((each, *timed(library(loglik, start), data)))
    return times


def first(name):
    sides = [isolated(first_fits, library, name)[0] for library in (by_jaxlik, by_optimistix)]
    for job, ours, theirs in zip(("first, new process", "first"), *sides, strict=True):
        report(job, ours[0], "optimistix", (ours[1], theirs[1]), (ours[2], theirs[2]))


def main():
    print("| job | model | jaxlik, ms | peer | peer, ms | ratio | gap in standard errors |")
    print("|---|---|---|---|---|---|---|")
    jobs = [job for job in (compiled, first) if job.__name__ in sys.argv] or (compiled, first)
    for job in jobs:
        for name in [name for name in MODELS if name in sys.argv] or MODELS:
            job(name)


if __name__ == "__main__":
    main()
