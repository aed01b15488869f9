import os
from pathlib import Path

import jax
import pytest


@pytest.fixture(scope="session")
def reference_data():
    """The folder of reference data that the project may not ship."""
    if "JAXLIK_REFERENCE_DATA" not in os.environ:
        pytest.skip("set JAXLIK_REFERENCE_DATA to the folder of reference data")
    return Path(os.environ["JAXLIK_REFERENCE_DATA"])


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles something."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
