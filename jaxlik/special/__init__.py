"""Special functions with right first and second derivatives in every argument."""

from jaxlik.special.beta import betainc, betaln
from jaxlik.special.elementary import softplus
from jaxlik.special.gamma import gammainc, gammaincc

__all__ = ["betainc", "betaln", "gammainc", "gammaincc", "softplus"]
