"""A Weibull model of censored survival times in a simulated trial."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats

import jaxlik as jl

rng = np.random.default_rng(0)
treated = np.arange(300) % 2
death, dropout = 20 * np.exp(0.4 * treated) * rng.weibull(1.4, 300), rng.uniform(10, 60, 300)
trial = pd.DataFrame({"treated": treated, "months": np.fmin(death, dropout)})
trial["died"] = death < dropout


def cumulative_hazard(params, months, treated):
    return (months / params["scale"]) ** params["shape"] * jnp.exp(params["log_hr"] * treated)


def loglik(params, data):
    total = cumulative_hazard(params, data["months"], data["treated"])
    return data["died"] * jnp.log(params["shape"] * total / data["months"]) - total


def findings(params):
    ratio = jnp.exp(params["log_hr"])
    median = params["scale"] * (jnp.log(2) / jnp.array([1, ratio])) ** (1 / params["shape"])
    return {"hazard ratio": ratio, "median months gained": median[1] - median[0]}


start = {"shape": 1.0, "scale": 10.0, "log_hr": 0.0}
fit = jl.Model(loglik, start, constraints={"shape": jl.positive, "scale": jl.positive}).fit(trial)
print("A simulated trial, with a hazard ratio of 0.57", fit, sep="\n\n")
print("\nIs the hazard constant?", fit.test({"shape": 1.0}), sep="\n")
print("\nProfile intervals", fit.confint(method="profile", of=findings), sep="\n")
print("", jl.bootstrap(fit, of=findings, strata="treated", seed=0), sep="\n")

figure, ax = plt.subplots(layout="constrained")
months = np.linspace(0, 60, 200)
for arm, rows in trial.groupby("treated"):
    seen = stats.CensoredData.right_censored(rows["months"], ~rows["died"])
    stats.ecdf(seen).sf.plot(ax, color=f"C{arm}", linewidth=0.8)
    survival = np.exp(-cumulative_hazard(fit.params, months, arm))
    ax.plot(months, survival, color=f"C{arm}", label=["control", "treated"][arm])
ax.set(xlabel="months", ylabel="survival", xlim=(0, 60))
ax.set_title("A simulated trial: Weibull fit and Kaplan-Meier steps")
ax.legend()
figure.savefig("censored_survival.png")
