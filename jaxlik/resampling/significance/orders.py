"""Orders of the rows within strata: drawn at random, or listed once each."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlik import engine, random
from jaxlik.random.shuffle import within_strata

_GLANCE = 256  # rows whose arrangements alone nearly always prove to be too many


@dataclass(frozen=True)
class RandomOrder:
    """A uniform shuffle. Its arrays are empty, or those that `within_strata` takes."""

    n: int

    def __call__(self, arrays: Any, seed_words: Array, index: Array) -> Array:
        key = engine.replicate_key(seed_words, index)
        return within_strata(key, *arrays) if arrays else random.permutation(key, self.n)


class Listing(NamedTuple):
    """For each row that can move, in order of stratum and then of label, facts about its stratum.

    Attributes:
        left: How many of the stratum's rows are still to fill, this one included.
        total: Its number of arrangements, and `stride` that of the strata before it.
        firsts: Where each label's rows begin in `rows`, and `ends` where they end.
    """

    rows: Any
    is_first: Any
    left: Any
    total: Any
    stride: Any
    firsts: Any
    ends: Any


@dataclass(frozen=True)
class ListedOrder:
    """The arrangement of labels with a given rank in dictionary order. Rank 0 is the data's own.

    Attributes:
        deals_rows: Whether rows go to the places of their new labels, as in splitting samples,
            instead of each place taking a row with its new label.
    """

    n: int
    deals_rows: bool

    def __call__(self, listing: Listing, seed_words: Array, index: Array) -> Array:
        labels = range(listing.firsts.shape[1])

        # These whole numbers are exact as floats, whose division is vectorised.
        def fill(state: Any, here: Listing) -> tuple[Any, Array]:
            own_rank = jnp.floor((index + 0.5) / here.stride) % here.total
            rank = jnp.where(here.is_first, own_rank, state[0])
            total = jnp.where(here.is_first, here.total, state[1])
            nexts, ways, member, is_open = [], total, jnp.zeros(()), jnp.array(True)
            for label in labels:
                following = jnp.where(here.is_first, here.firsts[label], state[2][label])
                share = jnp.round(total * (here.ends[label] - following) / here.left)
                is_chosen = is_open & (rank < share)
                is_open &= ~is_chosen
                rank -= jnp.where(is_open, share, 0)
                ways = jnp.where(is_chosen, share, ways)
                member = jnp.where(is_chosen, following, member)
                nexts.append(following + is_chosen)
            return (rank, ways, nexts), jnp.asarray(member, jnp.int32)

        members = listing.rows[lax.scan(fill, (0.0, 0.0, [0.0 for _ in labels]), listing)[1]]
        places, taken = (members, listing.rows) if self.deals_rows else (listing.rows, members)
        return jnp.arange(self.n, dtype=jnp.int32).at[places].set(taken, unique_indices=True)


def _runs(*keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal keys begins, and each entry's position in its run."""
    is_first = np.r_[True, np.any([key[1:] != key[:-1] for key in keys], axis=0)]
    firsts = np.flatnonzero(is_first)
    return firsts, np.arange(len(is_first)) - firsts[np.cumsum(is_first) - 1]


@np.errstate(over="ignore")
def _listing(labels: np.ndarray, strata: np.ndarray, limit: int) -> tuple[Listing, int] | None:
    """The listing and its number of arrangements, unless that is above the limit."""
    rows = np.lexsort((*labels.T, strata))
    starts, position = _runs(strata[rows])
    repeats = _runs(strata[rows], *labels[rows].T)[1]
    totals = np.round(np.multiply.reduceat((position + 1) / (repeats + 1), starts))
    if totals.prod() > limit:
        return None
    stratum = np.cumsum(position == 0) - 1
    left = np.r_[starts[1:], len(rows)][stratum] - np.arange(len(rows))
    moves = totals[stratum] > 1
    moves[0] |= not moves.any()  # JAX cannot index an empty listing
    stratum, is_first, is_new = stratum[moves], position[moves] == 0, repeats[moves] == 0
    group, begins = np.cumsum(is_first) - 1, np.flatnonzero(is_new)
    label = _runs(group[begins])[1]
    bounds = np.zeros((2, group[-1] + 1, label.max() + 1))
    bounds[:, group[begins], label] = begins, np.r_[begins[1:], len(group)]
    listing = Listing(
        rows[moves].astype(np.int32),
        is_first,
        left[moves].astype(float) if totals.max() > 1 else np.ones(1),
        totals[stratum],
        (np.cumprod(totals) / totals)[stratum],
        *bounds[:, group],
    )
    return listing, int(totals.prod())


def orders(
    labels: list[np.ndarray], strata: np.ndarray | None, limit: int, *, deals_rows: bool
) -> tuple[Any, Any, int | None]:
    """A way to order the rows, its arrays, and the number of arrangements if it lists them all.

    Args:
        labels: Columns, in all of which two rows must agree to be interchangeable.
        strata: Codes from 0.
        limit: The most arrangements to list.
        deals_rows: As for `ListedOrder`.
    """
    n = len(labels[0])
    codes = np.zeros(n, int) if strata is None else strata

    def listed(rows: int) -> tuple[Listing, int] | None:
        cells = [each for column in labels for each in column[:rows].reshape(rows, -1).T]
        ranks = np.column_stack([np.unique(each, return_inverse=True)[1] for each in cells])
        return _listing(ranks, codes[:rows], limit)

    if (n <= _GLANCE or listed(_GLANCE)) and (found := listed(n)):
        return ListedOrder(n, deals_rows), *found
    if strata is None:
        return RandomOrder(n), (), None
    members = np.argsort(strata, kind="stable")
    earlier = np.empty(n, np.int32)
    earlier[members] = _runs(strata[members])[1]
    sizes = np.bincount(strata)
    starts = (np.cumsum(sizes) - sizes)[strata]
    return RandomOrder(n), (members.astype(np.int32), starts.astype(np.int32), earlier), None
