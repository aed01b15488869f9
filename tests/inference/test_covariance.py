"""Covariances and the delta method, for one fit and for many lanes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy import stats
from numpy.testing import assert_allclose

import jaxlik as jl
from tests import models
from tests.models import L, flat, line, unconverged

MODEL, DATA = models.birthwt_design()
X, Y = DATA["X"].to_numpy(float), DATA["y"].to_numpy(float)
GROUPS = np.random.default_rng(0).integers(25, size=189)


def test_clustered_errors_match_statsmodels():
    options = {"groups": GROUPS, "use_correction": False}
    theirs = sm.Logit(Y, X).fit(disp=0, tol=1e-13, cov_type="cluster", cov_kwds=options)
    fit = MODEL.fit(DATA, cluster=[f"clinic {g}" for g in GROUPS])
    assert_allclose(fit.cov, theirs.cov_params() * 25 / 24, rtol=1e-7)


@pytest.mark.parametrize("kind", ["opg", "sandwich", "cluster"])
def test_weights_are_repeated_rows(kind):
    weights, groups = np.array([2, 0, 1, 3, 1, 1, 2, 1]), np.array([0, 1, 2, 2, 3, 3, 4, 0])
    rows = np.repeat(np.arange(8), weights)

    def fit(rows, **options):
        options |= {"cluster": groups[rows]} if kind == "cluster" else {"cov_type": kind}
        return line.fit({name: column[rows] for name, column in L.items()}, **options)

    assert_allclose(fit(np.arange(8), weights=weights).cov, fit(rows).cov, rtol=1e-8)


def test_expected_errors_on_a_simplex():
    start, data = np.ones(3) / 3, {"group": np.arange(4), "count": [200, 50, 300, 40]}
    response = {"group": jl.integers(0, 3)}
    model = jl.Model(models.blood_terms, start, constraints=jl.simplex, response=response)
    fit = model.fit(data, weights="count", cov_type="expected")
    assert_allclose(fit.se, [0.01305423, 0.007994533, 0.0142922], atol=5e-9)
    assert_allclose(fit.cov.sum(), 0, atol=1e-15)


@pytest.mark.parametrize("cov_type", ["hessian", "expected", "opg", "sandwich"])
def test_errors_beside_a_boundary_are_those_with_it_fixed(cov_type):
    model = jl.Model(
        lambda p, d: stats.norm.logpdf(d["y"], p["a"] + p["b"] * d["x"]),
        {"a": 0.0, "b": 1.0},
        constraints={"b": jl.positive},
        response={"y": jl.real},
    )
    y = np.array([3.0, 2, 2.5, 1, 1.5, 0, 1, 0.5])
    fit = model.fit({"x": L["x"], "y": y}, cov_type=cov_type)
    variance = {"opg": 1 / y.var(), "sandwich": y.var()}.get(cov_type, 1) / 8
    assert fit.status == "boundary"
    assert_allclose(flat(fit, "se"), [np.sqrt(variance), np.nan], rtol=1e-4)


def test_unusable_covariances_are_refused_by_fit():
    total = jl.Model(lambda m, y: -jnp.sum((y - m) ** 2), 0.0)
    refusals = [
        (line, L, {"cov_type": "expected"}, "response"),
        (line, L, {"cov_type": "hc0"}, "no cov_type"),
        (line, L, {"cluster": np.zeros(8)}, "at least two"),
        (line, L, {"cluster": "x", "cov_type": "opg"}, "implies"),
        (total, L["x"], {"cov_type": "sandwich"}, "scalar total"),
    ]
    for model, data, options, message in refusals:
        with pytest.raises(jl.InputError, match=message):
            model.fit(data, **options)


def test_a_long_curve_and_its_band(compilations):
    fit, grid = line.fit(L), np.linspace(0, 9, 100_000)
    band = fit.table(of=lambda p: jax.nn.sigmoid(p["a"] + p["b"] * grid))
    design = np.column_stack([np.ones(len(grid)), grid])
    p = band["estimate"].to_numpy()
    errors = np.sqrt(((design @ fit.cov.to_numpy()) * design).sum(axis=1))
    assert_allclose(band["se"], p * (1 - p) * errors, rtol=1e-10)
    compilations.clear()
    assert band.equals(fit.table(of=lambda q: jax.nn.sigmoid(q["a"] + q["b"] * grid)))
    assert not compilations


def test_a_changed_variable_is_seen():
    fit, dose = line.fit(L), 1.0

    def predictor(p):
        return p["a"] + p["b"] * dose

    before = fit.table(of=predictor)["estimate"].item()
    dose = 2.0
    assert fit.table(of=predictor)["estimate"].item() - before == pytest.approx(fit.params["b"])


def test_only_what_the_data_determine_has_an_error():
    def of(p):
        return {"at 3": jax.nn.sigmoid(p["a"] + 3 * p["b"]), "at 4": p["a"] + 4 * p["b"]}

    y = np.array([0.0, 0, 0, 1, 1, 1, 1])
    separated = unconverged(line, {"x": np.array([1.0, 2, 3, 3, 3, 4, 5]), "y": y})
    assert_allclose(separated.table(of=of)["se"], [np.sqrt(2 / 27), np.nan], rtol=1e-5)
    collinear = unconverged(line, {"x": np.full(7, 3.0), "y": y})
    assert_allclose(collinear.table(of=of)["se"], [np.sqrt(12 / 343), np.nan], rtol=1e-5)


@pytest.mark.parametrize(
    ("of", "message"),
    [
        ("beta", "must be a function"),
        (lambda p: np.exp(p["beta"]), "NumPy"),
        (lambda p: p["gamma"], "KeyError"),
        (lambda p: p["beta"][9], "index 9 on an axis of length 9"),
    ],
)
def test_bad_functions(of, message):
    with pytest.raises(jl.InputError, match=message):
        MODEL.fit(DATA).table(of=of)
