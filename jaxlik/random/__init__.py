"""Samplers that are slow in `jax.random` on a CPU, under its signatures and for any of its keys."""

from jaxlik.random.continuous import beta, chisquare, gamma, t
from jaxlik.random.discrete import multinomial as multinomial
from jaxlik.random.discrete import poisson
from jaxlik.random.integers import indices as indices
from jaxlik.random.shuffle import permutation

__all__ = ["beta", "chisquare", "gamma", "permutation", "poisson", "t"]
