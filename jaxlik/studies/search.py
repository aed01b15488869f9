"""`jl.sample_size`: the smallest n at which a test has the power that is wanted."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlik import engine
from jaxlik.errors import InputError
from jaxlik.inputs.checks import fraction, whole_number
from jaxlik.report import Report, with_error
from jaxlik.studies.bracketing import find
from jaxlik.studies.rejection import (
    Power,
    generated,
    job_for,
    parts_of,
    pvalues_of,
    rejection_rate,
    require_pvalues,
)

_LARGEST = 10**8


@dataclass(frozen=True, eq=False, repr=False)
class SampleSize(Power):
    """The result of `jl.sample_size`.

    `table()` has every n that was tried. `replicates` and `sample` are those at the answer.

    Attributes:
        target: The power that was asked for.
        n: The answer.
        power: The simulated power there, and `power_mcse` its Monte Carlo standard error.
    """

    target: float
    n: int
    power: float
    power_mcse: float

    def _report(self) -> Report:
        _, *others = self._facts().items()
        facts = {"n": self.n, "Power": with_error(self.power, self.power_mcse), **dict(others)}
        shown = self._table[["n", "power", "power_mcse", "n_failed", "n_simulations"]]
        return Report(f"Sample size for a power of {self.target:g}", facts, shown, self._notes())


def _limits(between: Any) -> tuple[int, int]:
    if np.shape(between) != (2,):
        raise InputError(f"between must be the least and the greatest n to try, not {between!r}.")
    low = whole_number("The lower limit in between", between[0], most=_LARGEST)
    return low, whole_number("The upper limit in between", between[1], low + 1, _LARGEST)


def sample_size(
    generate: Any,
    test: Any,
    *,
    between: tuple[int, int],
    power: float = 0.8,
    alpha: float = 0.05,
    n_simulations: int = 20_000,
    seed: Any = None,
    progress: bool | None = None,
    batch_size: int | None = None,
    checkpoint: Any = None,
    executor: Any = None,
) -> SampleSize:
    """Find the smallest `n` at which a test has the given power, within Monte Carlo error.

    Args:
        generate: A JAX function `generate(key, n)` that gives one data set.
        test: A JAX function from the data to a p-value, or a `jl.tester`.
        between: The least and the greatest n to try. Power must rise with n between them.
        power: The target.
        alpha: The test rejects where its p-value is at most this.
        n_simulations: The number of data sets at each n that is near the answer.
        seed: An integer or a JAX key. None draws one and records it.
        progress: Whether to show a bar. None shows it for long runs.
        batch_size: How many data sets are computed at once. It changes no draw.
        checkpoint: A folder that keeps finished work, from which the same call resumes.
        executor: A Dask client, whose workers then do the work.

    Returns:
        The result, with `n`, and the `power` and `power_mcse` there.

    Raises:
        InputError: If the target lies outside `between`, an argument cannot be used, or the
            generator gives NaN.
    """
    import pandas as pd

    options = engine.Options(seed, progress, batch_size, checkpoint, executor)
    count = whole_number("n_simulations", n_simulations, most=engine.MAX_COUNT)
    (low, high), target, alpha = (
        _limits(between),
        fraction("power", power),
        fraction("alpha", alpha),
    )
    tried: dict[int, Any] = {}
    rows: dict[int, dict[str, Any]] = {}

    def simulate(n: int, size: int) -> float:
        if n in tried:
            data_sets, job, *_ = tried[n]
        else:
            (data_sets,) = generated(generate, test, [{"n": n}])
            job = job_for(test, data_sets)
        # Each run's own fingerprint guards its folder, and any search may reuse it.
        inner = options.within(f"n={n}", {"analysis": "sample size"})
        run = engine.run(job, size, inner, label=f"simulations at n={n}")
        fields = pvalues_of(job, run, data_sets.scenario)
        if n == high:
            require_pvalues([fields])
        tried[n] = data_sets, job, fields, run.seed
        rows[n] = {"n": n, **rejection_rate(fields, alpha), "n_simulations": size}
        return rows[n]["power"]

    n = find(simulate, low, high, target, alpha, count)
    (data_sets, _, fields, settled), row = tried[n], rows[n]
    table = pd.DataFrame([rows[each] for each in sorted(rows)])
    parts = parts_of([fields], [data_sets], settled)
    return SampleSize(*parts, table, alpha, target, n, row["power"], row["power_mcse"])
