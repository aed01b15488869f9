"""Write a log-likelihood in JAX; get fits, inference, resampling and simulation studies."""

import jax

jax.config.update("jax_enable_x64", True)

from jaxlik import special  # noqa: E402
from jaxlik.errors import ConvergenceWarning, InputError  # noqa: E402

__all__ = ["ConvergenceWarning", "InputError", "special"]
