"""Every method reaches the same answer and the same verdict, by its own iterates."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxlik as jl
from tests import models
from tests.models import L, flat, unconverged

line = jl.Model(models.line.loglik, models.line.start, response={"y": jl.binary})
QUASI = {"x": np.repeat([0.0, 1], 4), "y": np.array([0.0, 1, 0, 1, 1, 1, 1, 1])}
METHODS = ["fisher", "bfgs", "lbfgs", "bhhh", pytest.param(optax.adam(0.1), id="adam")]
muon = jl.Model(
    lambda alpha, d: jnp.log((1 + alpha * d["x"]) / 2), 0.6, response={"x": jl.interval(-1, 1)}
)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e9, 0), (1e-9, 0), (1, 2000)])
def test_same_answer_in_any_units(method, scale, shift):
    fit = line.fit({"x": L["x"] * scale + shift, "y": L["y"]}, method=method)
    assert fit.status == "converged"
    assert fit.loglik == pytest.approx(-4.224790537, abs=1e-9)
    assert_allclose([fit.params["b"], fit.se["b"]], np.array([0.59408436, 0.43224158]) / scale)


@pytest.mark.parametrize("method", METHODS)
def test_iterates_have_no_units(method):
    plain = line.fit(L, method=method).history
    scaled = line.fit({"x": L["x"] * 1e6, "y": L["y"]}, method=method).history
    assert_allclose(scaled["b"][:5] * 1e6, plain["b"][:5], rtol=1e-4, atol=1e-9)
    if method != "fisher":  # which is Newton's method for a logit
        assert abs(plain["b"][2] - line.fit(L).history["b"][2]) > 1e-3


@pytest.mark.parametrize("method", METHODS)
def test_same_verdicts(method):
    separated = unconverged(line, {"x": L["x"], "y": np.repeat([0.0, 1], 4)}, method=method)
    assert separated.status == "diverged"
    assert np.isnan(flat(separated, "se")).all()
    quasi = unconverged(line, QUASI, method=method)
    assert "b to +inf" in quasi.message
    assert_allclose([quasi.params["a"], quasi.se["a"], quasi.loglik], [0, 1, -2.772589], atol=1e-6)
    constant = unconverged(line, {"x": np.full(8, 3.0), "y": QUASI["y"]}, method=method)
    assert constant.status == "unidentified"


@pytest.mark.parametrize("method", METHODS)
def test_iterations_run_out(method):
    fit = unconverged(line, L, method=method, max_iter=2)
    assert (fit.status, len(fit.history)) == ("max_iter", 3)


def poisson_line(p, d):
    return models.poisson_terms(jnp.exp(p[0] + p[1] * d["x"]), d["y"])


@pytest.mark.parametrize("method", METHODS)
def test_an_overflowing_step(method):
    model = jl.Model(poisson_line, np.zeros(2), response={"y": jl.counts})
    y = [900, 1100, 1250, 1600, 1900, 2300, 2700, 3400]
    fit = model.fit({"x": L["x"], "y": y}, method=method)
    assert_allclose(fit.params, [6.604244552, 0.18891811], atol=1e-9)


def test_fisher_scoring_iterates():
    data = jl.datasets.muon()
    fit = muon.fit(data, method="fisher", cov_type="expected")
    iterates = [0.6, 0.49914493, 0.49457637, 0.49439972, 0.49439293, 0.49439267]
    assert_allclose(fit.history["theta"][:6], iterates, atol=5e-9, rtol=0)
    information = [muon.information(alpha, data, expected=True)[0, 0] for alpha in iterates]
    expected = [12.937108, 11.825792, 11.785173, 11.783616, 11.783556, 11.783554]
    assert_allclose(information, expected, atol=5e-7)
    assert_allclose([fit.params, fit.se], [0.49439266, 0.2913143], atol=5e-8)


def test_bhhh_steps_by_the_outer_product():
    x = jl.datasets.muon()["x"].to_numpy()
    scores = x / (1 + 0.6 * x)
    history = muon.fit({"x": x}, method="bhhh").history
    assert history["theta"][1] == pytest.approx(0.6 + scores.sum() / (scores @ scores))


@pytest.mark.parametrize("optimiser", [optax.sgd(0.3), optax.sgd(50.0), optax.lbfgs()])
def test_other_optax_optimisers(optimiser):
    fit = muon.fit(jl.datasets.muon(), method=optimiser)
    assert_allclose([fit.params, fit.se], [0.49439266, 0.2970817], atol=5e-8)


def test_what_a_method_needs_is_said():
    with pytest.raises(jl.InputError, match=r"response.*simulator"):
        models.line.fit(L, method="fisher")
    with pytest.raises(jl.InputError, match=r"jl\.mixture"):
        line.fit(L, method="em")
    with pytest.raises(jl.InputError, match="scalar total"):
        jl.Model(lambda m, y: -jnp.sum((y - m) ** 2), 0.0).fit([1.0, 2], method="bhhh")
    with pytest.raises(jl.InputError, match="Did you mean 'bfgs'"):
        line.fit(L, method="bfsg")
    with pytest.raises(jl.InputError, match="an optax optimiser"):
        line.fit(L, method=optax.adam)
