"""Seeded simulations of levels and coverages, under the design that a method is meant for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlik as jl
from tests import models

RUNS = 300
MARGIN = 3 * (0.1 * 0.9 / RUNS) ** 0.5
GROUP = np.repeat([0.0, 1.0], [8, 12])
CLUSTERS = np.repeat(np.arange(60), [1, 2, 6] * 20)
STRATA = np.arange(180) % 3

waiting = jl.Model(
    lambda p, d: -(eta := p["a"] + p["b"] * d["x"]) - d["y"] * jnp.exp(-eta),
    {"a": 0.0, "b": 0.0},
    simulator=lambda key, p, d: {
        "y": jnp.exp(p["a"] + p["b"] * d["x"]) * jax.random.exponential(key, d["y"].shape)
    },
)


def covers(result, truth):
    lower, upper = result.confint(0.9).to_numpy()[-1]
    return lower < truth < upper


def gap(samples):
    return samples[0].mean() - samples[1].mean()


def clustered(rng):
    return jnp.mean, rng.normal(size=60)[CLUSTERS] + rng.normal(size=180), {"cluster": CLUSTERS}


def stratified(rng):
    return jnp.mean, rng.normal(10 * (STRATA - 1), 1 + STRATA), {"strata": STRATA}


def two_samples(rng):
    return gap, jl.Samples(rng.normal(0, 3, 40), rng.normal(0, 1, 90)), {}


def bayesian(rng):
    return jnp.average, rng.normal(size=60), {"kind": "bayesian"}


@pytest.mark.parametrize("design", [clustered, stratified, two_samples, bayesian])
def test_the_default_interval_covers(design):
    rng, hits = np.random.default_rng(0), []
    for seed in range(RUNS):
        statistic, data, options = design(rng)
        hits.append(covers(jl.bootstrap(statistic, data, n_resamples=255, seed=seed, **options), 0))
    assert np.mean(hits) == pytest.approx(0.9, abs=MARGIN)


def test_split_samples_hold_their_level_on_skewed_data():
    rng = np.random.default_rng(0)
    samples = (jl.Samples(rng.lognormal(size=6), rng.lognormal(size=25)) for _ in range(RUNS))
    tests = [jl.permutation_test(gap, s, n_resamples=99, seed=k) for k, s in enumerate(samples)]
    assert np.mean([test.pvalue <= 0.1 for test in tests]) == pytest.approx(0.1, abs=MARGIN)


def test_methods_for_a_fit_reject_a_true_null_at_their_level():
    rng, null, rejections = np.random.default_rng(0), {"b": 0}, []
    for seed in range(RUNS):
        fit = waiting.fit({"x": GROUP, "y": rng.exponential(2, 20)})
        options = {"n_resamples": 99, "seed": seed}
        tests = {method: fit.test(null, method) for method in ("lr", "wald")}
        tests["permutation"] = jl.permutation_test(fit, null=null, permute="x", **options)
        tests["bootstrap"] = jl.bootstrap_test(fit, null, **options)
        found = {name: test.pvalue <= 0.1 for name, test in tests.items()}
        found["parametric"] = not covers(jl.bootstrap(fit, kind="parametric", **options), 0)
        lower, upper = fit.confint(0.9, "profile").loc["b"]
        assert found["lr"] == (not lower < 0 < upper)
        rejections.append(found)
    rates = {name: np.mean([each[name] for each in rejections]) for name in rejections[0]}
    assert rates == pytest.approx(dict.fromkeys(rates, 0.1), abs=MARGIN)


def test_score_tests_hold_their_level():
    rng, x, rejections = np.random.default_rng(0), np.linspace(-2, 2, 60), []
    for _ in range(RUNS):
        data = {"x": x, "y": (rng.random(60) < 0.4).astype(float)}
        fits = (models.line.fit(data, cov_type=kind) for kind in ("hessian", "sandwich"))
        rejections.append([fit.test({"b": 0}, "score").pvalue <= 0.1 for fit in fits])
    assert np.mean(rejections, axis=0) == pytest.approx([0.1, 0.1], abs=MARGIN)


def test_derived_quantities_approach_the_ideal_bootstrap():
    model = jl.Model(lambda p, y: y * jnp.log(p) + (1 - y) * jnp.log1p(-p), 0.5)
    fit = model.fit([1, 0], weights=[411, 589])
    result = jl.bootstrap(fit, of=lambda p: jnp.stack([p, p * (1 - p)]), n_resamples=50_000, seed=0)
    assert result.table().se.tolist() == pytest.approx([0.01555889, 0.002787792], rel=0.01)
