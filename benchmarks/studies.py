"""Simulation studies and many fits, beside what one would write by hand.

Run `python -m benchmarks.studies [models] [centre] [genes] [nested]`; by default all run.
Times are those of a second call, draws and tables included. The first call's time is beside them.
"""

import resource
import subprocess
import sys
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxlik as jl
from benchmarks import handwritten, workloads


def timed(call):
    """The seconds of the first call and of the second, and the second's result."""
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - began)
    return *seconds, result


RESPONSES = {
    "logistic": lambda key, eta: jax.random.bernoulli(key, jax.nn.sigmoid(eta)) * 1.0,
    "probit": lambda key, eta: (jax.random.normal(key, eta.shape) < eta) * 1.0,
    "poisson": lambda key, eta: jax.random.poisson(key, jnp.exp(eta)) * 1.0,
}


def regression(name, n, p):
    """A family's model, its true parameters, and a generator of covariates and responses."""
    family = workloads.FAMILIES[name]
    beta = np.linspace(-0.8, 0.8, p - family.extra) / np.sqrt(p)

    def generate(key):
        first, second = jax.random.split(key)
        design = jnp.column_stack([jnp.ones(n), jax.random.normal(first, (n, len(beta) - 1))])
        return {"X": design, "y": RESPONSES[name](second, design @ beta)}

    return jl.Model(family.loglik, np.zeros(p)), np.append(beta, [0.0] * family.extra), generate


def models():
    """Both sides run the same generator, in plain JAX. Newton by hand starts at the truth."""
    print("Fitted models with standard errors: microseconds a data set")
    print(f"{'':24}{'jaxlik':>9}{'by hand':>9}{'ratio':>7}{'first call, s':>15}")
    ratios = []
    for name, n, p in [("logistic", 200, 5), ("probit", 1000, 8), ("poisson", 100, 4)]:
        model, truth, generate = regression(name, n, p)

        def by_hand(key, start, model=model, generate=generate):
            data = generate(key)
            theta, information = handwritten.newton(lambda x: model.loglik(x, data).sum(), start)
            return theta, jnp.sqrt(jnp.diag(jnp.linalg.inv(information)))

        count = 40_000_000 // (n * p)
        first, ours, _ = timed(
            lambda model=model, truth=truth, generate=generate, count=count: jl.study(
                generate, {"ml": model}, truth=truth, n_simulations=count, seed=0, progress=False
            )
        )
        theirs = handwritten.best_batch(by_hand, (truth,), n * p)[0]
        ratios.append(theirs * count / ours)
        row = f"{1e6 * ours / count:9.1f}{1e6 * theirs:9.1f}{ratios[-1]:7.1f}{first:15.1f}"
        print(f"{f'{name} {n} x {p}':24}{row}", flush=True)
    print(f"geometric mean of the ratios: {np.exp(np.mean(np.log(ratios))):.1f}\n")


def centre(count=1_000_000, n=15):
    """The mean with its t interval, the 20% trimmed mean and the median of samples from t(5)."""
    from scipy import stats

    reach = stats.t.ppf(0.975, n - 1)

    def generate(key):
        return 1 + jl.random.t(key, 5, (n,))

    def mean(x):
        se = x.std(ddof=1) / np.sqrt(n)
        return jl.Estimate(x.mean(), se, x.mean() - reach * se, x.mean() + reach * se)

    def in_numpy():
        x = 1 + np.random.default_rng(0).standard_t(5, (count, n))
        means, se = x.mean(axis=1), x.std(axis=1, ddof=1) / np.sqrt(n)
        x.sort(axis=1)
        errors = np.array([means, x[:, 3:-3].mean(axis=1), x[:, n // 2]]) - 1
        return errors.mean(axis=1), (errors**2).mean(axis=1), np.mean(abs(errors[0]) <= reach * se)

    estimators = {
        "mean": mean,
        "trimmed": lambda x: jl.stats.trim_mean(x, 0.2),
        "median": jl.stats.median,
    }
    first, ours, _ = timed(
        lambda: jl.study(
            generate, estimators, truth=1.0, n_simulations=count, seed=0, progress=False
        ).table()
    )
    theirs = timed(in_numpy)[1]
    print(f"Three estimators, {count:,} data sets: jaxlik {ours:.2f} s (first call {first:.2f} s),")
    print(f"NumPy {theirs:.2f} s, ratio {theirs / ours:.1f}\n", flush=True)


def genes(count=20_000, n=60, p=4, compared=100):
    """Counts whose means run from 1 to 10,000, against one design matrix."""
    import statsmodels.api as sm

    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(n), np.arange(n) % 2, rng.standard_normal((n, p - 2))])
    beta = np.column_stack([rng.uniform(0, 9.2, count), rng.normal(0, 0.3, (count, p - 1))])
    means = np.exp(beta @ design.T)
    cases = {
        "poisson": (rng.poisson(means), lambda y: sm.GLM(y, design, sm.families.Poisson()).fit()),
        "negative binomial": (
            rng.poisson(rng.gamma(3, means / 3)),
            lambda y: sm.NegativeBinomial(y, design).fit(disp=0),
        ),
        "logistic": (
            rng.logistic(size=(count, n)) < (beta - [4.6, *[0] * (p - 1)]) @ design.T / 4,
            lambda y: sm.Logit(y, design).fit(disp=0),
        ),
    }
    print(f"fit_many, {count:,} data sets of {n} rows: microseconds a fit")
    print(f"{'':19}{'jaxlik':>9}{'statsmodels':>13}{'ratio':>7}{'first call, s':>15}{'failed':>8}")
    for name, (responses, peer) in cases.items():
        family, data = workloads.FAMILIES[name], {"X": design, "y": responses.astype(float)}
        model = jl.Model(family.loglik, np.zeros(p + family.extra))
        first, ours, table = timed(
            lambda model=model, data=data: model.fit_many(data, each="y", progress=False).table()
        )
        with warnings.catch_warnings(action="ignore"):
            rows = data["y"][:compared]
            theirs = timed(lambda peer=peer, rows=rows: [peer(y).bse for y in rows])[1] / compared
        failed = (table["status"] != "converged").sum() // len(model.start)
        row = f"{1e6 * ours / count:9.1f}{1e6 * theirs:13.0f}{theirs * count / ours:7.1f}"
        print(f"{name:19}{row}{first:15.1f}{failed:8}", flush=True)
    print()


def nested_here(count=1000):
    model, truth, generate = regression("logistic", 100, 3)
    bootstrap = jl.estimator(model, "percentile", n_resamples=999)
    began = time.perf_counter()
    result = jl.study(generate, {"bootstrap": bootstrap}, truth=truth, n_simulations=count, seed=0)
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak /= 1e9 if sys.platform == "darwin" else 1e6
    print(f"{count:,} data sets with 999 bootstrap refits each: {seconds:.1f} s, peak {peak:.2f} GB")
    print(f"coverage {result.table()['coverage'].round(3).tolist()}")


def nested():
    """In a process of its own, so that the peak memory is its own."""
    code = "from benchmarks.studies import nested_here; nested_here()"
    subprocess.run([sys.executable, "-c", code], check=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (models, centre, genes, nested)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
