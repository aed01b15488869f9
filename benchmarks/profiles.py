"""Time all profile limits of the full birth-weight model against iminuit's MINOS.

    python benchmarks/profiles.py [numpy] [gradient] [jax]

MINOS is given each of those objectives, by default all, and the ratio is against the fastest.
Neither side's time includes the fit or compiling.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from iminuit import Minuit
from timing import timed

import jaxlik as jl

REPEATS = 20


def terms(beta, data, xp=jnp):
    eta = data["X"] @ beta
    return data["y"] * eta - xp.logaddexp(0.0, eta)


def birth_weights():
    frame = jl.datasets.birthwt()
    frame = frame.assign(intercept=1.0, race2=frame.race == 2, race3=frame.race == 3)
    names = ["intercept", "age", "lwt", "race2", "race3", "smoke", "ptl", "ht", "ui"]
    return {"X": frame[names].to_numpy(float), "y": frame.low.to_numpy(float)}


def best_time(prepare, run):
    """The least time of `run(prepare())`, and its result."""
    return min((timed(run, prepare()) for _ in range(REPEATS)), key=lambda pair: pair[0])


def minos(cost, gradient, size):
    def fitted():
        minuit = Minuit(cost, np.zeros(size), grad=gradient)
        minuit.errordef = Minuit.LIKELIHOOD
        return minuit.migrad().hesse()

    def limits(minuit):
        errors = minuit.minos(cl=0.95).merrors.values()
        return np.array([[error.min + error.lower, error.min + error.upper] for error in errors])

    return best_time(fitted, limits)


def main():
    data = birth_weights()
    size = data["X"].shape[1]
    model = jl.Model(terms, np.zeros(size))
    ours, limits = best_time(lambda: model.fit(data), lambda fit: fit.confint(method="profile"))
    errors = model.fit(data).se[:, None]

    def cost(beta):
        return -terms(beta, data, np).sum()

    def gradient(beta):
        return (1 / (1 + np.exp(-data["X"] @ beta)) - data["y"]) @ data["X"]

    compiled = jax.jit(lambda beta: -terms(beta, data).sum())
    peers = {
        "numpy": ("MINOS, NumPy", cost, None),
        "gradient": ("MINOS, NumPy with a gradient", cost, gradient),
        "jax": ("MINOS, JAX with a gradient", compiled, jax.jit(jax.grad(compiled))),
    }
    print(f"{'':32}{'ms':>8}{'largest gap from jaxlik, in SEs':>34}")
    print(f"{'jaxlik':32}{1e3 * ours:8.2f}")
    times = []
    for label, *functions in (peers[name] for name in sys.argv[1:] or peers):
        seconds, theirs = minos(*functions, size)
        gap = np.abs((theirs - limits.to_numpy()) / errors).max()
        print(f"{label:32}{1e3 * seconds:8.2f}{gap:34.1e}")
        times.append(seconds)
    print(f"jaxlik takes {ours / min(times):.2f} of the time of the fastest MINOS.")


if __name__ == "__main__":
    main()
