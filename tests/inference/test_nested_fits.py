"""Fits against each other."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy import stats
from numpy.testing import assert_allclose

import jaxlik as jl
from tests import models
from tests.models import logistic, regression, smoking

BIRTHWT = jl.datasets.birthwt()
flat_rate = jl.Model(lambda eta, d: logistic(d["low"], eta), 0.0)


def design(*names):
    return {"X": np.column_stack([np.ones(189), *(BIRTHWT[x] for x in names)]), "y": BIRTHWT.low}


@pytest.mark.parametrize(
    ("method", "expected"), [("lr", 4.867397), ("wald", 4.851651), ("score", 4.923705)]
)
def test_a_smaller_fit_is_a_null(method, expected):
    fit = smoking.fit(BIRTHWT)
    for small in (flat_rate.fit(BIRTHWT), smoking.fit(BIRTHWT, fixed={"smoke": 0})):
        result = fit.test(small, method)
        assert (result.null, result.df) == ("smoke = 0", 1)
        assert result.statistic == pytest.approx(expected, abs=5e-7)


def test_a_sequence_of_design_matrices():
    terms = [(), ("smoke",), ("age", "smoke", "lwt")]
    fits = [regression.fit(design(*names)) for names in terms]
    table = jl.compare(*fits, nested=True)
    assert list(table) == ["df", "loglik", "aic", "bic", "statistic", "pvalue"]
    assert_allclose(table["df"], [1, 2, 4])
    assert_allclose(table["aic"][:2], [236.6719962, 233.8045995], atol=1e-7)
    gains = 2 * np.diff([fit.loglik for fit in fits])
    assert_allclose(table["statistic"], [np.nan, *gains])
    assert_allclose(table["pvalue"][1:], scipy.stats.chi2.sf(gains, [1, 2]))
    assert list(jl.compare(*fits[::-1])) == ["df", "loglik", "aic", "bic"]
    with pytest.raises(jl.InputError, match="fewer free parameters"):
        jl.compare(*fits[::-1], nested=True)


def test_tied_parameters_are_not_taken_for_fixed_ones():
    two = jl.Model(lambda m, d: stats.norm.logpdf(d["y"], m[d["g"]]), np.zeros(2))
    one = jl.Model(lambda m, d: stats.norm.logpdf(d["y"], m), 0.0)
    data = {"y": [-2.0, 0, 0, 2], "g": [0, 0, 1, 1]}
    fit, small = two.fit(data), one.fit(data)
    assert fit.test(small).statistic == pytest.approx(4)
    with pytest.raises(jl.InputError, match="as a function"):
        fit.test(small, "wald")


def test_a_special_case_in_other_parameters():
    y = np.array([0.5, 1.2, 2, 3.1, 4, 2.2])
    gamma = jl.Model(models.gamma_terms, {"shape": 2.0, "rate": 1.0}, constraints=jl.positive)
    exponential = jl.Model(lambda mean, y: -jnp.log(mean) - y / mean, 1.0)
    assert gamma.fit(y).test(exponential.fit(y), "wald").null == "shape = 1"


def test_models_that_are_not_nested():
    small = regression.fit(design("ftv"))
    with pytest.warns(UserWarning, match="not nested"):
        regression.fit(design("smoke", "lwt")).test(small)
    with pytest.raises(jl.InputError, match="higher than the larger"):
        regression.fit(design("ftv", "age")).test(regression.fit(design("smoke")))
    one, other = (smoking.fit(BIRTHWT, fixed={"smoke": value}) for value in (0.7, 0.0))
    with pytest.raises(jl.InputError, match="not nested"):
        one.test(smoking.fit(BIRTHWT, fixed={"smoke": 0.0, "intercept": other.params["intercept"]}))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (BIRTHWT.assign(low=1 - BIRTHWT.low), {}, "values of column 'low'"),
        (BIRTHWT, {"weights": np.full(189, 2.0)}, "weights differ"),
        (BIRTHWT.assign(smoke=BIRTHWT.smoke.drop(3)), {"missing": "drop"}, "189 rows.*188"),
    ],
)
def test_different_data_are_refused(data, options, message):
    with pytest.raises(jl.InputError, match=message):
        jl.compare(flat_rate.fit(BIRTHWT), smoking.fit(data, **options))
    with pytest.raises(jl.InputError, match="different data"):
        smoking.fit(data, **options).test(flat_rate.fit(BIRTHWT))


def test_dropped_rows_must_be_the_same_ones():
    def without(row):
        return smoking.fit(BIRTHWT.assign(smoke=BIRTHWT.smoke.drop(row)), missing="drop")

    with pytest.raises(jl.InputError, match="drop different rows"):
        jl.compare(without(3), without(4))
    assert len(jl.compare(without(3), smoking.fit(BIRTHWT.drop(3)))) == 2
