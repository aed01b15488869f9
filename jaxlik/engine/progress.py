"""The progress bar."""

import sys
import threading
from collections.abc import Sequence
from time import monotonic
from typing import Any

from jaxlik.engine.ledger import Ledger

# A run has proved long this many seconds after its first batch, which compiles, or after its start.
_LONG_AFTER_FIRST, _LONG_AFTER_START = 2.0, 15.0
_REDRAW, _REDRAW_IN_LOG = 0.2, 10.0


class Progress:
    """One bar over the finished replicates of all jobs. Any thread may update it."""

    def __init__(self, ledgers: Sequence[Ledger], label: str, show: bool | None) -> None:
        self._ledgers, self._label = ledgers, label
        self._lock = threading.Lock()
        self._bar: Any = None
        self._resumed = self._finished()
        self._began = monotonic()
        self._due: float | None = None if show is None else float("inf")
        if show:
            self._draw()

    def update(self) -> None:
        """Note that a batch has ended."""
        now = monotonic()
        if self._due is None:
            self._due = min(now + _LONG_AFTER_FIRST, self._began + _LONG_AFTER_START)
        if now >= self._due:
            with self._lock:
                self._draw()

    def close(self) -> None:
        """Leave the bar, if there is one, at its final count."""
        if self._bar is not None:
            self._count()
            self._bar.close()

    def _finished(self) -> int:
        return sum(ledger.finished for ledger in self._ledgers)

    def _count(self) -> None:
        self._bar.n = self._finished()
        waiting = sum(ledger.begun for ledger in self._ledgers) - self._bar.n
        note = f"{waiting} set aside for a closer look" if waiting else ""
        self._bar.set_postfix_str(note, refresh=False)

    def _draw(self) -> None:
        if self._bar is None:
            total = sum(ledger.count for ledger in self._ledgers)
            if self._finished() == total and self._resumed < total:
                return  # too late to be of use
            from tqdm import tqdm

            self._bar = tqdm(
                desc=self._label, total=total, initial=self._finished(), unit="", smoothing=0
            )
        else:
            self._count()
            self._bar.refresh()
        watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._due = monotonic() + (_REDRAW if watched else _REDRAW_IN_LOG)
