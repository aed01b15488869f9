"""Pictures of fits. Each function draws on `ax=`, or on a new figure, and returns the axes."""

from jaxlik.plot.convergence import history
from jaxlik.plot.curves import likelihood
from jaxlik.plot.null_distribution import permutation
from jaxlik.plot.profiles import profile
from jaxlik.plot.surfaces import surface

__all__ = ["history", "likelihood", "permutation", "profile", "surface"]
