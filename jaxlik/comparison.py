"""Several fits of the same data, side by side."""

import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxlik.errors import InputError
from jaxlik.fit import Fit
from jaxlik.inference.covariance import require_trust
from jaxlik.inference.same_data import require_same_data
from jaxlik.solvers.verdict import has_maximum

if TYPE_CHECKING:
    import pandas as pd


def compare(*fits: Any, nested: bool = False) -> "pd.DataFrame":
    """Compare fits of the same data by AIC and BIC and, if they are nested, by likelihood ratios.

    Args:
        *fits: The fits; or one dict of them, whose keys label the rows.
        nested: Test each fit against the one before it, which must be nested in it.

    Returns:
        A row for each fit: `df` (its free parameters), `loglik`, `aic` and `bic`; if nested,
        `statistic` and `pvalue` too.

    Raises:
        InputError: If the data differ, a fit has no maximum, or the order is not nested.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxlik as jl
        >>> poisson = jl.Model(lambda mean, y: y * jnp.log(mean) - mean, start=1.0)
        >>> y = [2, 3, 7]
        >>> fits = {"two": poisson.fit(y, fixed={"theta": 2.0}), "free": poisson.fit(y)}
        >>> jl.compare(fits, nested=True).round(3)
              df  loglik    aic    bic  statistic  pvalue
        two    0   2.318 -4.636 -4.636        NaN     NaN
        free   1   4.636 -7.271 -8.172      4.636   0.031
    """
    import pandas as pd

    is_labelled = len(fits) == 1 and isinstance(fits[0], Mapping)
    labelled = dict(fits[0] if is_labelled else enumerate(fits))
    if not labelled or not all(isinstance(fit, Fit) for fit in labelled.values()):
        raise InputError(
            "jl.compare needs fits, as in jl.compare(small, large), or a dict of them."
        )
    for label, fit in labelled.items():
        if not has_maximum(fit._solution)[0]:
            raise InputError(f"Fit {label!r} has no maximum to compare. {fit.message}")
    for a, b in itertools.combinations(labelled.values(), 2):
        require_same_data(a._problem, b._problem)
    rows = [[fit.df, fit.loglik, fit.aic, fit.bic] for fit in labelled.values()]
    table = pd.DataFrame(rows, list(labelled), ["df", "loglik", "aic", "bic"])
    if nested:
        for fit in labelled.values():
            require_trust(fit.cov_type, "A likelihood ratio", "Use larger.test(smaller).")
        tests = [large.test(small, "lr") for small, large in itertools.pairwise(labelled.values())]
        table["statistic"] = [math.nan, *(test.statistic for test in tests)]
        table["pvalue"] = [math.nan, *(test.pvalue for test in tests)]
    return table
