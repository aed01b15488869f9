"""Simulation studies and many fits, beside what one would write by hand.

    python benchmarks/studies.py [job ...]

A job is `models`, `centre`, `genes`, `intervals` or `nested`, and by default all run.
`models:probit` or `genes:poisson` picks one row.
Times are those of a second call, draws and tables included. The first call's time is beside them.
"""

import sys
import warnings
from functools import partial
from statistics import geometric_mean

import handwritten
import jax
import jax.numpy as jnp
import numpy as np
import workloads
from isolation import isolated
from timing import seconds, timed

import jaxlik as jl

study = partial(jl.study, seed=0, progress=False)


def twice(call):
    """The seconds of a first call and of a second, and the second's result."""
    return seconds(call), *timed(call)


RESPONSES = {
    "logistic": lambda key, eta: jax.random.bernoulli(key, jax.nn.sigmoid(eta)) * 1.0,
    "probit": lambda key, eta: (jax.random.normal(key, eta.shape) < eta) * 1.0,
    "poisson": lambda key, eta: jax.random.poisson(key, jnp.exp(eta)) * 1.0,
}
# The family, rows, parameters, and whether every data set has the same covariates.
REGRESSIONS = {
    "logistic": ("logistic", 200, 5, False),
    "fixed": ("logistic", 200, 5, True),
    "probit": ("probit", 1000, 8, False),
    "poisson": ("poisson", 100, 4, False),
}


def regression(name, n, p, is_fixed=False):
    """A family's model, its true parameters, and a generator of covariates and responses."""
    beta = np.linspace(-0.8, 0.8, p) / np.sqrt(p)
    fixed = np.random.default_rng(0).standard_normal((n, p - 1))

    def generate(key):
        first, second = jax.random.split(key)
        covariates = fixed if is_fixed else jax.random.normal(first, fixed.shape)
        design = jnp.column_stack([jnp.ones(n), covariates])
        return {"X": design, "y": RESPONSES[name](second, design @ beta)}

    return jl.Model(workloads.FAMILIES[name].loglik, np.zeros(p)), beta, generate


def model_row(name, n, p, is_fixed):
    model, truth, generate = regression(name, n, p, is_fixed)

    def by_hand(key, start):
        data = generate(key)
        theta, information = handwritten.newton(lambda x: model.loglik(x, data).sum(), start)
        return theta, jnp.sqrt(jnp.diag(jnp.linalg.inv(information)))

    count = 50_000_000 // (n * p)
    first, ours, _ = twice(lambda: study(generate, {"ml": model}, truth=truth, n_simulations=count))
    theirs = handwritten.best_batch(by_hand, (truth,), n * p)[0]
    label, ratio = f"{name} {n} x {p}{', fixed X' * is_fixed}", theirs * count / ours
    print(f"{label:26}{1e6 * ours / count:9.1f}{1e6 * theirs:9.1f}{ratio:7.1f}{first:15.1f}")
    return ratio


def models(*chosen):
    """Both sides get the same generator, in plain JAX. Newton by hand starts at the truth."""
    print("Fitted models with standard errors: microseconds a data set")
    print(f"{'':26}{'jaxlik':>9}{'by hand':>9}{'ratio':>7}{'first call, s':>15}")
    ratios = [model_row(*REGRESSIONS[name]) for name in chosen or REGRESSIONS]
    print(f"geometric mean of the ratios: {geometric_mean(ratios):.1f}")


def centre(count=1_000_000, n=15):
    """The mean with its t interval, the 20% trimmed mean and the median of samples from t(5)."""
    from scipy import stats

    reach = stats.t.ppf(0.975, n - 1)

    def generate(key):
        return 1 + jax.random.t(key, 5, (n,))

    def mean(x):
        se = x.std(ddof=1) / np.sqrt(n)
        return jl.Estimate(x.mean(), se, x.mean() - reach * se, x.mean() + reach * se)

    def in_numpy():
        x = 1 + np.random.default_rng(0).standard_t(5, (count, n))
        means, se = x.mean(axis=1), x.std(axis=1, ddof=1) / np.sqrt(n)
        x.sort(axis=1)
        errors = np.array([means, x[:, 3:-3].mean(axis=1), x[:, n // 2]]) - 1
        return errors.mean(axis=1), (errors**2).mean(axis=1), np.mean(abs(errors[0]) <= reach * se)

    estimators = {"mean": mean, "trim": lambda x: jl.stats.trim_mean(x, 0.2), "median": jnp.median}
    first, ours, _ = twice(lambda: study(generate, estimators, truth=1.0, n_simulations=count))
    theirs = twice(in_numpy)[1]
    print(f"Three estimators, {count:,} data sets: jaxlik {ours:.2f} s (first call {first:.2f} s),")
    print(f"NumPy {theirs:.2f} s, ratio {theirs / ours:.1f}")


def genes(*chosen, count=20_000, n=60, p=4, compared=100):
    """Counts whose means run from 1 to 10,000, and binary responses, against one design matrix."""
    import statsmodels.api as sm

    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(n), np.arange(n) % 2, rng.standard_normal((n, p - 2))])
    beta = np.column_stack([rng.uniform(0, 9.2, count), rng.normal(0, 0.3, (count, p - 1))])
    eta = beta @ design.T
    cases = {
        "poisson": (rng.poisson(np.exp(eta)), sm.Poisson),
        "negative binomial": (rng.poisson(rng.gamma(3, np.exp(eta) / 3)), sm.NegativeBinomial),
        "logistic": (rng.logistic(size=eta.shape) < (eta - 4.6) / 4, sm.Logit),
    }

    def row(name, responses, peer):
        family, data = workloads.FAMILIES[name], {"X": design, "y": responses.astype(float)}
        model = jl.Model(family.loglik, np.zeros(p + family.extra))
        first, ours, table = twice(lambda: model.fit_many(data, each="y", progress=False).table())
        with warnings.catch_warnings(action="ignore"):
            loop = twice(lambda: [peer(y, design).fit(disp=0).bse for y in data["y"][:compared]])
        ours, theirs = 1e6 * ours / count, 1e6 * loop[1] / compared
        failed = (table["status"] != "converged").sum() // len(model.start)
        print(f"{name:19}{ours:9.1f}{theirs:13.0f}{theirs / ours:7.1f}{first:15.1f}{failed:8}")

    print(f"fit_many, {count:,} data sets of {n} rows: microseconds a fit")
    print(f"{'':19}{'jaxlik':>9}{'statsmodels':>13}{'ratio':>7}{'first call, s':>15}{'failed':>8}")
    for name in chosen or cases:
        row(name, *cases[name])


def intervals(count=10_000):
    """Studies of other intervals and tests, for which there is no hand-written peer."""
    model, truth, generate = regression("logistic", 100, 3)
    data = study(generate, {"y": lambda d: d["y"][0]}, truth=0.5, n_simulations=1).sample(0)
    fit = jl.Model(model.loglik, model.start, response={"y": jl.binary}).fit(data)
    options = {"n_simulations": count, "seed": 0, "progress": False}

    def of(interval):
        return partial(jl.study, generate, {"ml": jl.estimator(model, interval)}, truth=truth)

    jobs = {
        **{interval: of(interval) for interval in ("wald", "sandwich", "profile")},
        "power of the LR test": partial(jl.power, generate, jl.tester(model, {"theta[2]": 0.0})),
        "calibrate": partial(jl.calibrate, fit),
    }
    print(f"Logistic 100 x 3, {count:,} data sets: seconds")
    print(f"{'':22}{'second call':>12}{'first call':>12}")
    for name, job in jobs.items():
        first, second, _ = twice(partial(job, **options))
        print(f"{name:22}{second:12.2f}{first:12.1f}")


def nested_here(count):
    model, truth, generate = regression("logistic", 100, 3)
    estimators = {"bootstrap": jl.estimator(model, "percentile", n_resamples=999)}
    taken, result = timed(study, generate, estimators, truth=truth, n_simulations=count)
    return taken, result.table()["coverage"].round(3).tolist()


def nested(count=1000):
    """In a process of its own, so that the compilation and the peak memory are its own."""
    (taken, coverage), peak = isolated(nested_here, count)
    print(f"Logistic 100 x 3, {count:,} data sets with 999 bootstrap refits each: {taken:.1f} s,")
    print(f"peak memory {peak:.0f} MB, coverage {coverage}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (models, centre, genes, intervals, nested)}
    sys.stdout.reconfigure(line_buffering=True)
    for argument in sys.argv[1:] or parts:
        part, *rows = argument.split(":")
        parts[part](*rows)
        print()
