"""What, besides the call itself, a job's fingerprint depends on."""

import hashlib
import platform
from functools import cache
from pathlib import Path

import jax
import numpy as np

from jaxlik.cores import usable_cores


def environment() -> dict[str, str]:
    """The libraries, which decide how code is traced, and the hardware, which decides rounding."""
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {}).get("found", [])
    processor = " ".join([platform.machine(), *extensions])
    return {
        "jaxlik": _source_digest(),
        "jax": jax.__version__,
        "numpy": np.__version__,
        "hardware": f"{jax.local_devices()[0].device_kind}, {processor}, {usable_cores()} cores",
    }


@cache
def _source_digest() -> str:
    """Installs from git share a version number, so the source stands in for it."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
