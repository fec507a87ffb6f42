"""Making files that survive a power cut, and that only their owner can read."""

import asyncio
import os
import stat
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


class SyncFailed(OSError):
    """The disk may hold any part of what was written since the last sync."""


class LastingPool(ThreadPoolExecutor):
    """Python shuts all pools down when the main thread ends, though other threads and exit handlers may go on to use
    a store. From then on, this one runs each job in its caller's thread.
    """

    def submit(self, job: Callable[..., Result], /, *args: Any, **kwargs: Any) -> "Future[Result]":
        try:
            return super().submit(job, *args, **kwargs)
        except RuntimeError as refusal:
            if "cannot schedule" not in str(refusal):  # With no thread to be had, the job is queued all the same.
                raise
        done: Future[Result] = Future()
        try:
            done.set_result(job(*args, **kwargs))
        except Exception as error:
            done.set_exception(error)
        return done


async def on_thread(job: Callable[[], Result]) -> Result:
    """A cancelled caller waits for the job too, so that it closes no file and frees no lock under it."""
    running = asyncio.ensure_future(asyncio.to_thread(job))
    try:
        return await asyncio.shield(running)
    finally:
        await asyncio.gather(running, return_exceptions=True)


def flush(descriptor: int) -> None:
    try:
        if sys.platform == "darwin":  # Where fsync stops at the drive's cache.
            import fcntl

            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        else:
            os.fsync(descriptor)
    except OSError as error:
        raise SyncFailed(*error.args) from error


def flush_file(path: Path) -> None:
    with path.open("rb+") as file:
        flush(file.fileno())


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
    for each in reversed(missing):
        each.mkdir(0o700, exist_ok=True)
        flush_names(each.parent)


def make_file(path: Path, *, succeeding: Path | None = None) -> None:
    """A new, empty file. One that will take the place of another gets its owner, and any access given to its group."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        if succeeding is not None and sys.platform != "win32":
            old = succeeding.stat()
            with suppress(PermissionError):
                os.fchown(descriptor, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
                if not old.st_mode & stat.S_IROTH:  # Otherwise its mode came from a umask, and was nobody's choice.
                    os.fchmod(descriptor, stat.S_IMODE(old.st_mode) | 0o600)
    finally:
        os.close(descriptor)
