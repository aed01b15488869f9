"""Does smoking raise the risk of a low birth weight? A logistic fit and its bootstrap."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit

import jaxlik as jl


def log_odds(params, data):
    return params["intercept"] + params["lwt"] * data["lwt"] + params["smoke"] * data["smoke"]


def loglik(params, data):
    eta = log_odds(params, data)
    return data["low"] * eta - jnp.logaddexp(0.0, eta)


births = jl.datasets.birthwt()
fit = jl.Model(loglik, start={"intercept": 0.0, "lwt": 0.0, "smoke": 0.0}).fit(births)
boot = jl.bootstrap(fit, n_resamples=20_000, seed=0)
print(fit, boot, sep="\n\n")

intervals = {
    "bootstrap BCa": boot.confint(),
    "profile": fit.confint(method="profile"),
    "Wald": fit.confint(),
}
odds_ratio = np.exp(pd.DataFrame({name: limits.loc["smoke"] for name, limits in intervals.items()}))
print("\n95% intervals for the odds ratio of smoking", odds_ratio.T.round(3), sep="\n")

plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
figure, (left, right) = plt.subplots(1, 2, figsize=(10.5, 4), layout="constrained")
figure.get_layout_engine().set(wspace=0.06)
BLUE, ORANGE = "#2166ac", "#d6602d"

# The fitted curves, the bands of the refitted ones, and the proportions in quarters of each group.
pounds, refits = np.linspace(85, 200, 60), dict(boot.replicates)
for smoke, label, colour in [(1, "smokers", ORANGE), (0, "non-smokers", BLUE)]:
    curves = [expit(log_odds(refits, {"lwt": lwt, "smoke": smoke})) for lwt in pounds]
    band = np.quantile(curves, [0.025, 0.975], axis=1)
    left.fill_between(pounds, *band, color=colour, alpha=0.15, linewidth=0)
    curve = expit(log_odds(fit.params, {"lwt": pounds, "smoke": smoke}))
    left.plot(pounds, curve, color=colour, linewidth=2.2, label=label)
    mothers = births[births["smoke"] == smoke]
    seen = mothers.groupby(pd.qcut(mothers["lwt"], 4), observed=True)[["lwt", "low"]].mean()
    left.scatter(seen["lwt"], seen["low"], color=colour, edgecolor="white", s=55, zorder=3)
left.scatter([], [], color="0.5", label="observed, by quartile of weight")
left.set(xlabel="mother's weight (pounds)", ylabel="probability of a low birth weight")
left.set(xlim=(85, 200), ylim=(0, 0.75))
left.set_title(f"Fit to {fit.nobs} births, with 95% bootstrap bands", loc="left")
left.legend(frameon=False)

bins = np.geomspace(0.5, 8, 70)
heights, *_ = right.hist(np.exp(refits["smoke"]), bins, color=ORANGE, alpha=0.45, rwidth=0.85)
for row, (name, (lower, upper)) in enumerate(odds_ratio.T.iterrows(), start=1):
    y = -0.085 * row * heights.max()
    right.plot([lower, np.exp(fit.params["smoke"]), upper], [y] * 3, "o-", c="0.2", markevery=[1])
    right.text(1.05 * upper, y, name, va="center")
right.axvline(1, color="0.5", linestyle=":")
right.set(xscale="log", xlim=(0.5, 8), xlabel="odds ratio of smoking", yticks=[])
right.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
right.minorticks_off()
right.spines["left"].set_visible(False)
right.set_title(f"{boot.n_resamples:,} refits, and three 95% intervals", loc="left")
figure.savefig("birth_weight.png", dpi=150)
