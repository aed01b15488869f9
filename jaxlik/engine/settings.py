"""Carrying the caller's JAX settings to the threads and workers that compute for it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

# A `with` block sets these for one thread. Left behind, they would change results, or force a
# second compilation.
_NAMES = (
    "debug_infs",
    "debug_nans",
    "default_device",
    "default_matmul_precision",
    "default_prng_impl",
    "disable_jit",
    "enable_x64",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
    "threefry_partitionable",
)


def current_settings() -> dict[str, Any]:
    """The settings in force on this thread."""
    return {name: getattr(jax.config, f"jax_{name}") for name in _NAMES}


@contextmanager
def applied(settings: Mapping[str, Any]) -> Iterator[None]:
    """Put `settings` in force on this thread alone."""
    current = current_settings()
    with ExitStack() as stack:
        for name, value in settings.items():
            if value != current[name]:
                stack.enter_context(getattr(jax, name)(value))
        yield
