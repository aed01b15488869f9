"""A seeded sample of the differential test. `cases.py` says how to run it for longer."""

import pytest

from tests.differential.cases import JOBS, run


@pytest.mark.parametrize("seed", range(2 * len(JOBS)))
def test_every_replicate_is_the_plain_computation(seed):
    _, held = run(seed)
    assert isinstance(held, int) and held > 0, "choose a seed whose case has something to compare"
