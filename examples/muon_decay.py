"""Muon decay: Newton against Fisher scoring, and a Wald interval that leaves the domain."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import pandas as pd

import jaxlik as jl


def loglik(params, data):
    return jnp.log((1 + params["alpha"] * data["x"]) / 2)


# Declaring the response's domain is all that the expected information needs.
muons, response = jl.datasets.muon(), {"x": jl.interval(-1, 1)}
model = jl.Model(loglik, start={"alpha": 0.6}, response=response)
newton = model.fit(muons)
fisher = model.fit(muons, method="fisher", cov_type="expected")
print(newton, fisher, sep="\n\n")

pd.set_option("display.precision", 8)
for title, fit, expected in [("Newton", newton, False), ("Fisher scoring", fisher, True)]:
    steps = fit.history
    steps["information"] = [
        model.information({"alpha": alpha}, muons, expected).item() for alpha in steps["alpha"]
    ]
    print(f"\n{title}", steps, sep="\n")

figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for low, ax in zip((-1, 0), axes, strict=True):
    fit = jl.Model(loglik, {"alpha": 0.6}, constraints={"alpha": jl.interval(low, 1)}).fit(muons)
    print(f"\nProfile interval, with alpha in ({low}, 1)", fit.confint(method="profile"), sep="\n")
    jl.plot.profile(fit, ax=ax).set_title(f"alpha in ({low}, 1)")
figure.savefig("muon_decay.png")
