"""Which of a scenario's values a user's function asks for."""

import inspect
from typing import Any

from jaxlik.errors import InputError
from jaxlik.studies.scenarios import Scenario


def parameters(function: Any) -> list[inspect.Parameter]:
    """A function's parameters, or none if it does not tell."""
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def asked_for(function: Any, scenario: Scenario, *, skip: int, is_open: bool = False) -> Scenario:
    """The values that a function names after its first `skip` parameters, or all for `**values`.

    A bare wrapper, `(*args, **kwargs)`, gets them all only if `is_open`.
    """
    listed = parameters(function)
    kinds = {parameter.kind for parameter in listed}
    is_wrapper = inspect.Parameter.VAR_POSITIONAL in kinds
    if inspect.Parameter.VAR_KEYWORD in kinds and (is_open or not is_wrapper):
        return scenario
    named = {parameter.name for parameter in listed[skip:]}
    return {name: value for name, value in scenario.items() if name in named}


def require_given(function: Any, values: Scenario, role: str, *, skip: int) -> None:
    """Refuse a function that needs more than its first `skip` arguments, a key and these values."""
    for parameter in parameters(function)[skip:]:
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        name = parameter.name
        if (
            parameter.default is parameter.empty
            and not is_variadic
            and name not in (*values, "key")
        ):
            first = "a key" if role == "generate" else "the whole data set, even jl.Samples,"
            raise InputError(
                f"{role} takes {name!r}, which the scenario does not give. It is called with "
                f"{first} as one argument, and then with values from grid by name. Add {name!r} "
                "to grid, or give it a default."
            )
