import os
import subprocess
import sys

import numpy as np
from engine_toys import two_stages

from jaxlik.engine import Options, run

PROGRAM = """
import sys, time
import jax, numpy as np
from engine_toys import Toy, draw, two_stages
from jaxlik.engine import Options, Stage, run

def where(arrays, words, indices):
    time.sleep(0.005)
    (device,) = draw(arrays, words, indices)["bits"].devices()
    return {"device": np.full(len(indices), device.id), "copy": np.full(len(indices), id(arrays))}

def nesting(arrays, words, indices):
    inner = run(Toy([Stage(where, 8, 8)], arrays), 8, Options(seed=0))
    return {**where(arrays, words, indices), "inner": inner.outputs["device"]}

job = Toy([Stage(nesting, 8, 8)], two_stages().arrays)
spread = run(job, 400, Options(seed=1)).outputs
with jax.default_device(jax.devices()[2]):
    chosen = run(job, 80, Options(seed=1)).outputs["device"]
drawn = run(two_stages(lambda *_: time.sleep(0.002)), 400, Options(seed=1)).outputs
np.savez(sys.argv[1], chosen=chosen, **spread, **drawn)
"""


def test_batches_spread_over_devices_with_the_same_results(tmp_path, same_imports):
    subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path / "out.npz"],
        env={**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"},
        check=True,
    )
    with np.load(tmp_path / "out.npz") as found:
        assert set(found["device"]) == {0, 1, 2}
        assert len(set(found["copy"])) == 3
        np.testing.assert_array_equal(found["inner"], found["device"])
        assert set(found["chosen"]) == {2}
        for name, values in run(two_stages(), 400, Options(seed=1)).outputs.items():
            np.testing.assert_array_equal(found[name], values)
