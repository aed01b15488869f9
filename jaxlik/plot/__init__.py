"""Pictures of results. Each function draws on `ax=`, or on a new figure, and returns the axes."""

from jaxlik.plot.convergence import history
from jaxlik.plot.curves import likelihood
from jaxlik.plot.empirical import ecdf
from jaxlik.plot.null_distribution import permutation
from jaxlik.plot.performance import study
from jaxlik.plot.power_curves import power
from jaxlik.plot.profiles import profile
from jaxlik.plot.sampling_distribution import bootstrap
from jaxlik.plot.surfaces import surface

__all__ = [
    "bootstrap",
    "ecdf",
    "history",
    "likelihood",
    "permutation",
    "power",
    "profile",
    "study",
    "surface",
]
