"""Order statistics and the t distribution, which JAX lacks or runs slowly on a CPU."""

from jaxlik.stats.quantiles import median, quantile, trim_mean
from jaxlik.stats.student import t_cdf, t_ppf

__all__ = ["median", "quantile", "t_cdf", "t_ppf", "trim_mean"]
