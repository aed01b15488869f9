"""How large batches are, and how many run at once on which devices."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxlik.cores import usable_cores
from jaxlik.engine.job import Stage

MAX_COUNT = 10**9
HOST_BYTES = 2**30  # working memory of all the batches that run at once on CPUs
# SciPy's OpenBLAS is built for 64 threads, and many more callers can corrupt its memory.
_MOST_THREADS = 48
_CACHE_BYTES = 2**21
_ACCELERATOR_SHARE = 4  # `lane_bytes` is a rough figure, and the data need room too
# Batches on an accelerator, as multiples of `lanes`. Later stages see few replicates.
_FIRST_STAGE_GAIN, _LATER_STAGE_GAIN = 512, 32


def lanes_for(lane_bytes: int, *, least: int = 1, most: int = 1024) -> int:
    """The batch size whose working memory suits one core's cache: a power of two, within limits.

    Args:
        lane_bytes: The working memory of one replicate.
        least: A floor, for stages that gain from passing over shared data once for many
            replicates. The engine still caps batches at what fits in memory.
        most: A ceiling, which keeps the padding of a short batch cheap.

    Examples:
        >>> lanes_for(10_000), lanes_for(10**9), lanes_for(10**9, least=4)
        (128, 1, 4)
    """
    return max(least, min(most, _round_down(_CACHE_BYTES // max(1, lane_bytes))))


def host_threads() -> int:
    """A thread for each core, and one to fill in while another stores or saves its batch."""
    cores = usable_cores()
    return min(cores + 1, _MOST_THREADS) if cores > 1 else 1


def usable_devices() -> Sequence[Any]:
    """All local devices, unless the user has chosen one with `jax.default_device`."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


def batch_size(stage: Stage, device: Any, count: int, asked: int | None, *, first: bool) -> int:
    """The size of a stage's batches. Rounding may depend on it, so it ignores the core count."""
    fits = _memory(device) // max(1, stage.lane_bytes)
    if asked is not None:
        return int(max(1, min(asked, count, fits)))
    lanes = stage.lanes
    if stage.padded and device.platform != "cpu":
        lanes *= _FIRST_STAGE_GAIN if first else _LATER_STAGE_GAIN
    # Powers of two let similar counts share a compilation. Half leaves room for a second batch.
    return int(max(1, min(lanes, _round_down(2 * count - 1), _round_down(fits // 2))))


def slots(stage: Stage, size: int, devices: Sequence[Any], threads: int) -> list[Any]:
    """A device for each batch that may run at one time."""
    fit = max(1, _memory(devices[0]) // max(1, size * stage.lane_bytes))
    if devices[0].platform == "cpu":
        at_once = min(fit, max(threads, len(devices)))
    else:  # a second batch keeps the device busy while the host collects the first
        at_once = min(fit, 2) * len(devices)
    return [devices[slot % len(devices)] for slot in range(at_once)]


def _memory(device: Any) -> int:
    if device.platform == "cpu":
        return HOST_BYTES
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return limit // _ACCELERATOR_SHARE if limit else HOST_BYTES


def _round_down(number: int) -> int:
    """The largest power of two not above `number`, and at least one."""
    return 1 << (max(1, int(number)).bit_length() - 1)
