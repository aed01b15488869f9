"""From the ways in which a user can write a null, to a `Null`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlik.errors import InputError
from jaxlik.inference.derived import Derived, derive
from jaxlik.inference.fixed_values import fixed_values
from jaxlik.inference.nesting import nested_null
from jaxlik.inference.null import Null, Restricted
from jaxlik.inference.restriction import Restriction, independent_restrictions
from jaxlik.inputs.checks import brief
from jaxlik.inputs.layout import is_pandas
from jaxlik.likelihood.problem import Problem
from jaxlik.solvers.verdict import Solution


def _as_values(of: Derived, thetas: np.ndarray) -> tuple[dict[int, float], np.ndarray] | None:
    """The values and signs, if each residual is a multiple of one parameter minus a constant."""
    thetas = np.array([*thetas, np.zeros(thetas.shape[1]), -1.5 * thetas[0] - 1])
    first, *others = of.jacobian(thetas)
    rows, positions = np.nonzero(first)
    is_plain = np.array_equal(rows, np.arange(len(first))) and len(set(positions)) == len(rows)
    if not is_plain or not all(np.array_equal(first, each) for each in others):
        return None
    slopes, residuals = first[rows, positions], of.values(thetas)
    values = -residuals[-2] / slopes + 0.0
    if not np.allclose(residuals, slopes * (thetas[:, positions] - values), rtol=1e-9):
        return None
    return dict(zip(positions.tolist(), values.tolist(), strict=True)), np.sign(slopes)


@np.errstate(all="ignore")
def parse_null(null: Any, problem: Problem, solution: Solution, starts: np.ndarray) -> Null:
    """Check a null against a problem.

    Args:
        null: `{flat name: value}`, a function of the parameters that is zero under the null, or
            the `Restricted` that holds a smaller fit.
        problem: The unrestricted problem.
        solution: Its fit, in the first lane.
        starts: Points of the problem from which to search for the restricted maximum.
    """
    solution = solution.take([0])
    if isinstance(null, Restricted):
        return nested_null(problem, solution, null)
    if (isinstance(null, Mapping) or is_pandas(null)) and len(null):
        values = problem.coordinates.layout.assignments(dict(null), "null")
        return fixed_values(problem, solution, values, starts)
    if not callable(null):
        raise InputError(
            f"null must be values by name, such as {{{problem.names[-1]!r}: 0}}, a function of the "
            f"parameters that is zero under the null, or a smaller fit; not {brief(null)}."
        )
    of = derive(null, problem.coordinates.layout, "The null")
    if of.graph.uses("eq") and not of.jacobian(solution.theta).any():
        raise InputError("The null must return what is zero under it: write a - b, not a == b.")
    thetas = np.array([solution.theta[0], problem.anchor])
    if (plain := _as_values(of, thetas)) is not None:
        return fixed_values(problem, solution, plain[0], starts, plain[1])
    if not (df := independent_restrictions(problem, of.jacobian(thetas))):
        raise InputError(
            "The null restricts nothing: its derivatives in the free parameters are all zero. It "
            "must be a smooth function of them, such as lambda p: p['a'] - p['b']."
        )
    text = "the given function is zero"
    return Restriction(problem=problem, text=text, df=df, of=of)
