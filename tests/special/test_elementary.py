"""The elementary functions and their derivatives, against mpmath and JAX."""

import jax
import jax.numpy as jnp
import jax.scipy.special as jsp
import mpmath as mp
import numpy as np
import pytest
import scipy.special

from jaxlik.special import elementary

DTYPES = [np.float32, np.float64]
RANDOM = np.random.default_rng(0)
POSITIVE = np.r_[RANDOM.uniform(0, 8, 40), np.logspace(-9, 12, 15), 0.999, 1.001, 1.999, 2.001, 5]
NEGATIVE = -RANDOM.uniform(0, 30, 10)
REAL = np.r_[RANDOM.uniform(-4, 4, 40), -70, -30, -1e-9, 0, 1e-9, 30, 70]


def logistic(x):
    return 1 / (1 + mp.exp(-x))


def mills(x):
    return mp.npdf(x) / mp.ncdf(x)


def polygamma(order):
    return lambda x: mp.psi(order, x)


SOFTPLUS = [
    lambda x: mp.log1p(mp.exp(x)),
    logistic,
    lambda x: logistic(x) * logistic(-x),
    lambda x: logistic(x) * logistic(-x) * mp.tanh(-x / 2),
]
LOG_NDTR = [
    lambda x: mp.log(mp.ncdf(x)),
    mills,
    lambda x: -mills(x) * (x + mills(x)),
    lambda x: mills(x) * ((x + mills(x)) * (x + 2 * mills(x)) - 1),
]
LGAMMA = [lambda x: mp.loggamma(x).real, polygamma(0), polygamma(1), polygamma(2)]

# The function, its points, its true derivatives, and the orders judged on an absolute scale near 0.
CASES = {
    "softplus": ("softplus", REAL, SOFTPLUS, {3}),
    "sigmoid": ("sigmoid", REAL, SOFTPLUS[1:3], ()),
    "exp": ("exp", np.r_[REAL, -87, 88.7], [mp.exp] * 2, ()),
    "log": ("log", POSITIVE, [mp.log, lambda x: 1 / x], ()),
    "log1p": ("log1p", np.r_[POSITIVE, NEGATIVE / 30], [mp.log1p, lambda x: 1 / (1 + x)], ()),
    "lgamma": ("lgamma", POSITIVE, LGAMMA, {1}),
    "lgamma reflected": ("lgamma", NEGATIVE, LGAMMA, {0, 1, 3}),
    "log_ndtr": ("log_ndtr", np.r_[REAL[REAL < 5], -np.logspace(1, 11, 11)], LOG_NDTR, {3}),
    "erf": ("erf", REAL[abs(REAL) < 5], [mp.erf, lambda x: mp.diff(mp.erf, x)], ()),
}


def derivatives(function, x, count):
    functions = [function]
    while len(functions) < count:
        functions.append(jax.grad(functions[-1]))
    return jax.jit(jax.vmap(lambda x: [f(x) for f in functions]))(x)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES)
def test_values_and_derivatives_are_within_a_few_roundings(case, dtype):
    name, points, truths, absolute = CASES[case]
    x = points.astype(dtype)
    for order, got in enumerate(derivatives(getattr(elementary, name), x, len(truths))):
        with mp.workdps(90 if name == "log_ndtr" else 30):
            want = [float(truths[order](mp.mpf(float(point)))) for point in x]
        assert got.dtype == dtype
        # Third derivatives differentiate the approximation itself, which costs a digit.
        tolerance = (8 if order < 3 else 40) * np.finfo(dtype).eps
        floor = tolerance if order in absolute else 0
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=floor, err_msg=f"order {order}")


@pytest.mark.parametrize("dtype", DTYPES)
def test_edges_are_as_in_jax(dtype):
    x = np.array([0, -0.0, 1, 2, -1, -2, np.inf, -np.inf, np.nan, 1e-30, 1e18, -1e18], dtype)
    theirs = {
        "softplus": jax.nn.softplus,
        "sigmoid": jax.nn.sigmoid,
        "exp": jnp.exp,
        "log": jnp.log,
        "log1p": jnp.log1p,
        "lgamma": jsp.gammaln,
        "log_ndtr": jsp.log_ndtr,
        "erf": jsp.erf,
    }
    pairs = jax.jit(lambda x: {k: (getattr(elementary, k)(x), f(x)) for k, f in theirs.items()})(x)
    # Versions of JAX differ on digamma at zero.
    pairs["digamma"] = elementary.digamma(x), scipy.special.digamma(x)
    for name, (got, want) in pairs.items():
        np.testing.assert_allclose(got, want, rtol=2e-6, atol=1e-6, err_msg=name)


def test_exp_and_log_cover_the_range_of_float64():
    x = np.r_[np.linspace(-708, 709.78, 999), 709.79]
    with np.errstate(over="ignore"):
        y = np.exp(x)
    np.testing.assert_allclose(elementary.exp(x), y, rtol=7e-16)
    np.testing.assert_allclose(elementary.log(y), np.log(y), rtol=5e-16)


def test_log_ndtr_has_its_limits_at_infinity():
    _, slope, curvature = derivatives(elementary.log_ndtr, np.array([-np.inf, np.inf]), 3)
    np.testing.assert_array_equal(slope, [np.inf, 0])
    np.testing.assert_allclose(curvature, [-1, 0], rtol=1e-15)


def test_logaddexp_at_ties_and_infinities():
    def function(point):
        return elementary.logaddexp(*point)

    points = np.array([[1, 1], [-np.inf, 2], [2, -np.inf], [-np.inf, -np.inf], [0, 50]])
    both = jax.jit(jax.vmap(lambda p: (*jax.value_and_grad(function)(p), jax.hessian(function)(p))))
    value, gradient, hessian = both(points)
    tiny = np.exp(-50)
    np.testing.assert_allclose(value, np.logaddexp(*points.T), rtol=1e-15)
    np.testing.assert_allclose(gradient, [[0.5, 0.5], [0, 1], [1, 0], [0.5, 0.5], [tiny, 1]])
    np.testing.assert_allclose(hessian[[0, 1, 2, 4], 0, 1], [-0.25, 0, 0, -tiny])


def test_logaddexp_broadcasts_a_constant_on_either_side():
    x = np.linspace(-3, 3, 7, dtype=np.float32)
    for function in (lambda x: elementary.logaddexp(0.0, x), lambda x: elementary.logaddexp(x, 0)):
        _, slope = jax.jit(lambda x, f=function: jax.jvp(f, (x,), (np.ones(7, "f4"),)))(x)
        assert slope.dtype == np.float32
        np.testing.assert_allclose(slope, 1 / (1 + np.exp(-x)), rtol=1e-6)


def test_power_is_as_in_jax():
    values = [0, 1, -1, 0.3, -2.5, 2, 3, -3, np.inf, -np.inf, np.nan]
    x, y = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(elementary.power(x, y), x**y, rtol=2e-15)
    points = np.array([[0.3, 2.5], [40, -1.5], [2, 0], [1, 3], [0, 2], [0, 3.5]])
    ours, theirs = (
        jax.jit(jax.vmap(jax.hessian(lambda p, f=f: f(*p))))(points)
        for f in (elementary.power, jnp.power)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-14)
