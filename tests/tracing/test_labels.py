"""Labels that disagree, and other slips of a first analysis."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

import jaxlik as jl
from tests.models import L, line, logistic

GAMES = {"home": list("abcabc"), "away": list("cbbccb"), "y": [1.0, 2, 4, 3, 5, 9]}
X = pd.DataFrame({"one": 1.0, "x": L["x"]})
labelled = jl.Model(lambda p, d: logistic(d["y"], d["X"] @ p["b"]), {"b": jl.coefficients(X)})
margin = jl.Model(lambda s, d: -((d["y"] - s[d["home"]] - s[d["away"]]) ** 2), np.zeros(3))


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(GAMES).astype({"home": "category", "away": "category"}),
        pl.DataFrame(GAMES).cast({"home": pl.Categorical, "away": pl.Categorical}),
        pa.table(GAMES | {k: pa.array(GAMES[k]).dictionary_encode() for k in ("home", "away")}),
    ],
)
def test_columns_that_index_one_array_must_share_their_codes(frame):
    with pytest.raises(jl.InputError, match="Give them the same categories"):
        margin.fit(frame)
    with pytest.raises(jl.InputError, match="Give them the same categories"):
        jl.bootstrap(lambda d: jnp.mean(d["home"] == d["away"]), frame)


def test_shared_categories_and_separate_effects_are_accepted():
    frame, teams = pd.DataFrame(GAMES), pd.CategoricalDtype(list("abc"))
    frame = frame.astype({"home": teams, "away": teams})
    design = np.eye(3)[frame.home.cat.codes] + np.eye(3)[frame.away.cat.codes]
    expected = np.linalg.lstsq(design, frame.y)[0]
    assert margin.fit(frame).params == pytest.approx(expected)
    apart = jl.Model(lambda s, d: -((d["y"] - s[d["home"]] - s[3 + d["away"]]) ** 2), np.zeros(5))
    frame["away"] = frame.away.cat.remove_unused_categories()
    assert apart.fit(frame, fixed={"theta[3]": 0}).converged


def test_coefficients_are_not_given_the_names_of_other_columns():
    with pytest.raises(jl.InputError, match=r"b is labelled one, x, but .* order x, one"):
        labelled.fit({"X": X[["x", "one"]], "y": L["y"]})


def test_a_mean_in_place_of_a_sum_warns():
    with pytest.warns(UserWarning, match=r"2\.83 times too large"):
        jl.Model(lambda p, d: jnp.mean(line.loglik(p, d)), line.start).fit(L)


def test_messages_name_the_slip():
    fit, swapped = labelled.fit({"X": X, "y": L["y"]}), lambda d, p: line.loglik(p, d)
    dated = pd.Series([1.0, np.nan], pd.date_range("2020", periods=2))
    for slip, message in [
        (lambda: fit.test(labelled), r"not a Model\.$"),
        (lambda: fit.test({"X": 0}), r"Did you mean 'b\[x\]'"),
        (lambda: fit.test({"b[x]": 0}, "LRT"), "Did you mean 'lr'.*signflip"),
        (lambda: fit.table(of=lambda p: p["b"]["x"]), "index by position"),
        (lambda: fit.table(of=lambda p: p["b[x]"]), "flat name"),
        (lambda: jl.Model(swapped, line.start).fit(L), "parameters first"),
        (lambda: labelled.fit({"X": scipy.sparse.csr_array(X), "y": L["y"]}), "toarray"),
        (lambda: jl.Model(lambda b, y: b * y.values, 0.0).fit([1.0]), "not pandas"),
        (lambda: jl.bootstrap(jnp.mean, dated), "label 2020-01-02"),
    ]:
        with pytest.raises(jl.InputError, match=message):
            slip()
