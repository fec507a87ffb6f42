"""Noticing that the files of an open store were deleted or replaced. The system would go on taking writes to them."""

import os
import time
from collections.abc import Iterable
from typing import Final, NamedTuple, NoReturn

from .errors import StorageError

_FINE_TICK: Final = 0.05
_COARSE_TICK: Final = 2.1
"""The seconds within which two changes may get the same time: on a file system with fractions of seconds, or none."""


class Stamp(NamedTuple):
    identity: tuple[int, int]
    size: int
    modified: int


def stamp_of(path: str | os.PathLike[str]) -> Stamp | None:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Stamp((found.st_ino, found.st_dev), found.st_size, found.st_mtime_ns)


def identity_of(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found.st_ino, found.st_dev


def _last_change(folder: str) -> tuple[int, int, int]:
    try:
        found = os.stat(folder)
    except (FileNotFoundError, NotADirectoryError):
        return 0, 0, 0
    return found.st_ino, found.st_dev, found.st_ctime_ns


class Watch:
    """A writer checks before each write, to harm no successor, and after it, to acknowledge nothing that is lost.

    The files are in one folder. None can be deleted or replaced without changing that, so mostly one look is enough.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._known: dict[str, tuple[int, int] | None] = {}
        self._folder = ""
        self._changed: tuple[object, float] = None, 0
        """The folder's last change, and when it was first seen."""
        self._settled: object = None
        """A last change after which the files were in order, and that is too old for another to share its time."""
        self.fault: str | None = None
        """What happened. It stands, even if the file is put back."""

    def add(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        """The files must be held open, so that no new file gets the identity of one."""
        self._known |= {os.fspath(path): identity_of(path) for path in paths}
        self._folder = os.path.dirname(next(iter(self._known), ""))

    def remove(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        for path in paths:
            del self._known[os.fspath(path)]

    def check(self) -> None:
        if self.fault:
            raise StorageError(self.fault)
        if (change := _last_change(self._folder)) == self._settled:
            return
        if change != self._changed[0]:
            self._changed = change, time.monotonic()
        is_old = time.monotonic() - self._changed[1] > (_FINE_TICK if change[2] % 10**9 else _COARSE_TICK)
        for path, known in self._known.items():
            if (found := identity_of(path)) is None:
                self.stop(path, "deleted or moved")
            if found != known:
                self.stop(path, "replaced")
        if is_old:
            self._settled = change

    def is_replaced(self, path: str | os.PathLike[str]) -> bool:
        return identity_of(path) not in (None, self._known[os.fspath(path)])

    def stop(self, path: str | os.PathLike[str], what: str, advice: str = "") -> NoReturn:
        self.fault = self.fault or (
            f"{os.fspath(path)} was {what} while {self._name} was open, so it takes no more commits. {advice}"
            "If data is gone, restore a backup. Keep a store where nothing cleans up, and close it before you move it."
        )
        raise StorageError(self.fault)

    def refuse_to_start_anew(self, main_file: os.PathLike[str]) -> None:
        """Or a server that opens its store again after each fault would go on with an empty one."""
        if self.fault and not os.path.exists(main_file):
            raise StorageError(f"{self.fault} To begin with an empty store instead, restart the program.")
