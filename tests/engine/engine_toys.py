"""Toy jobs. As a script: `engine_toys.py FOLDER` is a slow checkpointed run, to be stopped."""

import signal
import sys
import time
from dataclasses import dataclass, field

import jax
import numpy as np

from jaxlik.engine import Options, Stage, replicate_key, run


@dataclass
class Toy:
    steps: list
    arrays: object = None
    marks: dict = field(default_factory=lambda: {"data": "d", "model": "m"})

    def stages(self):
        return self.steps

    def fingerprint(self):
        return self.marks


def host_job(function, lanes=8, lane_bytes=8, padded=True):
    """A job of one stage, which is a function of the indices."""
    return Toy([Stage(lambda arrays, words, i: function(i), lanes, lane_bytes, padded)])


@jax.jit
def draw(arrays, words, indices):
    def one(index):
        bits = jax.random.bits(replicate_key(words, index), (3,), "uint32")
        return {"bits": bits, "value": bits @ arrays["weights"] / 2.0**32}

    return jax.vmap(one)(indices)


def two_stages(before=lambda stage, indices: None):
    """A quarter of the replicates are deferred. `company` betrays any change in the batches."""

    def stage(number):
        def compute(arrays, words, indices):
            before(number, indices)
            outputs = {name: np.asarray(v) for name, v in draw(arrays, words, indices).items()}
            return {
                **outputs,
                "stage": np.full(len(indices), number),
                "company": np.full(len(indices), indices.sum()),
                "deferred": outputs["bits"][:, 0] % 4 == 0,
            }

        return Stage(compute, lanes=8, lane_bytes=100)

    return Toy([stage(0), stage(1)], {"weights": np.array([0.1, 0.2, 0.7])})


def logged():
    """`two_stages`, and the list of the (stage, indices) that it has computed."""
    calls = []
    return two_stages(lambda stage, indices: calls.append((stage, indices.tolist()))), calls


def assert_same(result, expected, names=None):
    assert result.outputs.keys() == expected.outputs.keys()
    for name in names or expected.outputs:
        np.testing.assert_array_equal(result.outputs[name], expected.outputs[name], strict=True)


def _dawdle(stage, indices):
    if indices[0] >= 80:
        print("under way", flush=True)
    time.sleep(0.05)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it off
    run(two_stages(_dawdle), 8000, Options(checkpoint=sys.argv[1], progress=False))
