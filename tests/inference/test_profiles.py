"""Profile limits where the likelihood is awkward. Each is checked by a separate, plain fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from jax.scipy import stats
from numpy.testing import assert_allclose

import jaxlik as jl
from tests import models
from tests.models import L, line, unconverged

CUT = scipy.stats.chi2.ppf(0.95, 1)


def profile(fit, **options):
    return fit.confint(method="profile", **options).to_numpy()


def assert_at_cut_off(model, data, fit, names):
    limits = fit.confint(method="profile")
    for name in names:
        for limit in limits.loc[name]:
            held = model.fit(data, fixed={name: limit})
            assert 2 * (fit.loglik - held.loglik) == pytest.approx(CUT, abs=1e-6)


def test_a_separated_slope_has_one_finite_limit():
    data = {"x": np.array([0.0, 0, 0, 0, 1, 1, 1]), "y": np.array([0.0, 1, 0, 1, 1, 1, 1])}
    fit = unconverged(line, data)
    (low, high), (lower, upper) = profile(fit)
    assert upper == np.inf
    assert 2 * (fit.loglik - line.fit(data, fixed={"b": lower}).loglik) == pytest.approx(CUT)
    assert 8 * np.log(np.cosh(high / 2)) == pytest.approx(CUT)
    assert low == pytest.approx(-high)
    odds = profile(fit, of=lambda p: jnp.exp(jnp.array([p["b"], -p["b"]])))
    assert_allclose(odds, [[np.exp(lower), np.inf], [0, np.exp(-lower)]], rtol=1e-6)


def test_complete_separation():
    data = {"x": np.arange(1.0, 7), "y": np.array([0.0, 0, 0, 1, 1, 1])}
    (a_low, a_high), (b_low, b_high) = profile(unconverged(line, data))
    assert (a_low, b_high) == (-np.inf, np.inf)
    for fixed in ({"a": a_high}, {"b": b_low}):
        assert -2 * line.fit(data, fixed=fixed).loglik == pytest.approx(CUT, abs=1e-6)


def test_a_ridge_is_unbounded_but_its_neighbour_is_not():
    design = np.column_stack([np.ones(8), L["x"], 0.1 * L["x"]])
    limits = profile(unconverged(models.regression, {"X": design, "y": L["y"]}))
    assert_allclose(limits, [profile(line.fit(L))[0], *[[-np.inf, np.inf]] * 2], rtol=1e-6)


@pytest.mark.parametrize("constraints", [None, jl.positive])
@pytest.mark.parametrize("y", [[0, 1, 3, 7, 3, 1, 6, 3], [2, 3, 3, 4, 3, 2, 4, 3]])
@pytest.mark.filterwarnings("ignore:No finite maximum")
def test_a_side_that_levels_off(y, constraints):
    model = jl.Model(
        lambda p, y: models.negative_binomial(y, p["mean"], p["size"]),
        {"mean": 1.0, "size": 1.0},
        constraints=constraints,
    )
    fit = model.fit(y)
    (low, high), (size, upper) = profile(fit)
    assert upper == np.inf

    def fall(mean, size):
        return 2 * (fit.loglik - scipy.stats.nbinom.logpmf(y, size, size / (size + mean)).sum())

    assert fall(3, size) == pytest.approx(CUT, abs=1e-4)
    for mean in (low, high):
        least = min(fall(mean, each) for each in np.geomspace(0.5, 1e7, 1000))
        assert least == pytest.approx(CUT, abs=1e-3)


@pytest.mark.parametrize(("scale", "shift"), [(1e9, 0), (1e-9, 0), (1, 2000)])
def test_units_do_not_matter(scale, shift):
    fit = line.fit({"x": L["x"] * scale + shift, "y": L["y"]})
    assert_allclose(profile(fit)[1] * scale, profile(line.fit(L))[1], rtol=1e-6)


def test_an_effective_dose():
    frame = jl.datasets.birthwt()
    data = {"x": frame.lwt.to_numpy(float), "y": frame.low.to_numpy(float)}
    fit = line.fit(data)
    for dose in profile(fit, of=lambda p: (-1 - p["a"]) / p["b"])[0]:
        best = scipy.optimize.minimize_scalar(
            lambda b, dose=dose: -np.sum(models.logistic(data["y"], b * (data["x"] - dose) - 1)),
            (-0.02, 0),
        )
        assert 2 * (fit.loglik + best.fun) == pytest.approx(CUT, abs=1e-6)
    # With a slope that may be zero, no dose is ruled out.
    assert_allclose(profile(line.fit(L), of=lambda p: -p["a"] / p["b"]), [[-np.inf, np.inf]])


def test_a_simplex_with_an_empty_cell():
    model = jl.Model(lambda p, y: jnp.log(p)[y], np.ones(3) / 3, constraints=jl.simplex)
    limits = profile(model.fit(np.repeat([0, 1], [3, 7])))
    assert_allclose(limits[2], [0, -np.expm1(-CUT / 20)], atol=1e-8)
    falls = scipy.stats.binom.logpmf(3, 10, 0.3) - scipy.stats.binom.logpmf(3, 10, limits[0])
    assert_allclose(2 * falls, CUT, atol=1e-6)
    fit = model.fit(np.repeat([0, 1, 2], [4, 3, 3]))
    low = profile(fit)[0, 0]
    assert_allclose(profile(fit, of=lambda p: p[0] * (1 - p[0])), [[low * (1 - low), 0.25]])


def test_ordered_cut_points():
    def loglik(cuts, y):
        return jnp.log(jnp.diff(jax.nn.sigmoid(cuts), prepend=0.0, append=1.0))[y]

    model, y = jl.Model(loglik, [-1.0, 0, 1], constraints=jl.ordered), np.repeat(range(4), 5)
    assert_at_cut_off(model, y, model.fit(y), ["theta[1]"])


def test_a_covariance_matrix():
    y = np.random.default_rng(0).multivariate_normal([0, 0], [[2, 0.9], [0.9, 1]], 15)

    def loglik(cov, y):
        (a, b), (_, c) = cov
        form = c * y[:, 0] ** 2 - 2 * b * y[:, 0] * y[:, 1] + a * y[:, 1] ** 2
        return -0.5 * (jnp.log(a * c - b * b) + form / (a * c - b * b))

    model = jl.Model(loglik, np.eye(2), constraints=jl.positive_definite)
    fit = model.fit(y)
    assert_at_cut_off(model, y, fit, ["theta[0,1]"])
    ratios = np.mean(y[:, 1] ** 2) / profile(fit)[3]
    assert_allclose(15 * (ratios - 1 - np.log(ratios)), CUT, atol=1e-6)


def test_a_fixed_parameter_stays_fixed():
    limits = profile(models.normal.fit([1.0, 2, 3, 6], fixed={"sd": 2.0}))
    assert_allclose(limits, [[3 - CUT**0.5, 3 + CUT**0.5], [2, 2]])


def test_an_undeclared_end_of_the_support():
    model = jl.Model(lambda v, y: stats.norm.logpdf(y, 0, jnp.hypot(1, jnp.sqrt(v))), 1.0)
    assert profile(model.fit([1.0, -2, 1.5, 0.3]))[0, 0] == 0


def test_a_better_optimum_is_reported():
    fit = jl.Model(lambda m, y: stats.cauchy.logpdf(y, m), 0.0).fit([0.0, 0.1, 4, 4.1, 4.2])
    assert fit.params < 2
    with pytest.warns(jl.ConvergenceWarning, match="better optimum"):
        assert profile(fit)[0, 1] > 4.2


def test_a_fit_without_a_maximum_has_no_profile():
    fit = unconverged(line, L, max_iter=1)
    with pytest.warns(jl.ConvergenceWarning, match="needs a maximum"):
        assert np.isnan(profile(fit)).all()
