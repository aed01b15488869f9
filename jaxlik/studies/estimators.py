"""Models as estimators: which interval to study, and how to fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlik.errors import InputError
from jaxlik.fit import Fit
from jaxlik.inference.covariance import require_trust
from jaxlik.inference.derived import derive
from jaxlik.inputs.checks import choice
from jaxlik.inputs.layout import Layout
from jaxlik.model import Model
from jaxlik.repeated.fitter import checked_options
from jaxlik.repeated.job import Fields, Fitted, Summary
from jaxlik.repeated.summaries import Estimates, Profiled, analysis_seed
from jaxlik.resampling.bootstrap import METHODS, bootstrap
from jaxlik.solvers.status import is_converged

_BOOTSTRAP_OPTIONS = ("n_resamples", "kind", "strata", "block_length")
_N_RESAMPLES = 999


def fit_options(model: Any, role: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """All the options with which a model is fitted to each simulated data set."""
    if not isinstance(model, Model):
        hint = " For a fit's model, pass fit.model." if isinstance(model, Fit) else ""
        raise InputError(f"{role} needs a jl.Model, not a {type(model).__name__}.{hint}")
    if options.get("missing", "raise") != "raise":
        raise InputError(
            "Simulated data may hold no NaN, so missing= has nothing to drop. To study missing "
            "data, generate a column of ones and zeros, and name it as weights=."
        )
    return checked_options(model, options)


@dataclass(frozen=True, eq=False)
class _Bootstrapped:
    """The estimates, with errors and limits from a bootstrap of each data set's fit."""

    base: Estimates
    of: Any
    interval: str
    level: float
    options: Mapping[str, Any]
    needs_fit = True

    @property
    def widths(self) -> Mapping[str, int]:
        return {**self.base.widths, "lower": self.base.size, "upper": self.base.size}

    @property
    def identity(self) -> tuple[Any, ...]:
        options = ((name, np.asarray(x).tolist()) for name, x in sorted(self.options.items()))
        return *self.base.identity, self.interval, self.level, *options

    def limits(self, fit: Fit, seed: Any) -> Fields:
        result = bootstrap(fit, of=self.of, seed=seed, progress=False, **self.options)
        lower, upper = result.confint(self.level, self.interval).to_numpy().T
        return {"se": result.table()["se"].to_numpy(), "lower": lower, "upper": upper}

    def __call__(self, fitted: Fitted) -> Fields:
        assert fitted.fit is not None
        found = self.base(fitted) | {"se": np.array(np.nan)}
        if not is_converged(fitted.solution.status)[0]:
            return found
        try:
            return found | self.limits(fitted.fit, analysis_seed(fitted))
        except InputError:  # the example passed, so every resample of this data set has failed
            return found


@dataclass(frozen=True, eq=False)
class Estimator:
    """A model, with the way to fit it and the interval to study. See `estimator`."""

    model: Model
    interval: str
    of: Any
    options: Mapping[str, Any]
    bootstrap_options: Mapping[str, Any]

    def shares_fits_with(self, other: "Estimator") -> bool:
        """Whether both fit one model in one way, and at one pace."""
        pairs = zip(self.options.values(), other.options.values(), strict=True)
        return (
            self.model is other.model
            and all(
                a is b or (isinstance(a, str | int) and isinstance(b, type(a)) and a == b)
                for a, b in pairs
            )
            and bool(self.bootstrap_options) == bool(other.bootstrap_options)
        )

    def layout(self, example: Fit) -> Layout:
        """The names and shapes of its estimates."""
        layout = example._problem.coordinates.layout
        return layout if self.of is None else derive(self.of, layout).layout

    def summary(self, example: Fit, level: float, entries: tuple[int, ...]) -> Summary:
        """What to keep of each fit. Only the estimates at `entries` need a costly interval."""
        params = example._problem.coordinates.layout
        base = Estimates(self.layout(example).size, self.of and derive(self.of, params))
        if self.interval == "wald":
            return base
        if self.interval == "profile":
            require_trust(example.cov_type, "A profile interval", "Use interval='wald'.")
            return Profiled(base, level, entries)
        summary = _Bootstrapped(base, self.of, self.interval, level, self.bootstrap_options)
        if example.converged:
            summary.limits(example, 0)  # refuses options that do not suit the model
        return summary


def estimator(model: Model, interval: str = "wald", of: Any = None, **options: Any) -> Estimator:
    """A model as an estimator for `jl.study`, with the interval whose coverage is studied.

    Args:
        model: Fitted to each data set.
        interval: `"wald"`, `"sandwich"` (Wald with `cov_type="sandwich"`) or `"profile"`; or a
            bootstrap of each fit: `"bca"`, `"percentile"`, `"basic"`, `"normal"`, `"studentized"`.
        of: A function of the parameters, to study in their place.
        **options: Those of `model.fit`. For a bootstrap interval, also `n_resamples` (by default
            999), `kind`, `strata` and `block_length`.

    Raises:
        InputError: If the model, the interval or an option cannot be used.
    """
    choice("interval", interval, ("wald", "sandwich", "profile", *METHODS))
    nested = {name: options.pop(name) for name in _BOOTSTRAP_OPTIONS if name in options}
    if interval in METHODS:
        nested.setdefault("n_resamples", _N_RESAMPLES)
    elif nested:
        raise InputError(
            f"{next(iter(nested))} is for a bootstrap, but interval={interval!r} needs none. "
            "Choose one that does, such as interval='percentile'."
        )
    if interval == "sandwich":
        if options.setdefault("cov_type", "sandwich") != "sandwich":
            raise InputError("interval='sandwich' sets cov_type. Leave out one of the two.")
        interval = "wald"
    return Estimator(model, interval, of, fit_options(model, "jl.estimator", options), nested)
