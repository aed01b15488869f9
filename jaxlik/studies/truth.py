"""Matching the true values to each estimator's estimates."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxlik.errors import InputError
from jaxlik.inputs.checks import listing
from jaxlik.inputs.layout import Layout, Leaf
from jaxlik.studies.scenarios import Scenario, where
from jaxlik.studies.signatures import asked_for, parameters
from jaxlik.tracing.mistakes import explained


class Estimand(NamedTuple):
    """One estimate with its true value. Estimands of equal `identity` are the same quantity."""

    name: str
    position: int
    truth: float
    identity: tuple[int, int]


def _takes_dict(truth: Any, scenario: Scenario) -> bool:
    needed = [p for p in parameters(truth) if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    return len(needed) == 1 and needed[0].name not in scenario


def values_used(truth: Any, scenario: Scenario) -> Scenario:
    """The scenario values that the truth depends on."""
    if not callable(truth):
        return {}
    return (
        scenario
        if _takes_dict(truth, scenario)
        else asked_for(truth, scenario, skip=0, is_open=True)
    )


def _true_values(truth: Any, scenario: Scenario) -> Any:
    if not callable(truth):
        return truth
    with explained("truth"):
        if _takes_dict(truth, scenario):
            return truth(dict(scenario))
        return truth(**values_used(truth, scenario))


def _places(true: Layout, leaf: Leaf, layout: Layout, label: Any) -> dict[int, int]:
    """For the estimates that one leaf of the truth covers, their positions in the flat truth."""
    positions = leaf.present(np.arange(true.size, dtype=float)[leaf.span].reshape(leaf.shape))
    (first, *others), role = layout.leaves, f"truth, for estimator {label!r},"
    if leaf.name in layout.positions or any(leaf.name == own.name for own in layout.leaves):
        found = layout.assignments({leaf.name: positions}, role)
    elif not leaf.path and (not others or leaf.shape == (layout.size,)):
        found = layout.assignments(positions, role)
    elif not first.path and len(true.leaves) == 1 and leaf.shape == first.shape:
        found = layout.assignments(np.asarray(positions), role)
    else:
        found = {}
    return {position: int(place) for position, place in found.items()}


def _estimands(true: Layout, values: np.ndarray, layout: Layout, label: Any) -> list[Estimand]:
    estimands = []
    for leaf in true.leaves:
        places = _places(true, leaf, layout, label)
        is_spread = len(places) > 1 and not leaf.shape  # one number for a whole array
        is_nameless = not layout.leaves[0].path and not layout.leaves[0].labels and not is_spread
        for rank, (position, place) in enumerate(places.items()):
            name = true.names[place] if is_nameless else layout.names[position]
            estimands.append(Estimand(name, position, values[place], (place, rank * is_spread)))
    return sorted(estimands, key=lambda estimand: estimand.position)


def match(truth: Any, scenario: Scenario, layouts: Mapping[Any, Layout]) -> list[list[Estimand]]:
    """For each estimator, the estimates whose true value is known."""
    true, values = Layout.of(_true_values(truth, scenario), "truth")
    if not np.isfinite(values).all():
        raise InputError(f"truth must be finite, but is not{where(scenario)}.")
    matched = [_estimands(true, values, layout, label) for label, layout in layouts.items()]
    for (label, layout), estimands in zip(layouts.items(), matched, strict=True):
        if not estimands:
            raise InputError(
                f"truth gives {listing(true.names)}, but estimator {label!r} estimates "
                f"{listing(layout.names)}. Use the same names, in a dict."
            )
    used = {estimand.identity[0] for estimands in matched for estimand in estimands}
    if idle := [name for place, name in enumerate(true.names) if place not in used]:
        known = dict.fromkeys(name for layout in layouts.values() for name in layout.names)
        raise InputError(
            f"truth gives {listing(idle)}, which no estimator estimates. Choose from: "
            f"{listing(known, 20)}."
        )
    return matched
