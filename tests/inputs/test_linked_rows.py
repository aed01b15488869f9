"""Likelihoods whose rows affect each other: weights, and what a bootstrap may draw."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.hazard_regression import PHReg

import jaxlik as jl

rng = np.random.default_rng(0)
X = rng.normal(size=40)
DATA = pd.DataFrame({"x": X, "t": rng.exponential(np.exp(-X)), "w": np.tile([1, 3, 0, 2], 10)})
REPEATED = DATA.loc[DATA.index.repeat(DATA.w)]
TRUTH = PHReg(REPEATED.t.to_numpy(), REPEATED[["x"]].to_numpy()).fit()


def partial_likelihood(b, d, weights=1):
    at_risk = d["t"] >= d["t"][:, None]
    return b * d["x"] - jnp.log(at_risk @ (weights * jnp.exp(b * d["x"])))


cox = jl.Model(partial_likelihood, 0.0)


@pytest.mark.parametrize(
    "model", [cox, jl.Model(lambda b, d: partial_likelihood(b, d, d["w"]), 0.0)]
)
def test_weights_enter_the_risk_sets(model):
    fit = model.fit(DATA, weights="w")
    assert [fit.params, fit.se] == pytest.approx([TRUTH.params[0], TRUTH.bse[0]], rel=1e-6)
    assert fit.nobs == 60 and ": 10 rows" in str(fit)


def test_what_follows_from_such_a_fit_keeps_the_repeats():
    result = jl.bootstrap(cox.fit(DATA, weights="w"), n_resamples=8, seed=0)
    refit = cox.fit(result.sample(3), weights="w")
    assert refit.nobs == 60 and refit.params == pytest.approx(result.replicates.theta[3], abs=1e-4)
    both = {"x": X, "t": DATA.t.to_numpy(), "w": np.array([DATA.w, DATA.w[::-1]])}
    many = cox.fit_many(both, each="w", weights="w").table().estimate
    alone = cox.fit({**both, "w": both["w"][1]}, weights="w")
    assert many.tolist() == pytest.approx([TRUTH.params[0], alone.params], rel=1e-6)


def test_a_centred_model_is_compared_with_a_plain_one():
    centred = jl.Model(
        lambda p, d: -((d["t"] - p["a"] - p["b"] * (d["x"] - d["x"].mean())) ** 2) / 2,
        {"a": 0.0, "b": 0.0},
    )
    level = jl.Model(lambda p, d: -((d["t"] - p["a"]) ** 2) / 2, {"a": 0.0})
    large, small = centred.fit(DATA, weights="w"), level.fit(DATA, weights="w")
    explained = 60 * REPEATED.t.var(ddof=0) * REPEATED.t.corr(REPEATED.x) ** 2
    assert large.params["a"] == pytest.approx(REPEATED.t.mean())
    assert large.test(small, "wald").statistic == pytest.approx(explained)
    assert jl.compare(small, large, nested=True).statistic.iloc[1] == pytest.approx(explained)


def test_weights_that_cannot_be_repeats_warn():
    with pytest.warns(UserWarning, match="read the column of weights"):
        cox.fit(DATA, weights=DATA.w / 2)


def test_the_rows_of_a_random_effect_are_not_drawn_singly_by_default():
    def groups(mean, d):  # unit variances within and between groups of four
        sums = jax.ops.segment_sum(d["x"] - mean, d["g"], 10)
        return sums**2 / 10 - jax.ops.segment_sum((d["x"] - mean) ** 2, d["g"], 10) / 2

    def independent(mean, d):
        return -jax.ops.segment_sum((d["x"] - mean) ** 2, d["g"], 10).sum()

    data = {"x": X, "g": np.arange(40) // 4}
    with pytest.raises(jl.InputError, match="return their sum"):
        jl.Model(groups, 0.0).fit(data)
    with pytest.raises(jl.InputError, match=r"column 'g'.*cluster="):
        jl.bootstrap(jl.Model(lambda mean, d: groups(mean, d).sum(), 0.0).fit(data))
    result = jl.bootstrap(jl.Model(independent, 0.0).fit(data), n_resamples=4, seed=0)
    assert result.replicates.theta[0] == pytest.approx(result.sample(0)["x"].mean(), abs=1e-5)
