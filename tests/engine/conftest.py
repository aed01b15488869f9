import os
import sys
from pathlib import Path

import pytest

# On the path, the toy jobs can be imported by the tests and by the processes that they start.
sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture
def same_imports(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr("jaxlik.engine.sizing.usable_cores", lambda: 4)


@pytest.fixture
def one_core(monkeypatch):
    monkeypatch.setattr("jaxlik.engine.sizing.usable_cores", lambda: 1)


@pytest.fixture
def piece_per_batch(monkeypatch, one_core):
    monkeypatch.setattr("jaxlik.engine.checkpoint._LATEST", 0.0)
