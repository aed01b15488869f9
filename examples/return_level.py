"""The 100-year flood from 60 simulated annual maxima, where a Wald interval misleads."""

import jax.numpy as jnp
import numpy as np
from scipy.stats import genextreme

import jaxlik as jl

metres = genextreme(c=-0.15, loc=4, scale=0.5).rvs(60, random_state=np.random.default_rng(4))


def loglik(params, y):
    """The generalised extreme value density. It is NaN off its support, which the solver avoids."""
    z = (y - params["location"]) / params["scale"]
    gumbel = jnp.log1p(params["shape"] * z) / params["shape"]
    return -jnp.log(params["scale"]) - (1 + params["shape"]) * gumbel - jnp.exp(-gumbel)


def flood(params):
    gumbel = -jnp.log(-jnp.log(1 - 1 / 100))
    z = jnp.expm1(params["shape"] * gumbel) / params["shape"]
    return {"100-year level": params["location"] + params["scale"] * z}


def start(y):
    return {"location": y.mean(), "scale": y.std(), "shape": 0.1}


fit = jl.Model(loglik, start, constraints={"scale": jl.positive}).fit(metres)
print("Simulated maxima, whose true 100-year level is 7.31", fit, sep="\n\n")
print("\nDelta method", fit.table(of=flood)[["estimate", "se", "lower", "upper"]], sep="\n")
print("\nProfile", fit.confint(method="profile", of=flood), sep="\n")

jl.plot.profile(fit, of=flood).figure.savefig("return_level.png")
