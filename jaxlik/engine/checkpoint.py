"""Keeping a run's results in a folder as they arrive, and taking them up again."""

import secrets
import threading
from collections.abc import Mapping, Sequence
from time import monotonic

import numpy as np

from jaxlik.engine.ledger import Ledger, Rows, as_rows
from jaxlik.engine.manifest import NAME, Manifest
from jaxlik.engine.pieces import Piece
from jaxlik.engine.recheck import Compute, recheck

# Saves are a fixed share of the run's age apart, so a kill loses little and files stay few.
_SHARE_OF_AGE = 0.05
_SOONEST, _LATEST = 1.0, 300.0
_PIECE_BYTES = 2**25


class Checkpoint:
    """Fills ledgers from a folder, then saves what is added to them. Threads may share it."""

    def __init__(
        self,
        manifest: Manifest,
        fingerprints: Sequence[Mapping[str, str]],
        ledgers: Sequence[Ledger],
        compute: Compute,
    ) -> None:
        self._manifest, self._ledgers = manifest, ledgers
        self._writers = [manifest.writer(fingerprint) for fingerprint in fingerprints]
        self._unsaved: list[list[Rows]] = [[] for _ in ledgers]
        self._saving = threading.Lock()
        self._load(fingerprints, compute)
        self._began = self._saved = monotonic()
        self._unsaved_rows = 0

    def note(self, job: int, rows: Rows) -> None:
        """Note that rows of a ledger have changed, and save if it is time."""
        self._unsaved[job].append(rows)
        self._unsaved_rows += rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        wait = min(_LATEST, max(_SOONEST, _SHARE_OF_AGE * (self._saved - self._began)))
        due = monotonic() - self._saved >= wait or self._unsaved_rows >= self._piece_rows(job)
        if due and not self._saving.locked():
            self.save()

    def save(self) -> None:
        """Write all that is unsaved."""
        with self._saving:
            self._saved, self._unsaved_rows = monotonic(), 0
            for job, unsaved in enumerate(self._unsaved):
                if changes := unsaved[:]:
                    self._write(job, _union(changes))
                    del unsaved[: len(changes)]

    def release_if_empty(self) -> None:
        """Free a folder with no results, so that a call that failed can be mended and rerun."""
        manifest = self._manifest.folder / NAME
        if list(self._manifest.folder.glob("*")) == [manifest]:
            manifest.unlink(missing_ok=True)

    def _piece_rows(self, job: int) -> int:
        row_bytes = sum(values[:1].nbytes for values in self._ledgers[job].outputs.values())
        return max(1, _PIECE_BYTES // max(8, row_bytes))

    def _write(self, job: int, changed: np.ndarray) -> None:
        self._manifest.write()  # another process may have released the folder
        ledger, step = self._ledgers[job], 2 * self._piece_rows(job)
        for start in range(0, len(changed), step):
            indices = changed[start : start + step]
            rows = as_rows(indices)
            # Levels are read first: rows finished by then never change, and others are redone.
            levels = ledger.levels[rows].copy()
            outputs = {name: values[rows] for name, values in ledger.outputs.items()}
            name = f"piece-{job}-{indices[0]:010d}-{secrets.token_hex(6)}.npz"
            piece = Piece(self._writers[job], indices, levels, outputs)
            piece.write(self._manifest.folder / name, self._manifest.owner(job))

    def _load(self, fingerprints: Sequence[Mapping[str, str]], compute: Compute) -> None:
        foreign: list[dict[str, list[Piece]]] = [{} for _ in self._ledgers]
        jobs = {str(job): job for job in range(len(self._ledgers))}
        for path in sorted(self._manifest.folder.glob("piece-*-*.npz")):
            if (job := jobs.get(path.name.split("-")[1])) is not None:
                ledger = self._ledgers[job]
                piece = Piece.read(path, self._manifest.owner(job), ledger.count)
                if piece and piece.writer == self._writers[job]:
                    ledger.merge(piece.indices, piece.levels, piece.outputs)
                elif piece:
                    foreign[job].setdefault(piece.writer, []).append(piece)
        if any(foreign):
            recheck(self._manifest, fingerprints, foreign, self._ledgers, compute)


def _union(changes: list[Rows]) -> np.ndarray:
    parts = [np.arange(r.start, r.stop) if isinstance(r, slice) else r for r in changes]
    indices = np.sort(np.concatenate(parts), kind="stable")  # linear on runs that are in order
    return indices[np.diff(indices, prepend=-1) > 0]
