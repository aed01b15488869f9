"""Parametric bootstraps and permutation likelihood ratios, beside hand-written JAX.

    python benchmarks/other_refits.py [parametric | permutation] [family:rows:parameters ...]

jaxlik is given only the domain of the response. The hand-written version draws with jax.random and
starts Newton's method from the fit, or from the null's. Times include the draws.
"""

import sys
from statistics import geometric_mean

import handwritten
import jax
import jax.numpy as jnp
import numpy as np
from timing import seconds
from workloads import predictor, workload

import jaxlik as jl

CASES = ("logistic:200:6", "probit:3000:10", "poisson:500:8", "student t:1000:6", "gamma:300:5")
SECONDS = 1.0


def _gamma(key, theta, d):
    shape, mean = jnp.exp(theta[-1]), jnp.exp(predictor(theta[:-1], d))
    return jax.random.gamma(key, shape, mean.shape) * mean / shape


def _student(key, theta, d):
    return predictor(theta[:-1], d) + jnp.exp(theta[-1]) * jax.random.t(key, 4.0, d["y"].shape)


def _binary(link):
    return lambda key, theta, d: jax.random.bernoulli(key, link(predictor(theta, d))) * 1.0


RESPONSES = {
    "logistic": (jl.binary, _binary(jax.nn.sigmoid)),
    "probit": (jl.binary, _binary(jax.scipy.special.ndtr)),
    "poisson": (jl.counts, lambda k, theta, d: jax.random.poisson(k, jnp.exp(predictor(theta, d)))),
    "student t": (jl.real, _student),
    "gamma": (jl.positive, _gamma),
}


def parametric(name, n, p):
    """jaxlik's call for a count, and a hand-written replicate with its arguments."""
    (loglik, start, data), (domain, draw) = workload(name, n, p), RESPONSES[name]
    fit = jl.Model(loglik, start, response={"y": domain}).fit(data)

    def replicate(key, theta, data):
        data = data | {"y": draw(key, theta, data)}
        return handwritten.newton(lambda x: loglik(x, data).sum(), theta)[0]

    def ours(count):
        return jl.bootstrap(fit, kind="parametric", n_resamples=count, seed=0, progress=False)

    return ours, replicate, (fit.params, data)


def permutation(name, n, p):
    loglik, _, data = workload(name, n, p - 1)
    data["treated"] = np.arange(n) % 2 * 1.0
    model, null = jl.Model(loglik, np.zeros(p)), {"theta[0]": 0.0}
    fit = model.fit(data)

    def replicate(key, theta, data):
        data = data | {"treated": jax.random.permutation(key, data["treated"])}
        return loglik(handwritten.newton(lambda x: loglik(x, data).sum(), theta)[0], data).sum()

    def ours(count):
        options = {"n_resamples": count, "seed": 0, "progress": False}
        return jl.permutation_test(fit, null=null, permute="treated", **options)

    return ours, replicate, (model.fit(data, fixed=null).params, data)


def compare(job, case):
    name, n, p = case.split(":")
    ours, replicate, arguments = job(name, int(n), int(p))
    first, usual = seconds(ours, 9999), seconds(ours, 9999)
    count = max(9999, int(9999 * SECONDS / usual))
    each = seconds(ours, count) / count
    theirs = handwritten.best_batch(replicate, arguments, int(n) * int(p))[0]
    print(
        f"{job.__name__:13}{case:20}{first:9.2f}{usual:9.3f}{each * 1e6:10.1f}"
        f"{theirs * 1e6:12.1f}{theirs / each:7.1f}",
        flush=True,
    )
    return theirs / each


if __name__ == "__main__":
    jobs = [job for job in (parametric, permutation) if job.__name__ in sys.argv]
    cases = [word for word in sys.argv[1:] if ":" in word] or CASES
    print(f"{'':33}{'first s':>9}{'9,999 s':>9}{'refit us':>10}{'by hand us':>12}{'ratio':>7}")
    for job in jobs or (parametric, permutation):
        ratios = [compare(job, case) for case in cases]
        print(f"{job.__name__}: geometric mean {geometric_mean(ratios):.1f}")
