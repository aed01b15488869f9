"""The plots of replicates and of data draw the right numbers."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import jaxlik as jl

TREATED = np.array([94.0, 197, 16, 38, 99, 141, 23])
CONTROL = np.array([52.0, 104, 146, 10, 51, 30, 40, 27, 46])
AWKWARD = r"_cost in $\nonsense$"


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def result():
    def several(x):
        ratio = 1 / jnp.maximum(x.mean() - 59.999, 0)
        return {"mean": x.mean(), AWKWARD: jnp.median(x), "ratio": ratio}

    return jl.bootstrap(several, TREATED, n_resamples=2000, seed=0)


def legend(ax):
    ax.figure.draw_without_rendering()
    return "\n".join(text.get_text() for text in ax.get_legend().texts)


def test_a_bootstrap_shows_its_estimate_and_interval(ax, result):
    assert jl.plot.bootstrap(result, level=0.9, method="basic", ax=ax) is ax
    assert ax.containers[0].datavalues.sum() == pytest.approx(1)
    assert ax.lines[0].get_xdata()[0] == pytest.approx(TREATED.mean())
    ends = [segment[0, 0] for segment in ax.collections[0].get_segments()]
    assert ends == result.confint(0.9, "basic").loc["mean"].tolist()
    assert "90% basic interval" in legend(ax)
    assert ax.get_xlabel() == "mean"
    assert "2,000 resamples" in ax.get_ylabel()


def test_a_few_distinct_values_get_a_bar_each(ax, result):
    (bars,) = jl.plot.bootstrap(result, AWKWARD, ax=ax).containers
    shares = result.replicates[AWKWARD].value_counts(normalize=True).sort_index()
    assert_allclose([bar.get_center()[0] for bar in bars], shares.index)
    assert_allclose(bars.datavalues, shares)
    assert "estimate: 94" in legend(ax)


def test_replicates_that_get_no_bar_are_counted(ax, result):
    (bars,) = jl.plot.bootstrap(result, "ratio", method="percentile", ax=ax).containers
    infinite = np.isinf(result.replicates.ratio).sum()
    far = 2000 - infinite - round(2000 * bars.datavalues.sum())
    assert f"({infinite} not finite, {far} off the scale)" in legend(ax)
    assert "to inf" in legend(ax)


@pytest.mark.parametrize(
    ("alternative", "count", "label"),
    [("greater", 1613, "tail: p = 0.141"), ("less", 9853, "0.861"), ("two-sided", 1613, "0.282")],
)
def test_the_shaded_tail_is_the_p_value(ax, alternative, count, label):
    test = jl.permutation_test(
        lambda s: s[0].mean() - s[1].mean(),
        jl.Samples(TREATED, CONTROL),
        alternative=alternative,
        n_resamples=11440,
    )
    rest, tail = jl.plot.permutation(test, ax=ax).containers
    assert_allclose(
        11440 * np.array([tail.datavalues.sum(), rest.datavalues.sum()]), [count, 11440 - count]
    )
    assert label in legend(ax)


def test_the_ecdf_is_scipys_within_the_dkw_band(ax):
    values = np.random.default_rng(0).normal(size=200).round(1)
    assert jl.plot.ecdf(values, level=0.9, cdf=stats.norm.cdf, ax=ax) is ax
    truth, (curve, reference) = stats.ecdf(values).cdf, ax.lines
    assert curve.get_drawstyle() == "steps-post"
    assert_allclose(curve.get_ydata(), truth.evaluate(curve.get_xdata()))
    assert_allclose(reference.get_ydata(), stats.norm.cdf(reference.get_xdata()))
    band, reach = ax.collections[0].get_paths()[0], np.sqrt(np.log(20) / 400)
    for share, is_inside in [(0.99, True), (-0.99, True), (1.01, False), (-1.01, False)]:
        assert band.contains_point((0.05, truth.evaluate(0.05) + share * reach)) == is_inside
    assert (band.vertices[:, 1].min(), band.vertices[:, 1].max()) == (0, 1)


def test_a_messy_weighted_table_gives_the_ecdf_of_its_rows(ax):
    columns = {AWKWARD: pd.array([3, None, 1, 2], "Int64"), "w": [2, 1, 1, 0], "note": list("abcd")}
    jl.plot.ecdf(pd.DataFrame(columns, [9, 9, 4, 1]), AWKWARD, weights="w", missing="drop", ax=ax)
    jl.plot.ecdf([1, 3, 3], level=None, ax=ax)
    assert_allclose(*(line.get_xydata() for line in ax.lines))
    assert len(ax.collections) == 1
    assert legend(ax).count("n = 3") == 2


def test_each_sample_has_a_curve_and_a_long_one_is_thinned(ax):
    long = np.r_[-np.inf, np.random.default_rng(0).random(299_999)]
    short, thinned = jl.plot.ecdf(jl.Samples([True, False], long), ax=ax).lines
    assert short.get_ydata().tolist() == [0, 0.5, 1, 1]
    x, heights = thinned.get_data()
    assert len(x) < 10_010
    assert_allclose(heights, np.searchsorted(np.sort(long), x, "right") / len(long))


def test_mistakes_are_refused(ax, result):
    for plot, arguments, message in [
        ("bootstrap", [TREATED], "result of jl.bootstrap"),
        ("bootstrap", [result, "meen"], "Did you mean 'mean'"),
        ("permutation", [result], "result of jl.permutation_test"),
        ("ecdf", [{"a": [1], "b": [2]}], "which column to plot, by name: a, b"),
        ("ecdf", [[1, np.nan]], "missing values"),
        ("ecdf", [["a", "b"]], "text"),
        ("ecdf", [np.ones((3, 2))], "one number a row"),
        ("ecdf", [[np.inf]], "No value is finite"),
    ]:
        with pytest.raises(jl.InputError, match=message):
            getattr(jl.plot, plot)(*arguments, ax=ax)
