"""Noticing that the files of an open store were deleted or replaced. The system would go on taking writes to them."""

import os
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from .errors import StorageError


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


class Watch:
    """A writer checks before each write, to harm no successor, and after it, to acknowledge nothing that is lost."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._known: dict[str, tuple[int, int] | None] = {}
        self.fault: str | None = None
        """What happened. It stands, even if the file is put back."""

    def add(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        """The files must be held open, so that no new file gets the identity of one."""
        self._known |= {os.fspath(path): identity_of(path) for path in paths}

    def remove(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        for path in paths:
            del self._known[os.fspath(path)]

    def check(self) -> None:
        if self.fault:
            raise StorageError(self.fault)
        for path, known in self._known.items():
            if (found := identity_of(path)) is None:
                self.stop(path, "deleted or moved")
            if found != known:
                self.stop(path, "replaced")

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
