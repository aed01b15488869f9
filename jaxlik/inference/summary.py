"""What a fit says about itself when printed."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlik.inputs.checks import listing
from jaxlik.likelihood.problem import Problem
from jaxlik.report import Report
from jaxlik.solvers.methods import Search
from jaxlik.solvers.status import CONVERGED, STATUSES
from jaxlik.solvers.verdict import explain

if TYPE_CHECKING:
    import pandas as pd

_SOURCES = {
    "hessian": "the observed information",
    "expected": "the expected information",
    "opg": "the outer product of the scores",
    "sandwich": "the sandwich (HC0)",
}
_FEW_CLUSTERS = 30


def _error_notes(problem: Problem, cov_type: str) -> list[str]:
    codes = problem.table.clusters
    count = 0 if codes is None else int(codes.max()) + 1
    source = f"the sandwich over {count:,} clusters" if count else _SOURCES[cov_type]
    notes = [f"Standard errors are from {source}; limits are 95% Wald."]
    if 0 < count < _FEW_CLUSTERS:
        notes.append("With so few clusters these errors tend to be too small.")
    return notes


def summarise(
    problem: Problem,
    search: Search,
    cov_type: str,
    criteria: Mapping[str, float],
    table: "pd.DataFrame",
) -> Report:
    """The report on a fit, whose Wald table this is."""
    solution, held = search.solution, problem.coordinates.held
    facts: dict[str, Any] = {"Observations": problem.nobs}
    facts |= {label: f"{value:.3f}" for label, value in criteria.items()}
    notes = [explain(solution, problem.names)] if solution.status[0] != CONVERGED else []
    if table["se"].notna().any():
        notes += _error_notes(problem, cov_type)
    if held.any():
        notes.append(f"Fixed: {listing(np.array(problem.names, dtype=object)[held])}.")
        table = table.copy()
        table.loc[held, ["se", "lower", "upper"]] = np.nan
    if problem.table.weights is not None:
        notes.append(f"The observations are {problem.table.n_rows:,} weighted rows.")
    if dropped := problem.table.n_dropped:
        reason = "a missing value" + ("" if problem.table.weights is None else " or a zero weight")
        notes.append(f"Left out for {reason}: {dropped:,} row{'s' * (dropped > 1)}.")
    steps = int(solution.iterations[0])
    title = (
        f"Maximum-likelihood fit: {STATUSES[solution.status[0]]} "
        f"({search.settings.name}, {steps:,} iteration{'s' * (steps != 1)})"
    )
    has_content = table.notna().any() | table.columns.isin(["estimate", "se"])
    return Report(title, facts, table.loc[:, has_content], notes)
