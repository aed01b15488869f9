"""betaln and the incomplete beta and gamma functions, against mpmath, SciPy and closed forms."""

from functools import cache

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import scipy.special

from jaxlik.special import betainc, betaln, gammainc, gammaincc

ROWS = 200


@cache
def compiled(function):
    def value_and_gradient(point):
        return jnp.hstack(jax.value_and_grad(lambda point: function(*point))(point))

    def all_orders(point):
        both, rows = jax.vmap(
            lambda step: jax.jvp(value_and_gradient, (point,), (step,)), out_axes=(None, 0)
        )(jnp.eye(len(point)))
        return both[0], both[1:], rows[:, 1:]

    return jax.jit(jax.vmap(all_orders))


def orders(function, points):
    """Values, gradients and Hessians, padded to one shape so that each function compiles once."""
    points = np.asarray(points, float)
    results = compiled(function)(np.resize(points, (ROWS, points.shape[1])))
    return [np.asarray(result)[: len(points)] for result in results]


def assert_matches(function, truth, point, rtol=1e-10, atol=0):
    units = np.eye(len(point), dtype=int)

    @cache
    def derivative(*order):
        return float(mp.diff(truth, [mp.mpf(x) for x in point], order, h=1e-16 * min(point)))

    with mp.workdps(30):
        value = derivative(*[0] * len(point))
        gradient = [derivative(*i.tolist()) for i in units]
        hessian = [[derivative(*(i + j).tolist()) for j in units] for i in units]
    for got, want in zip(orders(function, [point]), (value, gradient, hessian), strict=True):
        np.testing.assert_allclose(got[0], want, rtol=rtol, atol=atol)


def true_gammainc(a, x):
    factor = mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1))
    return factor * mp.hyp1f1(1, a + 1, x, maxterms=10**6)


def true_betainc(a, b, x):
    factor = x**a * (1 - x) ** b / (a * mp.beta(a, b))
    return factor * mp.hyp2f1(a + b, 1, a + 1, x, maxterms=10**6)


@pytest.mark.parametrize(
    "point", [(2, 2), (7, 7), (0.3, 4.9), (5, 1e-3), (1e-3, 1e5), (1e9, 3), (4e4, 1e5)], ids=str
)
def test_betaln(point):
    assert_matches(betaln, lambda a, b: mp.log(mp.beta(a, b)), point)


def test_betaln_outside_the_positive_quadrant():
    points = np.array([(-0.5, 2), (-2.5, 30), (0, 3), (np.nan, 1)])
    np.testing.assert_allclose(orders(betaln, points)[0], scipy.special.betaln(*points.T))


@pytest.mark.parametrize(
    "point",
    [(1e-3, 1e-9), (1e-3, 0.9), (1, 1e-12), (2, 3), (3, 4.5), (5, 2), (40, 0.01), (1e5, 99900),
     (1e5, 100002), (1e5, 92000)],
    ids=str,
)  # fmt: skip
def test_gammainc(point):
    assert_matches(gammainc, true_gammainc, point)


@pytest.mark.parametrize(
    "point", [(1e-3, 1), (1e-3, 1.01), (1, 2.5), (2, 600), (0.5, 40), (300, 700)], ids=str
)
def test_gammaincc(point):
    assert_matches(gammaincc, lambda a, x: mp.gammainc(a, x, regularized=True), point)


@pytest.mark.parametrize(
    "point",
    [(2, 3, 0.4), (2, 3, 0.75), (1e-3, 2e-3, 0.3), (0.5, 1e5, 2e-5), (1e-3, 1e5, 1e-5),
     (30, 1, 1e-6), (6, 0.01, 0.7), (900, 400, 0.3), (2e4, 1e5, 0.1668)],
    ids=str,
)  # fmt: skip
def test_betainc(point):
    assert_matches(betainc, true_betainc, point)


def test_betainc_near_zero_at_a_shape_of_one():
    # The function is about b x here, so its curvature in b is below the rounding of its value.
    assert_matches(betainc, true_betainc, (1, 4, 1e-12), atol=5e-25)


def test_values_agree_with_scipy_over_wide_ranges():
    random = np.random.default_rng(0)
    a, b = 10 ** random.uniform(-3, 5, (2, ROWS))
    p = np.where(random.random(ROWS) < 0.7, random.random(ROWS), 10 ** random.uniform(-90, 0, ROWS))
    for function, arguments in [
        (gammainc, (a, scipy.special.gammaincinv(a, p).clip(1e-100))),
        (gammaincc, (a, scipy.special.gammainccinv(a, p).clip(1e-100))),
        (betainc, (a, b, scipy.special.betaincinv(a, b, p).clip(1e-100))),
    ]:
        value, gradient, hessian = orders(function, np.transpose(arguments))
        want = getattr(scipy.special, function.__name__)(*arguments)
        np.testing.assert_allclose(value, want, rtol=2e-11)
        assert np.isfinite(gradient).all()
        assert np.isfinite(hessian).all()


def test_gamma_at_the_ends_of_its_range():
    points = [(1, 0), (2, 0), (3.5, 0), (0.5, np.inf), (9, 1e300), (np.inf, 2), (0, 2)]
    value, gradient, hessian = orders(gammainc, points)
    np.testing.assert_allclose(value, [0, 0, 0, 1, 1, 0, 1], rtol=1e-15)
    np.testing.assert_allclose(gradient[:, 0], [0] * 6 + [-scipy.special.exp1(2)], rtol=1e-13)
    np.testing.assert_array_equal(gradient[:, 1], [1, 0, 0, 0, 0, 0, 0])
    np.testing.assert_array_equal(hessian[:, 1, 1], [-1, 1, 0, 0, 0, 0, 0])
    assert np.isfinite(hessian[:-1]).all()


def test_beta_at_the_ends_of_its_range():
    points = [(1, 3, 0), (2, 3, 0), (4, 0.5, 0), (3, 1, 1), (3, 2, 1), (np.inf, 2, 0.5)]
    value, gradient, hessian = orders(betainc, points)
    np.testing.assert_array_equal(value, [0, 0, 0, 1, 1, 0])
    np.testing.assert_array_equal(gradient[:, :2], 0)
    np.testing.assert_array_equal(gradient[:, 2], [3, 0, 0, 3, 0, 0])
    np.testing.assert_array_equal(hessian[:, 2, 2], [-6, 12, 0, 6, -12, 0])
    assert np.isfinite(hessian).all()


def test_outside_the_domain_is_nan():
    for function, points in [
        (gammainc, [(-1, 1), (1, -1), (0, 0), (np.nan, 1), (1, np.nan), (1e30, 1e30)]),
        (betainc, [(-1, 1, 0.5), (1, -1, 0.5), (1, 1, 1.5), (1, 1, -0.5), (1, 1, np.nan)]),
    ]:
        value, gradient, _ = orders(function, points)
        assert np.isnan(value).all()
        assert np.isnan(gradient[:, 0]).all()


def test_reverse_over_reverse_with_a_limit_of_zero():
    def log_survival(point):
        return jnp.log(gammaincc(point[0], point[1] * np.array([0.0, 3.0]))).sum()

    def truth(shape, rate):
        return mp.log(mp.gammainc(shape, 3 * rate, regularized=True))

    with mp.workdps(30):
        want = [float(mp.diff(truth, (0.5, 0.75), n)) for n in [(2, 0), (1, 1), (1, 1), (0, 2)]]
    got = jax.jit(jax.jacrev(jax.grad(log_survival)))(np.array([0.5, 0.75]))
    np.testing.assert_allclose(got.ravel(), want, rtol=1e-12)


def test_float32_is_kept_and_is_right_to_its_last_digits():
    a = np.array([[1e-3], [1.5], [300]], np.float32)
    x = np.array([0.5, 1.01, 3, 40], np.float32)
    got = gammaincc(a, x)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, scipy.special.gammaincc(a.astype(float), x), rtol=1e-7)


def test_the_slope_in_x_alone_runs_no_continued_fraction():
    assert "while" in jax.jit(gammainc).lower(2.0, 1.0).as_text()
    assert "while" not in jax.jit(jax.grad(gammainc, 1)).lower(2.0, 1.0).as_text()
