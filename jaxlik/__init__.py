"""Write a log-likelihood in JAX; get fits, inference, resampling and simulation studies."""

import jax

jax.config.update("jax_enable_x64", True)

from jaxlik import datasets, plot, random, special, stats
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
from jaxlik.studies.calibration import calibrate
from jaxlik.studies.estimators import estimator
from jaxlik.studies.functions import Estimate
from jaxlik.studies.performance import study
from jaxlik.studies.rejection import power, tester
from jaxlik.studies.search import sample_size

__all__ = [
    "Bootstrap",
    "ConvergenceWarning",
    "Estimate",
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
    "calibrate",
    "coefficients",
    "compare",
    "counts",
    "datasets",
    "estimator",
    "integers",
    "interval",
    "mixture",
    "ordered",
    "permutation_test",
    "plot",
    "positive",
    "positive_definite",
    "power",
    "random",
    "real",
    "sample_size",
    "simplex",
    "special",
    "stats",
    "study",
    "tester",
    "unit_interval",
]
