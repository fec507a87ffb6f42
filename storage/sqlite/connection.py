"""A connection to a store's file, kept apart from the app's own use of apsw and from forked children."""

import os
from collections import UserList
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Final

import apsw

from ..errors import StorageError
from ..forks import FORK_REMEDY, ProcessBound
from ..watch import identity_of, stamp_of

_connecting: Final = ContextVar("connecting", default=False)
_inherited_files: Final[set[tuple[int, int]]] = set()


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


class Connection(apsw.Connection, ProcessBound):
    def __init__(self, uri: str, flags: int, vfs: str | None = None) -> None:
        if apsw.connection_hooks and not isinstance(apsw.connection_hooks, _AppHooks):
            apsw.connection_hooks = _AppHooks.around(apsw.connection_hooks)
        token = _connecting.set(True)
        try:
            super().__init__(uri, flags | apsw.SQLITE_OPEN_URI, vfs, statementcachesize=256)
        finally:
            _connecting.reset(token)
        self.bind()
        self.set_busy_timeout(5000)
        self.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)  # Closing must not change a file that may not be ours.
        self.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, 1)  # Or a scan is compiled anew for each LIMIT bound to it.

    def close(self, force: bool = False) -> None:
        if not self.inherited:  # Closing may roll back, checkpoint, and delete the log.
            self.unbind()
            super().close(force)

    def is_outdated(self) -> bool:
        """Whether it might miss a commit that a new connection would see."""
        return False

    def was_overtaken(self) -> bool:
        """Whether a writer has changed the file, and SQLite was told that none would."""
        return False


class FileConnection(Connection):
    """To a file that exists."""

    def __init__(self, path: Path, vfs: str | None, *, writable: bool) -> None:
        self._path, self._log = path, beside(path, "-wal")
        self._stamp, self._log_identity = stamp_of(path), identity_of(self._log)
        if self._stamp and self._stamp.identity in _inherited_files:
            # SQLite would take the parent's locks for its own.
            raise StorageError(f"{path} was open when the process forked, so the child cannot open it. {FORK_REMEDY}")
        # SQLite reads a closed store only if it can make the log's index, or is told that the file will not change.
        self._frozen = not (writable or self._log_identity or os.access(path.parent, os.W_OK))
        flags = apsw.SQLITE_OPEN_READWRITE if writable else apsw.SQLITE_OPEN_READONLY
        super().__init__(path.as_uri() + "?immutable=1" * self._frozen, flags, vfs)

    def leave_to_parent(self) -> None:
        super().leave_to_parent()
        if self._stamp:
            _inherited_files.add(self._stamp.identity)

    def is_outdated(self) -> bool:
        moved = self._stamp is None or identity_of(self._path) != self._stamp.identity
        return moved or identity_of(self._log) != self._log_identity or self.was_overtaken()

    def was_overtaken(self) -> bool:
        return self._frozen and stamp_of(self._path) != self._stamp


class _AppHooks(UserList[Callable[[apsw.Connection], None]]):
    """apsw runs these on every new connection, and they may change its rows, syncs or locks. Ours find none."""

    @classmethod
    def around(cls, hooks: list[Callable[[apsw.Connection], None]]) -> Any:
        shared = cls()
        shared.data = hooks
        return shared

    def __iter__(self) -> Iterator[Callable[[apsw.Connection], None]]:
        return iter(() if _connecting.get() else self.data)
