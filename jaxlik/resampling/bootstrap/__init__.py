"""The bootstrap of a fit or of a statistic."""

from jaxlik.resampling.bootstrap.calls import bootstrap
from jaxlik.resampling.bootstrap.intervals import METHODS
from jaxlik.resampling.bootstrap.result import Bootstrap

__all__ = ["METHODS", "Bootstrap", "bootstrap"]
