"""Taking up results that were computed in another environment, as before an upgrade."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxlik.engine.ledger import FINISHED, Ledger
from jaxlik.engine.manifest import refusal
from jaxlik.engine.pieces import Piece

_CHECKED = 64  # replicates of each job and writer
_OF_SPREAD = 1e-3  # above the error of a refit, and far below anything that shows in a result
_OF_CONSTANT = 1e-4  # for a value that varies only by the error of a refit
_OF_LARGEST = 1e-10  # and for one that is zero but for rounding

Compute = Callable[[Sequence[Ledger]], None]


def recheck(
    folder: Path,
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
        if not _is_reproduced(sample, probes[job]):
            raise refusal(
                folder,
                "was made with other library versions or hardware, and this call does not "
                "reproduce its replicates. Either the model, statistic or scheme differs, or the "
                "old versions are needed to resume it",
            )
        while pieces:
            piece = pieces.pop()
            ledgers[job].merge(piece.indices, piece.levels, piece.outputs)


def _sample(pieces: list[Piece]) -> list[tuple[Piece, np.ndarray]]:
    """The finished replicates with the lowest numbers, as positions in their pieces."""
    firsts = [(piece, np.flatnonzero(piece.levels == FINISHED)[:_CHECKED]) for piece in pieces]
    lowest = np.unique(np.concatenate([piece.indices[rows] for piece, rows in firsts]))[:_CHECKED]
    sample = [(piece, rows[np.isin(piece.indices[rows], lowest)]) for piece, rows in firsts]
    return [(piece, rows) for piece, rows in sample if len(rows)]


def _is_reproduced(sample: list[tuple[Piece, np.ndarray]], probe: Ledger) -> bool:
    indices = np.concatenate([piece.indices[rows] for piece, rows in sample])
    return sample[0][0].outputs.keys() == probe.outputs.keys() and all(
        _agree(np.concatenate([piece.outputs[name][rows] for piece, rows in sample]), new[indices])
        for name, new in probe.outputs.items()
    )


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
