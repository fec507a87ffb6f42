"""Format 1 in SQLite, and the temporary database through which a reader sees any store of format 1."""

import json
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Final

import apsw

from ..backend import checksum
from ..disk import flush_file, flush_names, make_file, on_thread
from ..migration import OldStore, Stored, announce, require_space
from .connection import Connection, FileConnection, beside
from .rows import CREATE, GET, LIVE_BYTES, PAGE_BYTES, SqliteReader, failure, statements_for

# One walk, with no search that a damaged key could mislead, and with types that any damage fits.
_OLD_ROWS: Final = """
SELECT CAST(ifnull(key, '') AS BLOB), CAST(ifnull(body, '') AS BLOB), CAST(ifnull(checksum, -1) AS INTEGER) FROM rows
"""
_GROWTH: Final = 1.1
"""Rows may fill their new pages less well."""


async def old_store(name: str, database: Connection) -> OldStore:
    """The connection must be in a transaction while the rows are read."""

    async def rows() -> AsyncIterator[Stored]:
        for key, body, stored in database.execute(_OLD_ROWS):
            yield key.decode(errors="replace"), body, stored

    return OldStore(name, await on_thread(lambda: database.execute("SELECT count(*) FROM rows").get), rows)


async def migrate(name: str, path: Path, vfs: str | None) -> None:
    """Copies, verifies and swaps, under the writer's lock. Until the swap, the store is whole in format 1."""
    draft = beside(path, "-migrating")
    draft.unlink(missing_ok=True)
    try:
        with closing(FileConnection(path, vfs, writable=True)) as database:
            old = await old_store(name, database)
            require_space(old, path.parent, int(database.execute(LIVE_BYTES).get * _GROWTH))
            # Takes in the log and deletes it, since the new file must never meet it. It fails if others are connected.
            await on_thread(lambda: database.execute("PRAGMA journal_mode = MEMORY; BEGIN EXCLUSIVE").fetchall())
            make_file(draft, succeeding=path)
            with closing(FileConnection(draft, vfs, writable=True)) as copy:
                await _fill(copy, old, "Migrating it")
            await on_thread(lambda: flush_file(draft))
            with closing(FileConnection(draft, vfs, writable=False)) as copy:
                await old.verify_copy(lambda keys: _sound_rows(copy, keys))
        await on_thread(lambda: flush_names(path.parent))
        os.replace(draft, path)
        await on_thread(lambda: flush_names(path.parent))
    finally:
        draft.unlink(missing_ok=True)
    announce(name)


async def readable_copy(old: OldStore, checked: Callable[[object, object, object], bytes]) -> SqliteReader:
    """In a nameless file, which goes with its connection or its process."""
    with ExitStack() as undo:
        copy = undo.enter_context(closing(Connection("", apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE)))
        try:
            await _fill(copy, old, "Copying it as it is now, to read it")
        except apsw.FullError as error:
            raise failure(f"The folder for temporary files, in which {old.name} is copied,", error) from error
        undo.pop_all()
    return SqliteReader(old.name, copy, checked)


async def _fill(copy: Connection, old: OldStore, doing: str) -> None:
    settings = f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF"
    copy.execute(f"{settings}; PRAGMA secure_delete = ON; BEGIN; {CREATE}").fetchall()
    async for page in old.pages(doing):
        for sql, bindings in statements_for(page.new)[0]:
            copy.execute(sql, bindings)
        copy.executemany("INSERT OR IGNORE INTO rows (key, body, checksum) VALUES (?, ?, ?)", page.damaged)
    copy.execute("COMMIT")


def _sound_rows(copy: Connection, keys: Sequence[str]) -> dict[str, bytes]:
    found = copy.execute(GET, [json.dumps(keys)])
    return {key: body for key, body, stored in found if checksum(key, body) == stored}
