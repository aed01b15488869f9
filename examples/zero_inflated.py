"""A zero-inflated Poisson model of simulated catches. It needs `pip install formulaic`."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from formulaic import model_matrix
from jax.nn import log_sigmoid
from jax.scipy import stats

import jaxlik as jl

rng = np.random.default_rng(0)
trips = pd.DataFrame({"site": rng.choice(["lake", "river", "sea"], 500)})
trips["hours"], trips["children"] = rng.uniform(1, 8, 500), rng.integers(0, 4, 500)
fished = rng.logistic(size=500) > trips["children"] - 2
trips["fish"] = fished * rng.poisson(trips["hours"] * np.where(trips["site"] == "sea", 1.2, 0.7))

# Text becomes indicator columns, and the columns' names become those of the coefficients.
X, Z = (pd.DataFrame(model_matrix(f, trips)) for f in ("site + np.log(hours)", "children"))
data = {"X": X, "Z": Z, "y": trips["fish"]}


def poisson(params, data):
    return stats.poisson.logpmf(data["y"], jnp.exp(data["X"] @ params["count"]))


def inflated(params, data):
    eta = data["Z"] @ params["zero"]
    counted = log_sigmoid(-eta) + poisson(params, data)
    return jnp.where(data["y"] == 0, jnp.logaddexp(log_sigmoid(eta), counted), counted)


start, response = {"count": jl.coefficients(X)}, {"y": jl.counts}
plain = jl.Model(poisson, start, response=response).fit(data)
fit = jl.Model(inflated, start | {"zero": jl.coefficients(Z)}, response=response).fit(data)
print("Simulated fishing trips", fit, jl.compare(plain, fit), sep="\n\n")

figure, ax = plt.subplots(layout="constrained")
ax.bar(range(15), np.bincount(trips["fish"], minlength=15)[:15], color="0.8", label="observed")
for label, each in [("Poisson", plain), ("zero-inflated", fit)]:
    drawn = np.concatenate([each.simulate(seed)["y"] for seed in range(50)])
    ax.plot(np.bincount(drawn, minlength=15)[:15] / 50, "o-", label=label)
ax.set(xlabel="fish caught", ylabel="trips", title="Simulated trips, and what each fit predicts")
ax.legend()
figure.savefig("zero_inflated.png")
