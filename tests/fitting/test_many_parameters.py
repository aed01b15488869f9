"""L-BFGS on thousands of parameters, with a verdict that needs no Hessian."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlik as jl
from tests.models import flat, unconverged


def grouped(groups):
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(groups), 4)
    unit = (10.0 ** rng.uniform(-4, 4, groups))[group]
    return {
        "group": group,
        "unit": unit,
        "x": np.zeros(len(group)),
        "y": 1.0 + rng.poisson(5, len(group)),
    }


def loglik(p, d):
    eta = p["level"][d["group"]] * d["unit"] + p["slope"] * d["x"]
    return d["y"] * eta - jnp.exp(eta)


def model(groups):
    return jl.Model(loglik, {"level": np.zeros(groups), "slope": 0.0})


def test_five_thousand_parameters_need_no_square_array():
    data = grouped(5000)
    tracemalloc.start()
    fit = model(5000).fit(data, method="lbfgs", fixed={"slope": 0.0})
    assert fit.status == "converged"
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000**2 * 8 / 4
    means = data["y"].reshape(-1, 4).mean(axis=1)
    assert_allclose(fit.params["level"] * data["unit"][::4], np.log(means), atol=1e-7)


@pytest.fixture
def data():
    return grouped(450) | {"x": np.random.default_rng(1).normal(50, 1, 1800)}


def test_errors_come_when_asked_for(data):
    fit = model(450).fit(data, method="lbfgs")
    assert fit.status == "converged"
    design = np.column_stack([np.eye(450)[data["group"]] * data["unit"][:, None], data["x"]])
    mean = np.exp(design @ flat(fit))
    cov, score = np.linalg.inv(design.T * mean @ design), design.T @ (data["y"] - mean)
    assert_allclose(flat(fit, "se"), np.sqrt(cov.diagonal()), rtol=1e-6)
    assert score @ cov @ score < 1e-10


def test_an_empty_group_diverges(data):
    data["y"][28:32] = 0
    fit = unconverged(model(450), data, method="lbfgs")
    assert fit.status == "diverged"
    assert "sending level[7] to -inf." in fit.message


@pytest.mark.parametrize("x", [0.0, 1.0])
def test_a_flat_direction_is_unidentified(data, x):
    fit = unconverged(model(450), data | {"x": np.full(1800, x)}, method="lbfgs")
    assert fit.status == "unidentified"


def test_iterations_run_out(data):
    assert unconverged(model(450), data, method="lbfgs", max_iter=3).status == "max_iter"
