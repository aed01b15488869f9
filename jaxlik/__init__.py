"""Write a log-likelihood in JAX; get fits, inference, resampling and simulation studies."""

import jax

jax.config.update("jax_enable_x64", True)

from jaxlik import datasets, random, special, stats
from jaxlik.comparison import compare
from jaxlik.errors import ConvergenceWarning, InputError
from jaxlik.fit import Fit
from jaxlik.inference.outcome import TestResult
from jaxlik.inputs.domains import (
    binary,
    counts,
    integers,
    interval,
    ordered,
    positive,
    positive_definite,
    real,
    simplex,
    unit_interval,
)
from jaxlik.inputs.layout import coefficients
from jaxlik.inputs.source import Samples
from jaxlik.likelihood.mixture import mixture
from jaxlik.model import Model
from jaxlik.resampling.bootstrap import Bootstrap, bootstrap
from jaxlik.resampling.significance import ResamplingTest, bootstrap_test, permutation_test
from jaxlik.solvers.status import Status

__all__ = [
    "Bootstrap",
    "ConvergenceWarning",
    "Fit",
    "InputError",
    "Model",
    "ResamplingTest",
    "Samples",
    "Status",
    "TestResult",
    "binary",
    "bootstrap",
    "bootstrap_test",
    "coefficients",
    "compare",
    "counts",
    "datasets",
    "integers",
    "interval",
    "mixture",
    "ordered",
    "permutation_test",
    "positive",
    "positive_definite",
    "random",
    "real",
    "simplex",
    "special",
    "stats",
    "unit_interval",
]
