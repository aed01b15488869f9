"""Special functions with right first and second derivatives in every argument."""

from jaxlik.special.elementary import softplus

__all__ = ["softplus"]
