"""What the benchmarks against SciPy's resampling share: the command line and the table."""

import argparse

import jax.numpy as jnp
import numpy as np
from timing import seconds

import jaxlik as jl

BATCH_ELEMENTS = (2**14, 2**17, 2**20)


def correlation(x, y, axis=-1):
    x, y = (z - z.mean(axis, keepdims=True) for z in (x, y))
    return (x * y).sum(axis) / ((x * x).sum(axis) * (y * y).sum(axis)) ** 0.5


def gap(x, y, axis=-1):
    return x.mean(axis) - y.mean(axis)


def scipy_seconds(peer, count, batches):
    """The least time of two more runs at whichever batch size was quickest in a first."""

    def run(batch):
        rng = np.random.default_rng(0)
        return seconds(peer, vectorized=True, n_resamples=count, batch=batch, rng=rng)

    least, best = min((run(batch), batch) for batch in batches)
    return least if least > 0.5 else min(least, run(best), run(best))


def main(description, sizes, cases, ours, theirs):
    """Time `ours(case, count)` and `theirs(case, n, count)` for the chosen `cases(n)`."""
    names = list(dict.fromkeys(name for n in sizes for name in cases(n)))
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("jobs", nargs="*", help=f"any of: {', '.join(names)} (default: all)")
    parser.add_argument("--n", type=int, nargs="+", choices=list(sizes), default=list(sizes))
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(names):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    jl.bootstrap(jnp.sum, [1.0, 2.0], n_resamples=9).confint()  # loads pandas and starts XLA
    print(f"{'job':18}{'n':>8}{'resamples':>10}{'first, s':>10}{'again, s':>10}", end="")
    print(f"{'SciPy, s':>10}{'ratio':>7}")
    for n in arguments.n:
        for name, case in cases(n).items():
            if arguments.jobs and name not in arguments.jobs:
                continue
            count = case.count or sizes[n]
            first, *later = (seconds(ours, case=case, count=count) for _ in range(4))
            line = f"{name:18}{n:8}{count:10}{first:10.3f}{min(later):10.4f}"
            if case.theirs is not None:
                peer = theirs(case, n, count)
                line += f"{peer:10.3f}{peer / min(later):7.1f}"
            print(line, flush=True)
