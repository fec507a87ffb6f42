"""The SQL for a SQLite store's rows, and what SQLite's errors mean to a caller."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, TypeAlias

import apsw

from ..backend import FORMAT, checksum
from ..errors import StorageCorrupt, StorageError, StorageRejected
from ..protocol import Batch, Row
from .connection import Connection

APPLICATION_ID: Final = int.from_bytes(b"Rptr")
PAGE_BYTES: Final = 2048
# Keys have an index of their own. In one tree with the bodies, a search would read each large body that it passes.
CREATE: Final = f"""
CREATE TABLE rows (key TEXT NOT NULL UNIQUE, checksum INTEGER, body BLOB);
PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT}
"""
GET: Final = "SELECT key, body, checksum FROM rows WHERE key IN (SELECT value FROM json_each(?))"
LIVE_BYTES: Final = (
    "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)

# Many rows a statement, since each step lets go of the GIL; but few shapes, so that all of them stay prepared.
_MOST: Final = 32

_SCAN: Final = "SELECT key, body, checksum FROM rows WHERE key >= ? AND key < ? ORDER BY key {} LIMIT ?"
_SCANS: Final = {False: _SCAN.format("ASC"), True: _SCAN.format("DESC")}
_SIZES_FROM: Final = "SELECT ifnull(length(body), 0) FROM rows WHERE key >= ? ORDER BY key LIMIT ?"
_SIZES_OF: Final = "SELECT key, ifnull(length(body), 0) FROM rows WHERE key IN (SELECT value FROM json_each(?))"
_SURELY_NOT_STORED: Final = (apsw.FullError, apsw.ReadOnlyError, apsw.BusyError, apsw.TooBigError)


Statement: TypeAlias = tuple[str, Sequence[Any]]

_OR_UPDATE: Final = "ON CONFLICT (key) DO UPDATE SET checksum = excluded.checksum, body = excluded.body"
_PUT: Final = [f"INSERT INTO rows VALUES {','.join(['(?,?,?)'] * count)} {_OR_UPDATE}" for count in range(_MOST + 1)]
_DELETE: Final = [f"DELETE FROM rows WHERE key IN ({','.join('?' * count)})" for count in range(_MOST + 1)]


def statements_for(batch: Batch) -> tuple[list[Statement], list[str]]:
    """The statements that apply a batch, and the keys that it deletes."""
    values: list[Any] = []
    deleted: list[str] = []
    for key, body in batch.items():
        if body is None:
            deleted.append(key)
        else:
            values += key, checksum(key, body), body
    statements: list[Statement] = []
    for start in range(0, len(values), 3 * _MOST):
        part = values[start : start + 3 * _MOST]
        statements.append((_PUT[len(part) // 3], part))
    for start in range(0, len(deleted), _MOST):
        part = deleted[start : start + _MOST]
        statements.append((_DELETE[len(part)], part))
    return statements, deleted


def failure(name: str, error: Exception, *, in_commit: bool = False) -> StorageError:
    if isinstance(error, apsw.CorruptError | apsw.NotADBError | UnicodeDecodeError):
        return StorageCorrupt(f"{name} is damaged ({error}). Keep a copy of it, and restore from a backup.")
    remedy = "Check the disk's free space, and that the file and its directory exist and can be written."
    if isinstance(error, apsw.BusyError):
        remedy = "Another program, such as a database browser, holds a lock on it. Close that program."
    if in_commit and isinstance(error, _SURELY_NOT_STORED):
        return StorageRejected(f"{name} refused a commit ({error}), and stored none of it. {remedy}")
    return StorageError(f"{name} cannot be used ({error}). {remedy}")


class SqliteReader:
    """Reads through one connection."""

    def __init__(self, name: str, connection: Connection, checked: Callable[[str, object, object], bytes]) -> None:
        self.name = name
        self.connection = connection
        self._checked = checked

    async def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        if len(keys) == 1:
            found = self.query("SELECT key, body, checksum FROM rows WHERE key = ?", keys)
            return [self._checked(*found[0]) if found else None]
        # One statement, so that another process's commit cannot fall between two of the keys.
        found = self.query(GET, [json.dumps(list(keys))])
        bodies = {row[0]: self._checked(*row) for row in found}
        return list(map(bodies.get, keys))

    async def scan(self, start: str, stop: str, limit: int, *, reverse: bool = False) -> Sequence[Row]:
        rows = [(row[0], self._checked(*row)) for row in self.query(_SCANS[reverse], (start, stop, limit))]
        if rows and not start <= rows[0][0] < stop:  # A damaged key misled the search, and paging would never end.
            raise failure(self.name, apsw.CorruptError("its keys are out of order"))
        return rows

    async def count(self) -> int:
        counting = asyncio.ensure_future(asyncio.to_thread(self.query, "SELECT count(*) FROM rows"))
        try:
            return int((await asyncio.shield(counting))[0][0])
        except asyncio.CancelledError:
            # apsw refuses to close a connection that a thread is using.
            self.connection.interrupt()
            await asyncio.gather(counting, return_exceptions=True)
            raise

    async def sizes_from(self, start: str, limit: int) -> Sequence[int]:
        return [size for (size,) in self.query(_SIZES_FROM, (start, limit))]

    async def sizes_of(self, keys: Sequence[str]) -> Mapping[str, int]:
        return dict(self.query(_SIZES_OF, [json.dumps(list(keys))]))

    def query(self, sql: str, bindings: Sequence[Any] = ()) -> list[Any]:
        try:
            return self.connection.execute(sql, bindings).fetchall()
        except (apsw.Error, UnicodeDecodeError) as error:
            raise failure(self.name, error) from error
        finally:
            if self.connection.was_overtaken():
                raise StorageError(
                    f"A writer changed {self.name} during this read, which began while the store was closed and had no "
                    "write access to its folder. Read it again."
                )
