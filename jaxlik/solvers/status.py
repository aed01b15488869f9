"""How a maximisation can end."""

from enum import StrEnum

import numpy as np


class Status(StrEnum):
    """The verdict on a fit or a replicate. It compares equal to its text."""

    CONVERGED = "converged"
    """A strict local maximum."""
    BOUNDARY = "boundary"
    """A maximum on the edge of a parameter's domain. It counts as converged."""
    DIVERGED = "diverged"
    """The likelihood keeps rising as parameters run off, or has no upper bound."""
    UNIDENTIFIED = "unidentified"
    """The likelihood is flat along some combination of parameters."""
    STALLED = "stalled"
    """No step raises the likelihood, but this is not a smooth maximum."""
    MAX_ITER = "max_iter"
    """The iterations ran out."""
    FAILED = "failed"
    """Replicates only: the likelihood at the start, or the statistic, is not finite."""

    def __repr__(self) -> str:
        return repr(self.value)


# Arrays and checkpoints hold a status as its position here, so new ones go at the end.
STATUSES = tuple(Status)
CONVERGED, BOUNDARY, DIVERGED, UNIDENTIFIED, STALLED, MAX_ITER, FAILED = (
    np.int8(code) for code in range(len(STATUSES))
)


def is_converged(codes: np.ndarray) -> np.ndarray:
    """Which status codes count as converged."""
    return codes <= BOUNDARY
