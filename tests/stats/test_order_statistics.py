import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxlik as jl
from jaxlik.stats.quantiles import METHODS
from jaxlik.stats.sorting import sort

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")


def awkward_rows(n):
    rng = np.random.default_rng(n)
    specials = [-np.inf, -1.5, -0.0, 0.0, 2.0, np.inf]
    return np.concatenate(
        [
            rng.normal(size=(5, n)),
            rng.integers(-2, 3, (5, n)),
            1e9 + 1e-3 * rng.normal(size=(3, n)),
            -1e9 + 1e-3 * rng.normal(size=(3, n)),
            rng.choice(specials, (10, n)),
            rng.choice(specials, (5, n), p=[0, 0.2, 0.1, 0.1, 0.1, 0.5]),
            np.where(np.arange(n) == n // 3, [[np.nan], [-np.nan]], rng.normal(size=(2, n))),
            np.full((1, n), 7.0),
        ]
    )


@pytest.mark.parametrize(("n", "dtype"), [(1, float), (15, float), (1100, float), (42, np.float32)])
def test_agreement_with_numpy_and_scipy_under_vmap(n, dtype):
    x, q = awkward_rows(n).astype(dtype), np.array([0, 0.3, 1])
    rtol = 1e-13 if dtype is float else 1e-5

    def summaries(x):
        return sort(x), jl.stats.median(x), jl.stats.quantile(x, q), jl.stats.trim_mean(x, 0.2)

    ordered, median, quantiles, trimmed = jax.jit(jax.vmap(summaries))(x)
    np.testing.assert_array_equal(ordered, np.sort(x), strict=True)
    np.testing.assert_array_equal(median, np.median(x, axis=1), strict=True)
    np.testing.assert_allclose(quantiles, np.quantile(x, q, axis=1).T, rtol=rtol)
    expected = stats.trim_mean(x, 0.2, axis=1)
    np.testing.assert_allclose(trimmed, expected, rtol=rtol, atol=rtol)


def test_every_quantile_method():
    x, q = np.random.default_rng(0).normal(size=10), np.arange(41) / 40
    quantiles = jax.jit(lambda x, q: [jl.stats.quantile(x, q, method=name) for name in METHODS])
    for name, ours in zip(METHODS, quantiles(x, q), strict=True):
        np.testing.assert_allclose(ours, np.quantile(x, q, method=name), rtol=1e-12, err_msg=name)


def test_axes_and_integers():
    x = np.random.default_rng(0).integers(-9, 9, (2, 3, 4), dtype=np.int32)
    q = np.array([[0.1], [0.5]])
    for ours, theirs in [
        (jl.stats.median(x), np.median(x)),
        (jl.stats.median(x, (0, -1), keepdims=True), np.median(x, (0, -1), keepdims=True)),
        (jl.stats.quantile(x, q, 1, keepdims=True), np.quantile(x, q, 1, keepdims=True)),
        (jl.stats.trim_mean(x.T, 0.25), stats.trim_mean(x.T, 0.25)),
        (sort(x, 1), np.sort(x, 1)),
        (sort(x.astype(np.uint32), 0), np.sort(x.astype(np.uint32), 0)),
    ]:
        np.testing.assert_allclose(ours, theirs, rtol=1e-14, strict=True)


def test_nothing_to_average_gives_nan():
    assert np.isnan(jl.stats.median(np.zeros((2, 0)), axis=1)).tolist() == [True, True]
    assert np.isnan(jl.stats.trim_mean(np.arange(4.0), 0.5))


def test_derivatives():
    def summaries(x, q):
        values = jl.stats.median(x), jl.stats.quantile(x, q), jl.stats.trim_mean(x, 0.2), sort(x)[1]
        return jnp.stack(values)

    by_x, by_q = jax.jit(jax.jacrev(summaries, (0, 1)))(np.array([5.0, 1, 3, 9, 4]), 0.3)
    third = 1 / 3
    expected = [[0, 0, 0, 0, 1], [0, 0, 0.8, 0, 0.2], [third, 0, third, 0, third], [0, 0, 1, 0, 0]]
    np.testing.assert_allclose(by_x, expected, atol=1e-14)
    np.testing.assert_allclose(by_q, [0, 4, 0, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jl.stats.quantile(x, 50), "between 0 and 1"),
        (lambda x: jl.stats.quantile(x, 0.5, method="cubic"), "method must be"),
        (lambda x: jl.stats.trim_mean(x, 0.6), "between 0 and 0.5"),
        (lambda x: jl.stats.median(x, axis=1), "distinct axes"),
        (lambda x: jl.stats.median(x * 1j), "no order"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(jl.InputError, match=message):
        call(np.arange(4.0))
