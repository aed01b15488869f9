"""Bootstrap refits: jaxlik beside hand-written JAX, optimistix and a statsmodels loop.

    python benchmarks/bootstrap_refits.py [--jax-only] [family:rows:parameters ...]

Times include the draws. The error is the largest over up to 100 replicates, in standard errors,
against Newton's method run to the limit of float64 on the same resample.
"""

import argparse
import time
import warnings
from statistics import geometric_mean

import handwritten
import jax
import jax.numpy as jnp
import numpy as np
from isolation import isolated
from timing import timed
from workloads import workload

import jaxlik as jl

CASES = (
    "logistic:200:6",
    "logistic:5000:20",
    "probit:200:5",
    "probit:3000:14",
    "negative binomial:300:5",
    "negative binomial:5000:8",
    "poisson:500:10",
    "weibull:1000:8",
    "student t:400:6",
    "gamma:2000:10",
    "zero-inflated:800:6",
    "beta:600:6",
    "ordinal:1000:8",
    "mixture:500:5",
    "logistic:5000:100",
)
SECONDS = 1.5
CHECKED = 100


def fitted(case):
    name, n, p = case.split(":")
    loglik, start, data = workload(name, int(n), int(p))
    return loglik, data, jl.Model(loglik, start).fit(data)


def largest_error(loglik, fit, resamples, estimates):
    @jax.jit
    def refined(theta, data):
        def total(theta):
            return loglik(theta, data).sum()

        return jax.lax.fori_loop(0, 3, lambda _, theta: handwritten.newton(total, theta)[0], theta)

    pairs = zip(resamples, np.asarray(estimates), strict=False)
    return max(float(np.max(np.abs(refined(theta, d) - theta) / fit.se)) for d, theta in pairs)


def time_jaxlik(case):
    _, data, fit = fitted(case)
    timings, count = [], 1024 if data["X"].size < 1e6 else 64
    for _ in range(3):
        taken, result = timed(jl.bootstrap, fit, n_resamples=count, seed=0, progress=False)
        timings.append((taken, count))
        if len(timings) == 2:
            count = max(count, int(count * SECONDS / timings[-1][0]))
    checked = np.flatnonzero(np.asarray(result.status) == "converged")[:CHECKED]
    estimates = result.replicates.to_numpy()[checked]
    return timings[0][0], timings[2][0] / count, (result.seed, checked), estimates


def optimistix_bfgs(total, start):
    import optimistix

    solver = optimistix.BFGS(rtol=1e-8, atol=1e-8)
    return optimistix.minimise(lambda x, _: -total(x), solver, start, throw=False).value, None


def jax_replicate(loglik, peer, by_counts):
    maximise = optimistix_bfgs if peer == "optimistix" else handwritten.newton
    return handwritten.bootstrap_refit(loglik, by_counts, maximise)


def time_jax(case, peer, by_counts, size):
    loglik, data, fit = fitted(case)
    replicate, n = jax_replicate(loglik, peer, by_counts), len(data["y"])
    first, each, (keys, estimates) = handwritten.time_batches(
        replicate, (fit.params, data), size, SECONDS
    )
    rows = [np.asarray(handwritten.resampled_rows(key, n)) for key in keys[:CHECKED]]
    return first, each, rows, np.asarray(estimates)


STATSMODELS = {
    "logistic": "Logit",
    "probit": "Probit",
    "poisson": "Poisson",
    "negative binomial": "NegativeBinomial",
}


def time_statsmodels(case):
    import statsmodels.api as sm

    warnings.simplefilter("ignore")
    _, data, fit = fitted(case)
    kind, start = getattr(sm, STATSMODELS[case.split(":")[0]]), fit.params
    has_size = kind is sm.NegativeBinomial
    start[-1] = np.exp(-start[-1]) if has_size else start[-1]
    rng, n, drawn, estimates, ends = np.random.default_rng(0), len(data["y"]), [], [], []
    began = time.perf_counter()
    while len(ends) < 3 or ends[-1] < SECONDS:
        drawn.append(rng.integers(0, n, n))
        model = kind(data["y"][drawn[-1]], data["X"][drawn[-1]], check_rank=False)
        estimates.append(model.fit(start, "newton", disp=0, skip_hessian=True, tol=1e-4).params)
        ends.append(time.perf_counter() - began)
    estimates = np.array(estimates)
    estimates[:, -1] = -np.log(estimates[:, -1]) if has_size else estimates[:, -1]
    return ends[0], (ends[-1] - ends[0]) / (len(ends) - 1), drawn[:CHECKED], estimates


def compare(case, all_peers):
    """Print a row for each contender, and return jaxlik's gain over hand-written JAX."""
    loglik, data, fit = fitted(case)
    results = {"jaxlik": isolated(time_jaxlik, case)}
    for peer in ("hand-written", "optimistix") if all_peers else ("hand-written",):
        searches = {
            by_counts: handwritten.best_batch(
                jax_replicate(loglik, peer, by_counts), (fit.params, data), data["X"].size
            )
            for by_counts in (False, True)
        }
        by_counts = min(searches, key=searches.get)
        searched, size = searches[by_counts]
        (first, each, *rest), peak = isolated(time_jax, case, peer, by_counts, size)
        label = f"{peer} ({'counts' if by_counts else 'rows'}, {size})"
        results[label] = (first, min(each, searched), *rest), peak
    if all_peers and case.split(":")[0] in STATSMODELS:
        results["statsmodels"] = isolated(time_statsmodels, case)

    ours = results["jaxlik"][0][1]
    for label, ((first, each, drawn, estimates), peak) in results.items():
        if label == "jaxlik":
            seed, checked = drawn
            result = jl.bootstrap(fit, n_resamples=checked.max() + 1, seed=seed, progress=False)
            resamples = map(result.sample, checked)
        else:
            resamples = ({key: column[rows] for key, column in data.items()} for rows in drawn)
        error = largest_error(loglik, fit, resamples, jnp.asarray(estimates))
        print(
            f"{case:26}{label:30}{first:9.2f}{each * 1e6:12.1f}{each / ours:8.1f}"
            f"{peak:9.0f}{error:10.0e}",
            flush=True,
        )
    return next(row[0][1] for label, row in results.items() if "hand" in label) / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--jax-only", action="store_true", help="skip optimistix and statsmodels")
    options = parser.parse_args()
    print(f"device: {jax.devices()[0].device_kind}, JAX {jax.__version__}")
    print(f"{'':56}{'first s':>9}{'refit us':>12}{'ratio':>8}{'peak MB':>9}{'error':>10}")
    gains = [compare(case, not options.jax_only) for case in options.cases]
    mean = geometric_mean(gains)
    print(f"gain over hand-written: geometric mean {mean:.1f}, least {min(gains):.1f}")


if __name__ == "__main__":
    main()
