import jax
import mpmath
import numpy as np
import pytest
from scipy import stats

import jaxlik as jl

DF = np.array([1e-3, 0.1, 1, 2, 4.5, 11, 30, 200, 1e4, 1e8, 1e15, np.inf])[:, None]


def exact_tail(t, df):
    with mpmath.workdps(40):
        t, df = mpmath.mpf(t), mpmath.mpf(df)
        return mpmath.betainc(df / 2, 0.5, 0, df / (df + t * t), regularized=True) / 2


def test_cdf_matches_scipy():
    t = np.concatenate([np.linspace(0, 6, 121), np.linspace(6, 36, 31)])
    x = np.concatenate([-t, t, [-np.inf, np.inf, np.nan]])
    np.testing.assert_allclose(jl.stats.t_cdf(x, DF), stats.t.cdf(x, DF), rtol=1e-12)


def test_far_tails_match_mpmath():
    t, df = np.array([[1e200, 1], [1e300, 0.01], [1e60, 4.5], [1e4, 70], [1e101, 2]]).T
    tails = np.array([float(exact_tail(*pair)) for pair in zip(t, df, strict=True)])
    np.testing.assert_allclose(jl.stats.t_cdf(-t, df), tails, rtol=1e-12)
    np.testing.assert_allclose(jl.stats.t_ppf(tails, df), -t, rtol=1e-12)


def test_ppf_inverts_the_cdf_and_meets_closed_forms():
    q = np.concatenate(
        [10.0 ** -np.linspace(1, 300, 40), np.linspace(0.01, 0.99, 99), [0.5 - 1e-12]]
    )
    x = np.asarray(jl.stats.t_ppf(q, DF))
    back = np.asarray(jl.stats.t_cdf(x, DF))
    np.testing.assert_allclose(np.where(np.isinf(x), q, back), np.tile(q, (len(DF), 1)), rtol=1e-12)
    beyond_floats = np.minimum(q, 1 - q) < [[float(exact_tail(1e307, df))] for df in DF[:4, 0]]
    np.testing.assert_array_equal(np.isinf(x[:4]), beyond_floats)
    np.testing.assert_allclose(x[3], (2 * q - 1) / np.sqrt(2 * q * (1 - q)), rtol=1e-12)
    np.testing.assert_allclose(x[-1], stats.norm.ppf(q), rtol=1e-12)


def test_edges():
    q, df = np.array([[0, 3], [1, 3], [0.5, 3], [1.5, 3], [0, -1]]).T
    np.testing.assert_array_equal(jl.stats.t_ppf(q, df), [-np.inf, np.inf, 0, np.nan, np.nan])
    assert np.isnan(jl.stats.t_cdf(q, 0 * df)).all()


def test_derivatives():
    x, df = np.array([-9.0, -1.0, 0.0, 2.5]), 4.5
    gradient = jax.jit(jax.vmap(jax.grad(jl.stats.t_cdf, (0, 1)), (0, None)))
    by_x, by_df = gradient(x, df)
    np.testing.assert_allclose(by_x, stats.t.pdf(x, df), rtol=1e-12)
    difference = (stats.t.cdf(x, df + 1e-5) - stats.t.cdf(x, df - 1e-5)) / 2e-5
    np.testing.assert_allclose(by_df, difference, rtol=1e-7)
    by_q = jax.jit(jax.grad(jl.stats.t_ppf))(0.9, df)
    assert by_q == pytest.approx(1 / stats.t.pdf(stats.t.ppf(0.9, df), df), rel=1e-12)
