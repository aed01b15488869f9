"""Tests whose null distribution comes from replicates: permutation tests and the bootstrap test."""

from jaxlik.resampling.significance.functions import bootstrap_test, permutation_test
from jaxlik.resampling.significance.result import ResamplingTest

__all__ = ["ResamplingTest", "bootstrap_test", "permutation_test"]
