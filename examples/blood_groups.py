"""ABO allele frequencies by EM. Blood groups are seen, and the genotypes behind them are not."""

import jax.numpy as jnp
import numpy as np

import jaxlik as jl

# The group (A, B, O, AB) of each genotype: AA, AO, BB, BO, OO, AB.
GROUP = np.array([0, 0, 1, 1, 2, 3])


def joint(params, data):
    p, q, r = params["frequency"]
    genotype = jnp.log(jnp.array([p**2, 2 * p * r, q**2, 2 * q * r, r**2, 2 * p * q]))
    return jnp.where(data["group"][:, None] == GROUP, genotype, -jnp.inf)


model = jl.Model(
    jl.mixture(joint),
    start={"frequency": np.full(3, 1 / 3)},
    constraints={"frequency": jl.simplex},
    response={"group": jl.integers(0, 3)},
)
people = jl.datasets.blood_groups()
fit = model.fit(people, weights="count", method="em")
print(people, fit, fit.history.head(4), sep="\n\n")

expected = model.fit(people, weights="count", cov_type="expected")
print("\nStandard errors from the expected information:", expected.se["frequency"])
print("Share of group A that is AA:", model.loglik.posterior(fit.params, people)[0, 0])

jl.plot.history(fit, fit.names).figure.savefig("blood_groups.png")
