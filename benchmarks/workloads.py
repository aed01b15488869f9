"""Regression models as a researcher would write them in plain JAX, with simulated data.

Each takes one flat parameter vector, so that jaxlik and its peers run the very same function.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special, stats


def predictor(beta, d):
    """A column "treated", if there is one, takes the first coefficient."""
    return beta[0] * d["treated"] + d["X"] @ beta[1:] if "treated" in d else d["X"] @ beta


def logistic(theta, d):
    eta = predictor(theta, d)
    return d["y"] * eta - jnp.logaddexp(0.0, eta)


def probit(theta, d):
    return special.log_ndtr((2 * d["y"] - 1) * predictor(theta, d))


def poisson(theta, d):
    eta = predictor(theta, d)
    return d["y"] * eta - jnp.exp(eta) - special.gammaln(d["y"] + 1)


def negative_binomial(theta, d):
    y, eta, size = d["y"], predictor(theta[:-1], d), jnp.exp(theta[-1])
    log_total = jnp.logaddexp(theta[-1], eta)
    choose = special.gammaln(y + size) - special.gammaln(size) - special.gammaln(y + 1)
    return choose + size * (theta[-1] - log_total) + y * (eta - log_total)


def weibull(theta, d):
    z = (jnp.log(d["y"]) - predictor(theta[:-1], d)) / jnp.exp(theta[-1])
    return d["event"] * (z - theta[-1]) - jnp.exp(z)


def student(theta, d):
    return stats.t.logpdf(d["y"], 4.0, predictor(theta[:-1], d), jnp.exp(theta[-1]))


def gamma(theta, d):
    shape = jnp.exp(theta[-1])
    return stats.gamma.logpdf(d["y"], shape, scale=jnp.exp(predictor(theta[:-1], d)) / shape)


def zero_inflated(theta, d):
    counted = jax.nn.log_sigmoid(-theta[-1]) + poisson(theta[:-1], d)
    return jnp.where(d["y"] == 0, jnp.logaddexp(jax.nn.log_sigmoid(theta[-1]), counted), counted)


def beta(theta, d):
    mean, precision = jax.nn.sigmoid(predictor(theta[:-1], d)), jnp.exp(theta[-1])
    return stats.beta.logpdf(d["y"], mean * precision, (1 - mean) * precision)


def ordinal(theta, d):
    """Four classes; the first cut is zero, since the design has an intercept."""
    cuts = jnp.array([-1e9, 0.0, 1 + theta[-2], 2 + theta[-1], 1e9])
    y, eta = d["y"].astype(int), predictor(theta[:-2], d)
    return jnp.log(jax.nn.sigmoid(cuts[y + 1] - eta) - jax.nn.sigmoid(cuts[y] - eta))


def mixture(theta, d):
    """Two normal components of unit variance, whose means differ by a constant."""
    means = predictor(theta[:-2], d)[:, None] + jnp.array([0.0, 2 + theta[-2]])
    shares = jax.nn.log_softmax(jnp.array([0.0, theta[-1]]))
    return special.logsumexp(shares + stats.norm.logpdf(d["y"][:, None], means), axis=1)


def _proportion(rng, eta):
    mean = 1 / (1 + np.exp(-eta))
    return {"y": rng.beta(12 * mean, 12 * (1 - mean))}


def _survival(rng, eta):
    time, limit = np.exp(eta) * rng.weibull(1.5, len(eta)), rng.exponential(3, len(eta))
    return {"y": np.minimum(time, limit), "event": time < limit}


class Family(NamedTuple):
    loglik: Callable[..., Any]
    extra: int  # parameters besides the coefficients
    respond: Callable[..., dict[str, Any]]


FAMILIES = {
    "logistic": Family(logistic, 0, lambda r, eta: {"y": r.logistic(size=len(eta)) < eta}),
    "probit": Family(probit, 0, lambda r, eta: {"y": r.normal(size=len(eta)) < eta}),
    "poisson": Family(poisson, 0, lambda r, eta: {"y": r.poisson(np.exp(eta))}),
    "negative binomial": Family(
        negative_binomial, 1, lambda r, eta: {"y": r.poisson(r.gamma(2, np.exp(eta + 1) / 2))}
    ),
    "weibull": Family(weibull, 1, _survival),
    "student t": Family(student, 1, lambda r, eta: {"y": eta + r.standard_t(4, len(eta))}),
    "gamma": Family(gamma, 1, lambda r, eta: {"y": r.gamma(3, np.exp(eta) / 3)}),
    "beta": Family(beta, 1, _proportion),
    "ordinal": Family(
        ordinal, 2, lambda r, eta: {"y": np.digitize(r.logistic(eta + 1), [0, 1, 2])}
    ),
    "mixture": Family(
        mixture, 2, lambda r, eta: {"y": r.normal(eta + 3 * (r.random(len(eta)) < 0.4))}
    ),
    "zero-inflated": Family(
        zero_inflated,
        1,
        lambda r, eta: {"y": r.poisson(np.exp(eta + 1)) * (r.random(len(eta)) > 0.3)},
    ),
}


def workload(name, n, p, seed=0):
    """A log-likelihood with p parameters, its start, and n rows of data."""
    family, rng = FAMILIES[name], np.random.default_rng(seed)
    design = rng.standard_normal((n, p - family.extra))
    design[:, 0] = 1
    eta = design @ rng.uniform(-1.3, 1.3, design.shape[1]) / np.sqrt(design.shape[1])
    responses = {key: value.astype(float) for key, value in family.respond(rng, eta).items()}
    return family.loglik, np.zeros(p), {"X": design, **responses}
