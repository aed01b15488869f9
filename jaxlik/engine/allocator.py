"""Letting a Dask worker reuse its batches' working memory.

Dask starts workers with `MALLOC_TRIM_THRESHOLD_` set, which makes glibc hand every large buffer
back to the system. Faulting those pages in again for each batch halves a worker's speed.
"""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for these options
_USUAL_MMAP, _LARGEST_MMAP = 2**17, 2**25


def keep_freed_memory(keep: bool) -> None:
    """Set the thresholds that glibc would reach by itself, or put Dask's back."""
    given = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if given.isdigit() and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, _LARGEST_MMAP if keep else _USUAL_MMAP)
        mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_MMAP if keep else int(given))
