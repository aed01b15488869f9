"""Taking up results that were computed in another environment, as before an upgrade."""

import json
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxlik.engine.job import ESTIMATE
from jaxlik.engine.ledger import FINISHED, Ledger
from jaxlik.engine.manifest import Manifest, refusal
from jaxlik.engine.pieces import Piece

# Of each job and writer, a quarter of the replicates are computed again, within these limits.
_LEAST_CHECKED, _MOST_CHECKED = 64, 1024
_MOST_EXTREMES = 32  # values of an output whose least and greatest replicates are checked too
_OF_SPREAD = 1e-3  # above the error of a refit, and far below anything that shows in a result
_OF_CONSTANT = 1e-4  # for a value that varies only by the error of a refit
_OF_LARGEST = 1e-10  # and for one that is zero but for rounding

Compute = Callable[[Sequence[Ledger]], None]


def recheck(
    manifest: Manifest,
    fingerprints: Sequence[Mapping[str, str]],
    foreign: Sequence[Mapping[str, list[Piece]]],
    ledgers: Sequence[Ledger],
    compute: Compute,
) -> None:
    """Add each job's pieces, given by writer, to its ledger, if this call reproduces a sample.

    Raises:
        InputError: If it does not.
    """
    count = ledgers[0].count
    groups = [
        (job, pieces, sample)
        for job, by_writer in enumerate(foreign)
        for pieces in by_writer.values()
        if (sample := _sample(pieces))
    ]
    wanted = [np.empty(0, np.int64) for _ in ledgers]
    for job, _, sample in groups:
        wanted[job] = np.union1d(wanted[job], np.concatenate([p.indices[r] for p, r in sample]))
    probes = [Ledger.lacking(count, rows) for rows in wanted]
    compute(probes)
    for job, pieces, sample in groups:
        estimates = (each[job].get(ESTIMATE) for each in (manifest.jobs, fingerprints))
        if not _is_reproduced(sample, probes[job], *estimates):
            raise refusal(
                manifest.folder,
                "was made with other library versions or hardware, and this call does not "
                "reproduce its replicates or its estimate. Either the model, statistic or scheme "
                "differs, or the old versions are needed to resume it",
            )
        while pieces:
            piece = pieces.pop()
            ledgers[job].merge(piece.indices, piece.levels, piece.outputs)


def _sample(pieces: list[Piece]) -> list[tuple[Piece, np.ndarray]]:
    """Finished replicates from all over the store, and its extremes, as positions in their pieces.

    A change that touches few replicates, such as a cap, is likeliest to touch the extreme ones.
    """
    done = [(piece, np.flatnonzero(piece.levels == FINISHED)) for piece in pieces]
    numbers = np.concatenate([piece.indices[rows] for piece, rows in done])
    if not len(numbers):
        return []
    count = np.clip(len(numbers) // 4, _LEAST_CHECKED, _MOST_CHECKED)
    chosen = [np.sort(numbers)[np.linspace(0, len(numbers) - 1, count).astype(int)]]
    for name in pieces[0].outputs:
        firsts = (x.outputs[name].reshape(len(x.levels), -1)[r, :_MOST_EXTREMES] for x, r in done)
        values = np.ma.masked_invalid(np.concatenate(list(firsts)))
        if values.dtype.kind == "f":
            chosen += [numbers[values.argmin(axis=0)], numbers[values.argmax(axis=0)]]
    sample = [(x, rows[np.isin(x.indices[rows], np.concatenate(chosen))]) for x, rows in done]
    return [(piece, rows) for piece, rows in sample if len(rows)]


def _is_reproduced(
    sample: list[tuple[Piece, np.ndarray]], probe: Ledger, then: str | None, now: str | None
) -> bool:
    """`then` and `now` are the estimates, as fingerprints hold them. Some hold none."""
    indices = np.concatenate([piece.indices[rows] for piece, rows in sample])
    if sample[0][0].outputs.keys() != probe.outputs.keys():
        return False
    pairs = {
        name: [np.concatenate([piece.outputs[name][rows] for piece, rows in sample]), new[indices]]
        for name, new in probe.outputs.items()
    }
    if not all(_agree(*pair) for pair in pairs.values()):
        return False
    if then is None or now is None:
        return True
    old, new = (np.array([json.loads(each)]) for each in (then, now))
    replicates = pairs["values"][0][:, : old.size]
    return _agree(np.vstack([old, replicates]), np.vstack([new, replicates]))


def _agree(stored: np.ndarray, new: np.ndarray) -> bool:
    if stored.shape != new.shape or stored.dtype.kind != "f":
        return np.array_equal(stored, new)
    finite = np.ma.masked_invalid(stored)
    centre = np.ma.median(finite, axis=0)
    deviation = abs(finite - centre)
    spread = np.ma.median(deviation, axis=0)
    # A wild replicate is less precise than the others, but does not excuse them.
    allowed = _OF_SPREAD * (deviation + spread)
    allowed += _OF_CONSTANT * abs(centre) * (spread < _OF_CONSTANT * abs(centre))
    allowed = np.ma.filled(allowed, 0) + _OF_LARGEST * np.ma.filled(abs(finite), 0).max(initial=0)
    return bool(np.isclose(new, stored, rtol=0, atol=allowed, equal_nan=True).all())
