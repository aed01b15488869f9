"""What results look like in a terminal and in a notebook."""

import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd

import jaxlik as jl
from jaxlik.report import Report
from tests import models
from tests.models import L, line, unconverged

BIRTHWT = jl.datasets.birthwt()

SMOKING = """\
Maximum-likelihood fit: converged (newton, N iterations)
Observations: 189   Log-likelihood: -114.902   AIC: 233.805   BIC: 240.288

           estimate      se       z     pvalue     lower    upper
intercept   -1.087   0.2147  -5.062  4.142e-07  -1.508    -0.6662
smoke        0.7041  0.3196   2.203  0.02762     0.07757   1.331

Standard errors are from the observed information; limits are 95% Wald."""

NO_EFFECT = """\
Likelihood-ratio test
Null: smoke = 0   Alternative: two-sided

statistic  df      z   pvalue
    4.867   1  2.206  0.02737"""


def parsed(result):
    return ElementTree.fromstring(result._repr_html_().replace("&emsp;", "").replace("<br>", ""))


def test_in_a_terminal():
    fit = models.smoking.fit(BIRTHWT)
    assert re.sub(r"\d+ iterations", "N iterations", str(fit)) == SMOKING
    assert str(fit.test({"smoke": 0})) == NO_EFFECT


def test_in_a_notebook():
    page = parsed(models.smoking.fit(BIRTHWT))
    rows = [[cell.text for cell in row] for row in page.iter("tr")]
    assert rows[2] == ["smoke", "0.7041", "0.3196", "2.203", "0.02762", "0.07757", "1.331"]


def test_a_diverged_fit_shows_its_cause_and_no_wald_table():
    text = str(unconverged(line, {"x": L["x"], "y": (L["x"] > 4) * 1.0}))
    assert "diverged" in text
    assert "b to +inf" in " ".join(text.split())
    assert "pvalue" not in text


def test_notes_say_what_was_done():
    data = {"x": np.append(L["x"], np.nan), "y": np.append(L["y"], 1)}
    text = str(line.fit(data, missing="drop", fixed={"a": -2}, cluster=np.arange(9) // 2))
    for note in ("over 4 clusters", "few clusters", "Fixed: a.", "missing value: 1 row."):
        assert note in text


def test_digits_resolve_the_standard_error():
    assert "100000003.00" in str(models.normal.fit(1e8 + np.arange(1, 6)))


def test_names_stay_text():
    name = "<b>cost</b> & $x$\x1b[2J"
    fit = jl.Model(lambda p, y: -((y - p[name]) ** 2), {name: 0.0}).fit([1.0, 2.0])
    assert "".join(next(parsed(fit).iter("td")).itertext()) == r"<b>cost</b> & $x$\x1b[2J"
    assert "\x1b" not in str(fit)


def test_long_tables_are_cut():
    text = Report("Many", table=pd.DataFrame({"k": range(5000)})).text()
    assert "4,900 more rows" in text
    assert len(text.splitlines()) < 110
