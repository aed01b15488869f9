"""One proportion, by hand and by jaxlik: Newton's steps, three tests and three intervals."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
from scipy.special import expit

import jaxlik as jl


def loglik(params, data):
    p, low = params["p"], data["low"]
    return low * jnp.log(p) + (1 - low) * jnp.log1p(-p)


births = jl.datasets.birthwt()
model = jl.Model(loglik, start={"p": 0.7})
fit = model.fit(births)
print(fit)
print("\nNewton's steps from 0.7", fit.history, sep="\n")
print("\nFrom 0.01", model.fit(births, start={"p": 0.01}).history, sep="\n")

print("\nIs p = 0.5?")
for method in ("wald", "score", "lr"):
    test = fit.test({"p": 0.5}, method)
    print(f"{method:>6}: statistic {test.statistic:.6f}, p-value {test.pvalue:.3g}")

# A Wald interval depends on the scale on which it is made. A profile interval does not.
log_odds = fit.confint(of=lambda params: jnp.log(params["p"] / (1 - params["p"])))
print("\n95% intervals")
print("  Wald               ", fit.confint().to_numpy()[0])
print("  Wald, on the logit ", expit(log_odds.to_numpy()[0]))
print("  profile            ", fit.confint(method="profile").to_numpy()[0])

figure, axes = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
jl.plot.likelihood(fit, kind="likelihood", ax=axes[0])
jl.plot.likelihood(fit, kind="score", ax=axes[1])
jl.plot.profile(fit, ax=axes[2])
figure.savefig("prevalence.png")
