"""The plots of studies draw the numbers in their tables."""

import io

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import jaxlik as jl
from tests.studies.study_cases import mean_with_error, ten_normals, z_test


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def study():
    estimators = {r"_$\oops$": mean_with_error, "median": jnp.median}
    return jl.study(ten_normals, estimators, truth=lambda mu: mu, grid={"mu": [0.5, 2.0]}, seed=0)


def legend(ax):
    ax.figure.savefig(io.BytesIO())  # fails if a label is taken for mathematics
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_estimates_are_drawn_by_their_quantiles(study, ax):
    assert jl.plot.study(study, ax=ax) is ax
    outer, inner, truth = (np.array(each.get_segments())[..., 1] for each in ax.collections[2:])
    medians = study.replicates["median"].to_numpy().reshape(2, -1)
    assert_allclose(outer.T, np.quantile(medians, [0.025, 0.975], axis=1))
    assert_allclose(inner.T, np.quantile(medians, [0.25, 0.75], axis=1))
    assert_allclose(ax.lines[1].get_ydata(), medians.mean(axis=1))
    assert_allclose(truth[:, 0], [0.5, 2])
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["0.5", "2"]
    assert len(legend(ax)) == 3


def test_coverage_is_drawn_with_its_monte_carlo_interval(study, ax):
    jl.plot.study(study, "coverage", ax=ax)
    (bars,), rows = ax.collections, study.table()[::2]  # the median has no interval
    low, high = np.array(bars.get_segments())[..., 1].T
    assert_allclose((low + high) / 2, rows["coverage"])
    assert_allclose((high - low) / 2, 1.96 * rows["coverage_mcse"], rtol=1e-4)
    assert "nominal 95%" in legend(ax)


@pytest.fixture(scope="module")
def power():
    def generate(key, mu, side):
        return ten_normals(key, mu if side == "up" else -mu)

    return jl.power(generate, z_test, grid={"side": ["up", "down"], "mu": [1, 0, 0.5]}, seed=0)


def test_power_curves_are_sorted_and_have_wilson_bands(power, ax):
    jl.plot.power(power, ax=ax)
    shares = power.table()["power"][[1, 2, 0]]
    assert_allclose(ax.lines[0].get_xydata().T, [[0, 0.5, 1], shares])
    corners = ax.collections[0].get_paths()[0].vertices
    limits = stats.binomtest(round(1000 * shares[2]), 1000).proportion_ci(method="wilson")
    assert_allclose(np.unique(corners[corners[:, 0] == 0.5, 1]), limits)
    assert legend(ax) == ["side = up", "side = down", "alpha 0.05"]


def test_power_against_text_is_drawn_as_points(power, ax):
    jl.plot.power(power, "side", ax=ax)
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["up", "down"]
    assert_allclose(ax.containers[0][0].get_ydata().astype(float), power.table()["power"][::3])


def test_a_single_scenario_is_drawn(ax):
    result = jl.power(ten_normals, z_test, seed=0)
    assert jl.plot.power(result, ax=ax).lines[0].get_ydata()[0] == result.table()["power"][0]


def test_bad_input_is_refused(study, power, ax):
    for call, message in [
        (lambda: jl.plot.study(power, ax=ax), "result of jl.study"),
        (lambda: jl.plot.power(study, ax=ax), "result of jl.power"),
        (lambda: jl.plot.study(study, "covrage", ax=ax), "coverage"),
        (lambda: jl.plot.study(study, parameter="b", ax=ax), "parameter"),
        (lambda: jl.plot.power(power, "n", ax=ax), "scenario value"),
    ]:
        with pytest.raises(jl.InputError, match=message):
            call()
