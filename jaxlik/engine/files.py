"""Writing a checkpoint's files, whole or not at all."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

UNFINISHED = ".jaxlik-unfinished-"


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Write a file that appears only when it is complete, and leave any that is there already."""
    draft = path.with_name(UNFINISHED + secrets.token_hex(8))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _publish(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise OSError(
            error.errno,
            f"Could not write to the checkpoint {path.parent}: {error.strerror}. What it held is "
            f"safe. {'Free some space' if full else 'Make it writable'}, or move the folder and "
            "pass its new path; the same call then resumes.",
        ) from error


def _publish(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)  # unlike a rename, this never replaces what another process wrote
    except OSError:
        if not path.exists():  # the file system has no links
            draft.replace(path)
