"""EM for two normals on five heights, and a start from which the likelihood is unbounded."""

import warnings

import jax.numpy as jnp
from jax.scipy import stats

import jaxlik as jl

heights = [182, 163, 175, 185, 158]


def joint(params, y):
    weights = jnp.array([params["weight"], 1 - params["weight"]])
    return jnp.log(weights) + stats.norm.logpdf(y[:, None], params["mean"], params["sd"])


model = jl.Model(
    jl.mixture(joint),
    start={"weight": 0.5, "mean": [175, 165], "sd": [10, 10]},
    constraints={"weight": jl.unit_interval, "sd": jl.positive},
)
fit = model.fit(heights, method="em")
print(fit, fit.history.head(3), sep="\n\n")
taller = model.loglik.posterior(fit.params, heights)[:, 0]
print("\nProbability of the taller group:", taller.round(4))

# That is a local maximum. From here one component shrinks onto a single height.
with warnings.catch_warnings(action="ignore", category=jl.ConvergenceWarning):
    collapsed = model.fit(heights, method="em", start={"mean": [175, 158], "sd": [10, 1]})
print(f"\nFrom another start: {collapsed.status}. {collapsed.message}")

jl.plot.history(fit).figure.savefig("five_heights.png")
