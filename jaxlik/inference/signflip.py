"""The standardised sign-flip score test (Hemerik, Goeman and Finos 2020; De Santis et al. 2022).

Under the null each independent unit's effective score has mean zero, so its sign may be flipped.
Fitting the other parameters takes away part of a flipped sum's variance, and a different part for
each pattern of signs, so each sum is measured against its own.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik import engine
from jaxlik.errors import InputError
from jaxlik.inference.flip_units import Units, units_to_flip
from jaxlik.inference.null import Null
from jaxlik.inference.outcome import TestResult
from jaxlik.inference.signs import Signs
from jaxlik.inference.statistics import check_test
from jaxlik.inference.tails import UPWARD, Tails
from jaxlik.inputs.checks import listing, whole_number
from jaxlik.report import number
from jaxlik.solvers.quick import algebra
from jaxlik.solvers.verdict import Solution, has_maximum
from jaxlik.tracing.graph import digest_of

_TIE = 1e-4  # on the scale of z, as exact as the fit under the null
_RIDGE = 1e-9


def _standardised(flips: Array, units: Units) -> Array:
    """For flips of shape (lanes, units): z for one restriction, else the root of chi-squared."""
    sums = (flips @ units.scores).T
    links = jnp.tensordot(flips, units.links, 1)
    identity = jnp.eye(len(sums))[:, :, None]
    inverse = algebra.invert((1 + _RIDGE) * identity - jnp.einsum("lar,lbr->abl", links, links))
    inverse = jnp.where(jnp.isnan(inverse).any(axis=(0, 1), keepdims=True), identity, inverse)
    size = jnp.sqrt(jnp.sum(sums * algebra.times(inverse, sums), axis=0))
    return jnp.sign(sums[0]) * size if len(sums) == 1 else size


@partial(jax.jit, static_argnums=0)
def _batch(signs: Signs, arrays: Any, seed_words: Array, indices: Array) -> dict[str, Array]:
    bits, units = arrays

    def flips(index: Array) -> Array:
        if units.counts is None:
            return signs(bits, seed_words, index).astype(float)
        key = engine.replicate_key(seed_words, index, "threefry2x32")
        return 2 * jax.random.binomial(key, units.counts, 0.5) - units.counts

    # The data's own signs go through the same arithmetic, in a last lane.
    own = jnp.ones(signs.n) if units.counts is None else units.counts
    values = _standardised(jnp.vstack([jax.vmap(flips)(indices), own]), units)
    return {"values": values[:-1], "observed": jnp.full(len(indices), values[-1])}


@dataclass(frozen=True)
class _Job:
    signs: Signs
    arrays: Any

    def stages(self) -> list[engine.Stage]:
        lane_bytes = 12 * self.signs.n + 16 * self.arrays[1].links[0].size
        lanes = engine.lanes_for(lane_bytes, least=16)
        return [engine.Stage(partial(_batch, self.signs), lanes, lane_bytes)]

    def fingerprint(self) -> dict[str, str]:
        return {"scores": digest_of(*jax.tree.leaves(self.arrays))}


def _among_flips(units: Units, side: str, count: int, seed: Any) -> tuple[float, Tails]:
    """The observed z, and where it lies among its flips."""
    signs, bits, limit = Signs.of(
        np.ones(len(units.scores), bool), count if units.counts is None else 1
    )
    job, options = _Job(signs, (bits, units)), engine.Options(seed)
    outputs = engine.run(job, limit or count, options, label="sign flips").outputs
    z, values = outputs["observed"][:1], outputs["values"][:, None]
    # The flips are symmetric about zero, so a two-sided test can count both tails.
    fold = UPWARD[side]
    return float(z[0]), Tails(fold(z), np.array([_TIE]), fold(values), "greater", limit is not None)


def sign_flip_test(
    null: Null, alternative: str, solution: Solution, n_resamples: int, seed: Any
) -> TestResult:
    """Test a fit's one lane by flipping its scores under the null."""
    count = whole_number("n_resamples", n_resamples, most=engine.MAX_COUNT)
    null.problem.require_terms("The sign-flip test", by_row=False)
    check_test(null, "score", alternative)
    under = null.fit(solution).solution
    if null.lost or not has_maximum(under)[0]:
        cause = f"leaves {listing(null.lost)} unidentified" if null.lost else "has no maximum"
        raise InputError(
            f"The null ({null.text}) {cause}, so there are no scores to flip. Use "
            "jl.bootstrap_test, with a fit of the smaller model as the null."
        )
    side = alternative
    if null.edges and side == "two-sided":  # only a score into the domain speaks against the null
        side = "greater" if null.direction(null.problem.anchor[None])[0] > 0 else "less"
    flipped = units_to_flip(null, solution, under)
    z, tails = _among_flips(flipped, side, count, seed)
    (pvalue,), (error,) = tails.pvalues()
    what = "observations" if null.problem.table.clusters is None else "clusters"
    note = (
        f"The p-value counts all {len(tails.replicates):,} patterns of signs for the {what}."
        if tails.exact
        else f"The p-value comes from {count:,} random flips of the {what}' scores, and has a "
        f"Monte Carlo error of {number(error, 2)}."
    )
    root, title = z if null.df == 1 else np.nan, "Sign-flip score test"
    return TestResult(
        z**2, null.df, float(pvalue), root, "signflip", null.text, alternative, title, (note,)
    )
