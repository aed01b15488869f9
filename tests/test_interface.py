"""The promised names and arguments exist, and the reference documents them."""

import dataclasses
import inspect
import pkgutil
import re
from operator import attrgetter
from pathlib import Path

import pytest

import jaxlik as jl

REFERENCE = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
DOCUMENTED = [pkgutil.resolve_name(path) for path in re.findall(r"(?m)^::: (\S+)", REFERENCE)]

RUN = "seed=None, progress=None, batch_size=None, checkpoint=None, executor=None"
# More arguments may be added. A default of ... may be anything.
SIGNATURES = {
    "Model": "loglik, start, *, constraints=None, response=None, simulator=None",
    "Model.fit": "self, data, *, method='newton', start=None, fixed=None, weights=None, "
    "cov_type='hessian', cluster=None, missing='raise', n_starts=1, seed=0, tol=..., max_iter=...",
    "Model.fit_many": "self, data, *, each",
    "Model.score": "self, params, data",
    "Model.information": "self, params, data, expected=False",
    "Fit.table": "self, level=0.95, *, of=None",
    "Fit.confint": "self, level=0.95, method='wald', *, of=None",
    "Fit.test": "self, null, method=None, *, alternative='two-sided'",
    "Fit.simulate": "self, seed",
    "compare": "*fits, nested=False",
    "mixture": "joint",
    "coefficients": "X",
    "interval": "low, high",
    "integers": "low, high",
    "bootstrap": "statistic, data, *, of=None, n_resamples=9999, kind=..., strata=None, "
    f"cluster=None, block_length=None, {RUN}",
    "Bootstrap.confint": "self, level=0.95, method=None",
    "permutation_test": "statistic, data, *, null=None, permute=None, flip=None, strata=None, "
    f"alternative='two-sided', n_resamples=9999, {RUN}",
    "bootstrap_test": f"fit, null, *, {RUN}",
    "study": f"generate, estimators, *, truth, grid=None, n_simulations=1000, level=0.95, {RUN}",
    "estimator": "model, interval='wald', of=None",
    "Estimate": "value, *, se=..., lower=..., upper=...",
    "power": f"generate, test, *, grid=None, alpha=0.05, n_simulations=1000, {RUN}",
    "tester": "model, null, method",
    "sample_size": f"generate, test, *, between, power=0.8, alpha=0.05, n_simulations=..., {RUN}",
    "calibrate": f"fit, *, n_simulations=1000, {RUN}",
}
DOMAINS = "real positive unit_interval simplex ordered positive_definite binary counts"
MODULES = {
    "plot": "likelihood surface profile history bootstrap permutation study power ecdf",
    "random": "gamma beta chisquare t poisson permutation",
    "stats": "median quantile trim_mean t_cdf t_ppf",
    "special": "softplus betaln betainc gammainc gammaincc",
    "datasets": "birthwt muon mice blood_groups",
}
REPLICATES = "replicates status n_failed sample table"
MEMBERS = {
    "Fit": "params se names cov loglik aic bic nobs status converged message history",
    "TestResult": "statistic df pvalue",
    "ManyFits": "status table test __getitem__",
    "Mixture": "posterior",
    "Bootstrap": REPLICATES,
    "ResamplingTest": f"{REPLICATES} statistic pvalue exact",
    "Study": REPLICATES,
    "Power": REPLICATES,
    "SampleSize": f"{REPLICATES} n power power_mcse",
    "Calibration": REPLICATES,
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_takes_the_promised_arguments(name):
    actual = inspect.signature(attrgetter(name)(jl)).parameters
    promised = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    for position, wanted in enumerate(promised.values()):
        found = actual[wanted.name]
        if wanted.kind is not wanted.KEYWORD_ONLY:
            assert (list(actual).index(wanted.name), found.kind) == (position, wanted.kind)
        if wanted.default is ...:
            assert found.default is not found.empty
        elif wanted.default is not wanted.empty:
            assert found.default == wanted.default


@pytest.mark.parametrize("name", MEMBERS)
def test_a_documented_result_has_the_promised_members(name):
    (result,) = [each for each in DOCUMENTED if each.__name__ == name]
    fields = dataclasses.fields(result) if dataclasses.is_dataclass(result) else ()
    assert set(MEMBERS[name].split()) <= {*dir(result), *(field.name for field in fields)}


@pytest.mark.parametrize("module", MODULES)
def test_a_module_exports_the_promised_functions(module):
    exported = getattr(jl, module).__all__
    assert set(MODULES[module].split()) <= set(exported)
    for name in exported:
        function = getattr(getattr(jl, module), name)
        assert inspect.getdoc(function), name
        assert module != "plot" or "ax" in inspect.signature(function).parameters


def test_every_public_name_is_in_the_reference():
    promised = {name.split(".")[0] for name in SIGNATURES} | {*DOMAINS.split(), *MODULES}
    assert promised | {"Samples", "InputError", "ConvergenceWarning"} <= set(jl.__all__)
    for name in jl.__all__:
        if name in DOMAINS.split():
            assert f"| `jl.{name}` |" in REFERENCE
        else:
            assert getattr(jl, name) in DOCUMENTED and getattr(jl, name).__doc__, name


def test_errors_and_statuses_are_of_the_promised_kinds():
    assert issubclass(jl.InputError, ValueError) and issubclass(jl.ConvergenceWarning, Warning)
    verdicts = {"converged", "boundary", "diverged", "unidentified", "stalled", "max_iter"}
    assert verdicts <= set(jl.Status)
