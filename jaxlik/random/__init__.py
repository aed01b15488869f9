"""Samplers that are slow in `jax.random` on a CPU, under its signatures and for any of its keys."""

from jaxlik.random.integers import counts as counts
from jaxlik.random.integers import indices as indices
from jaxlik.random.shuffle import permutation

__all__ = ["permutation"]
