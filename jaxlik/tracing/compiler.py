"""How hard XLA should work on a function, given that compiling it takes time too."""

from collections.abc import Callable
from typing import Any

import jax

# Above this many numbers of work, unoptimised code loses more in a fit than its compilation saves.
_MOST_CELLS_FOR_QUICK = 50_000


def _quick_options() -> dict[str, Any]:
    """The `compiler_options` that compile soonest, for code that does little work."""
    options: dict[str, Any] = {
        "xla_backend_optimization_level": 0,
        "xla_cpu_parallel_codegen_split_count": 1,
    }
    if jax.__version_info__ < (0, 11):  # later versions have only the one kind of emitter
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def is_small(cells: int) -> bool:
    """Whether a function that handles this many numbers, called tens of times, is little work."""
    return cells <= _MOST_CELLS_FOR_QUICK


def quick_jit(function: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """`jax.jit` at the least effort. JAX refuses to call the result inside another `jit`."""
    return jax.jit(function, compiler_options=_quick_options(), **jit_options)


def one_core_jit(function: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """`jax.jit` for code that threads run side by side, which XLA would only slow by splitting."""
    options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return jax.jit(function, compiler_options=options, **jit_options)


def jit_for(cells: int) -> Callable[..., Any]:
    """`quick_jit` for a function that handles few numbers, and otherwise `jax.jit`."""
    return quick_jit if is_small(cells) else jax.jit


def sized_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `jit_for`, by the `cells` of the first argument, which is static."""
    quick, usual = quick_jit(function, static_argnums=0), jax.jit(function, static_argnums=0)
    return lambda static, *rest: (quick if is_small(static.cells) else usual)(static, *rest)
