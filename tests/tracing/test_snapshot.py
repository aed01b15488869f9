"""A function that has changed since it was traced must not be fitted by its old trace."""

import types

import pandas as pd
import pytest

import jaxlik as jl
from jaxlik.tracing.snapshot import Snapshot


def in_a_module():
    project = types.ModuleType("project")
    project.settings = types.ModuleType("project.settings")
    project.settings.shift = 0.0
    return (
        lambda mean, y: -((y - mean - project.settings.shift) ** 2),
        lambda: setattr(project.settings, "shift", 1.0),
    )


def in_a_frame():
    frame = pd.DataFrame({"shift": pd.array([0.0, None], "Float64"), "note": ["a", "b"]})

    def change():
        frame.loc[0, "shift"] = 1.0

    return lambda mean, y: -((y - mean - frame.loc[0, "shift"]) ** 2), change


def in_reloaded_code():
    def loglik(mean, y):
        return -((y - mean) ** 2)

    def edited(mean, y):
        return -((y - mean - 1) ** 2)

    return loglik, lambda: setattr(loglik, "__code__", edited.__code__)


def in_an_inherited_property():
    shifts = [0.0]

    class Base:
        @property
        def shift(self):
            return shifts[-1]

    class Likelihood(Base):
        def __call__(self, mean, y):
            return -((y - mean - self.shift) ** 2)

    return Likelihood(), lambda: shifts.append(1.0)


@pytest.mark.parametrize(
    "case", [in_a_module, in_a_frame, in_reloaded_code, in_an_inherited_property]
)
def test_a_change_is_noticed_and_nothing_else_is(case):
    loglik, change = case()
    model, before = jl.Model(loglik, 0.0), Snapshot(loglik)
    assert model.fit([1.0, 3.0]).params == pytest.approx(2)
    assert Snapshot(loglik) == before
    change()
    assert model.fit([1.0, 3.0]).params == pytest.approx(1)
