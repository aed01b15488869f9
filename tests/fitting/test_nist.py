"""NIST's nonlinear regressions, as plain normal likelihoods with a free SD."""

import pytest

from benchmarks.nist import CURVES, Problem


@pytest.mark.parametrize("name", CURVES)
def test_both_starts_reach_the_certified_optimum(reference_data, name):
    problem = Problem(reference_data, name)
    for b in problem.starts:
        assert problem.miss(problem.model(b, "positive").fit(problem.data)) is None


@pytest.mark.parametrize("sd", [None, 1.0, 0.5, 2.0, 0.1])
def test_residuals_at_the_level_of_rounding(reference_data, sd):
    problem = Problem(reference_data, "Lanczos1")
    for b in problem.starts:
        assert problem.miss(problem.model(b, "free", sd).fit(problem.data)) is None
