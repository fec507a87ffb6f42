"""Making files survive a power cut."""

import os
import sys
from pathlib import Path


class SyncFailed(OSError):
    """The disk may hold any part of what was written since the last sync."""


def flush(descriptor: int) -> None:
    try:
        if sys.platform == "darwin":  # Where fsync stops at the drive's cache.
            import fcntl

            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        else:
            os.fsync(descriptor)
    except OSError as error:
        raise SyncFailed(*error.args) from error


def flush_names(folder: Path) -> None:
    """Makes the creation and renaming of a folder's files durable."""
    if sys.platform == "win32":  # Where a folder cannot be opened.
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        flush(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        flush_names(each.parent)
