"""A store in one SQLite file.

Statements run on the event loop, where they are cheapest. Whatever waits for the disk runs on a thread:

- the COMMIT of `durability="power"`;
- checkpoints, which copy the write-ahead log into the database;
- the first write after a checkpoint, since it starts the log over and syncs its header.

While the disk is quick, the loop stands by for a moment as a commit syncs, which costs less than coming back to it.
Most of a checkpoint runs beside further commits. The next commit then waits for the short rest, so the log is bounded.
"""

import asyncio
import os
import shutil
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, nullcontext, suppress
from pathlib import Path
from typing import Any, Final, TypeVar

import apsw

from .. import keys
from ..backend import FORMAT, Backend, require_known_format
from ..disk import LastingPool, make_file, make_folder, on_thread
from ..errors import StorageError, StorageRejected
from ..lock import WriterLock
from ..protocol import Batch, Durability, Range, Reader, Reclaims, Row, SelfChecks, Snapshots, WordIndex
from ..watch import Stamp, Watch, identity_of, stamp_of
from . import word_index
from .connection import Connection, FileConnection, beside
from .migration import migrate, old_store, readable_copy
from .rows import APPLICATION_ID, CREATE, LIVE_BYTES, PAGE_BYTES, SqliteReader, Statement, failure, statements_for

CACHE_KIB: Final = 8 * 1024
CHECKPOINT_PAGES: Final = 8 * 1024 * 1024 // PAGE_BYTES
"""A checkpoint starts at this length of the log. At twice the length, commits wait for it."""
_BUSY_MILLISECONDS: Final = 250
"""The longest wait for another program's lock, which holds up the loop or the next commit."""
_STAND_BY_SECONDS: Final = 0.002
"""The longest that the loop stands by for a sync."""
_SMALL_BATCH: Final = 64
"""With more rows the harness is busy, and the loop has better things to do."""
_LOG_OVERHEAD: Final = 1.05
"""A rewritten file passes through the log, where each page has a header."""

Result = TypeVar("Result")


class SqliteStorage(Backend, Snapshots, SelfChecks, Reclaims, WordIndex):
    """`vfs` names an apsw VFS to use in place of the system's."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        durability: Durability = "power",
        lock_timeout: float = 0,
        read_only: bool = False,
        vfs: str | None = None,
    ) -> None:
        super().__init__(os.fspath(path), durability, lock_timeout, read_only)
        self._given_path = Path(os.path.expanduser(path)).absolute()
        self._vfs = vfs
        self._watch = Watch(self.name)
        self._stamp: Stamp | None = None
        """The database as our last checkpoint left it. None during one."""
        self._log_is_astray = False
        """Another program has changed the database or the log in place, so the two may not belong together."""
        self._away: asyncio.Future[Any] | None = None
        """The job that has the main connection on a thread."""
        self._checkpoint: asyncio.Future[Any] | None = None
        self._copied: tuple[int, int] | None = None
        """The identity of the file of format 1, while a reader sees a copy of it."""
        self._last_sync_seconds = 0.0
        self._has_word_index = False
        self._log_has_deleted_text = False
        self._log_pages = 0
        self._checkpoint_at = CHECKPOINT_PAGES

    async def open(self) -> None:
        self._require_closed()
        try:
            self._locate()
            with ExitStack() as resources:
                if self.read_only:
                    await self._become_reader(resources)
                else:
                    await self._become_writer(resources)
                self._resources, self._open_in = resources.pop_all(), os.getpid()
        except (apsw.Error, OSError) as error:
            raise failure(self.name, error) from error

    def _locate(self) -> None:
        self._path = Path(os.path.realpath(self._given_path))
        self._log_path, self._lock_path = beside(self._path, "-wal"), beside(self._path, "-lock")
        if self._path.is_dir():
            raise StorageError(f'{self.name} is a directory. Give a file, or "jsonl:{self.name}" for a JSONL store.')
        if self.read_only and identity_of(self._path) is None:
            raise self._missing()
        self._watch.refuse_to_start_anew(self._path)
        if self._log_is_astray and self._log_path.exists():
            self._watch.check()

    async def _become_reader(self, resources: ExitStack) -> None:
        self._copied = None
        if await on_thread(self._stored_format) == FORMAT:
            self._main = self._reader(resources)
        else:
            self._copied = identity_of(self._path)
            async with self._snapshot_of_file() as old:
                self._main = await readable_copy(await old_store(self.name, old.connection), self._checked)
            resources.callback(self._main.connection.close)
        resources.callback(lambda: self._main.connection.close())  # It may be another by then.

    async def _become_writer(self, resources: ExitStack) -> None:
        await asyncio.to_thread(make_folder, self._path.parent)
        lock = WriterLock(self._lock_path)
        await self._wait_for_lock(lock.try_acquire)
        resources.callback(lock.release)
        self._watch, self._log_is_astray = Watch(self.name), False
        with suppress(FileExistsError):
            make_file(self._path)  # SQLite gives its other files the same mode.
        self._watch.add([self._lock_path])
        if 0 < (found := await on_thread(self._stored_format)) < FORMAT:
            await migrate(self.name, self._path, self._vfs)
        self._watch.add([self._path])
        self._main = self._reader(resources, writable=True)
        self._threads = resources.enter_context(LastingPool(2, "repertory-sqlite"))
        await self._on_thread(lambda: self._prepare(is_new=not found))
        self._watch.add(each for each in (self._log_path, beside(self._path, "-shm")) if each.exists())
        self._side = self._reader(resources)
        self._log_holder = self._reader(resources)
        resources.callback(self._last_checkpoint)

    async def close(self) -> None:
        if self._is_open:
            self._open_in = None
            await asyncio.shield(self._release(self._resources))

    async def _release(self, resources: ExitStack) -> None:
        if jobs := [job for job in (self._away, self._checkpoint) if job]:
            await asyncio.wait(jobs)
        self._checkpoint = None
        await asyncio.to_thread(resources.close)

    async def commit(self, batch: Batch) -> None:
        self._require_writer()
        statements, deleted = statements_for(batch)
        if self._has_word_index:
            statements += word_index.forget(deleted)
        await self._write(statements, is_small=len(batch) < _SMALL_BATCH)
        ends_a_deletion = any(key.startswith(keys.SWEEPS) for key in deleted)
        if ends_a_deletion or self._log_has_deleted_text:
            await self._erase_log(wait=ends_a_deletion)

    async def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        return await self._free_reader().get(keys)

    async def scan(self, start: str, stop: str, limit: int, *, reverse: bool = False) -> Sequence[Row]:
        return await self._free_reader().scan(start, stop, limit, reverse=reverse)

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[Reader]:
        current = self._free_reader()
        async with nullcontext(current) if self._copied else self._snapshot_of_file() as reader:
            yield reader

    @asynccontextmanager
    async def _snapshot_of_file(self) -> AsyncIterator[SqliteReader]:
        with ExitStack() as resources:
            reader = self._reader(resources)
            reader.query("BEGIN; PRAGMA user_version")
            yield reader

    async def check(self) -> Sequence[str]:
        self._free_reader()
        found = await asyncio.to_thread(self._query_apart, "PRAGMA integrity_check")
        return [fault for (fault,) in found if fault != "ok"]

    async def reclaim(self) -> None:
        self._require_writer()
        try:
            await self._finish_checkpoint(self._vacuum)
        except apsw.Error as error:
            raise failure(self.name, error) from error

    async def candidates(self, words: Sequence[str], ranges: Sequence[Range]) -> Sequence[str] | None:
        if self.read_only:
            return None
        try:
            if not self._has_word_index:
                await self._write(word_index.CREATE)
                self._has_word_index = True
            await word_index.catch_up(ranges, self._query_apart, self.get, self._write)
        except StorageRejected:
            return None
        return [key for (key,) in await asyncio.to_thread(self._query_apart, *word_index.find(words, ranges))]

    def _query_apart(self, sql: str, bindings: Sequence[Any] = ()) -> list[Any]:
        """A query on a connection of its own, for a thread."""
        with ExitStack() as resources:
            return self._reader(resources).query(sql, bindings)

    def _reader(self, resources: ExitStack, *, writable: bool = False) -> SqliteReader:
        try:
            self._watch.check()  # Or the path would lead to another file.
            connection = resources.enter_context(closing(FileConnection(self._path, self._vfs, writable=writable)))
        except (apsw.Error, OSError) as error:
            raise failure(self.name, error) from error
        return SqliteReader(self.name, connection, self._checked)

    def _free_reader(self) -> SqliteReader:
        self._require_open()
        if self._copied:
            if identity_of(self._path) != self._copied:
                self._follow_the_file()
        elif self.read_only and self._main.connection.is_outdated():
            self._main.connection.close()
            self._follow_the_file()
        return self._side if self._away else self._main

    def _follow_the_file(self) -> None:
        self._locate()
        if self._stored_format() != FORMAT:
            raise self._replaced_by_old()
        self._main, self._copied = self._reader(ExitStack()), None

    def _stored_format(self) -> int:
        """Zero for a blank file."""
        try:
            with closing(FileConnection(self._path, self._vfs, writable=not self.read_only)) as database:
                owner, found, tables = database.execute(
                    "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
                ).get
        except apsw.NotADBError as error:
            raise self._foreign() from error
        except apsw.Error as error:
            raise failure(self.name, error) from error
        # SQLite takes a file of one byte for an empty one.
        is_blank = not (owner or found or tables) and self._path.stat().st_size != 1
        if owner != APPLICATION_ID and (self.read_only or not is_blank):
            raise self._foreign()
        require_known_format(self.name, found)
        return int(found)

    def _prepare(self, *, is_new: bool) -> None:
        database = self._main.connection
        database.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 0)
        if database.execute(f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = WAL").get != "wal":
            raise StorageError(f"SQLite cannot keep a write-ahead log for {self.name}. Put it on a local disk.")
        database.execute(
            f"""PRAGMA synchronous = {"FULL" if self.durability == "power" else "NORMAL"};
            PRAGMA fullfsync = ON;
            PRAGMA secure_delete = ON;
            PRAGMA cache_size = -{CACHE_KIB};
            PRAGMA cache_spill = OFF;
            PRAGMA journal_size_limit = {3 * CHECKPOINT_PAGES * PAGE_BYTES}"""
        ).fetchall()
        database.set_wal_hook(self._note_log_length)  # Also turns SQLite's own checkpoints off.
        if is_new:
            with database:
                database.execute(CREATE)
        self._has_word_index = database.table_exists("main", "words")
        self._empty_log(wait=False)  # A crash may have come between a deletion and this.
        if self._log_has_deleted_text:
            self._restart_log()

    async def _on_thread(self, job: Callable[[], Result], *, stand_by: bool = False) -> Result:
        """Runs a job that uses the main connection. It runs to its end even if the caller is cancelled."""
        running = self._threads.submit(job)
        if stand_by:
            with suppress(TimeoutError):
                return running.result(_STAND_BY_SECONDS)
        self._away = future = asyncio.wrap_future(running)
        future.add_done_callback(self._come_back)
        return await asyncio.shield(future)

    def _come_back(self, _: object) -> None:
        self._away = None

    async def _turn(self) -> apsw.Connection:
        """The main connection, once no thread has it. It is the caller's until the caller awaits."""
        while self._away:
            await asyncio.wait([self._away])
        self._require_open()
        self._require_own_files()
        return self._main.connection

    def _require_own_files(self) -> None:
        expected, found, log = self._stamp, stamp_of(self._path), stamp_of(self._log_path)
        overwritten = expected and found and found.identity == expected.identity and found != expected
        cut = log and log.size < self._log_pages * PAGE_BYTES and not self._watch.is_replaced(self._log_path)
        self._log_is_astray |= bool(overwritten or cut)
        self._watch.check()
        if overwritten:
            advice = f"If it is now another database, delete {self._log_path}; if not, restart the program. "
            self._watch.stop(self._path, "changed by another program", advice)
        if cut:
            self._watch.stop(self._log_path, "cut short", "To go on without what it held, restart the program. ")

    async def _write(self, statements: Sequence[Statement], *, is_small: bool = False) -> None:
        try:
            checkpoint = self._checkpoint
            if checkpoint and (checkpoint.done() or self._log_pages >= self._checkpoint_at + CHECKPOINT_PAGES):
                await self._finish_checkpoint(self._restart_log)
            execute = (await self._turn()).cursor().execute
            try:
                execute("BEGIN")
                for sql, bindings in statements:
                    execute(sql, bindings)
                if self.durability == "process":
                    execute("COMMIT")
            except BaseException:
                self._roll_back()
                raise
            if self.durability == "power":
                is_quick = is_small and self._last_sync_seconds < _STAND_BY_SECONDS
                await self._on_thread(self._commit_and_sync, stand_by=is_quick)
            self._watch.check()
        except (apsw.Error, OSError) as error:
            raise failure(self.name, error, in_commit=True) from error
        if self._log_pages >= self._checkpoint_at and not (self._checkpoint or self._away) and self._is_open:
            # Were the whole log copied, the next commit would start it over, on the loop. A reader prevents that.
            with suppress(StorageError):
                self._log_holder.query("BEGIN; PRAGMA user_version")
            self._stamp = None
            self._checkpoint = asyncio.wrap_future(self._threads.submit(self._copy_log))

    def _commit_and_sync(self) -> None:
        began = time.monotonic()
        try:
            self._main.connection.execute("COMMIT")
        finally:
            self._last_sync_seconds = time.monotonic() - began
            self._roll_back()

    def _roll_back(self) -> None:
        if self._main.connection.in_transaction:
            self._main.connection.execute("ROLLBACK")

    def _note_log_length(self, connection: apsw.Connection, database: str, pages: int) -> int:
        self._log_pages = pages
        return apsw.SQLITE_OK

    def _run_checkpoint(self, database: Connection, mode: str) -> bool:
        """Whether no reader was in its way."""
        self._stamp = None
        try:
            return not database.execute(f"PRAGMA wal_checkpoint({mode})").get[0]
        finally:
            self._stamp = stamp_of(self._path)

    def _copy_log(self) -> None:
        """The long part of a checkpoint, beside further commits. Any error is met again by `_restart_log`."""
        with suppress(apsw.Error, OSError, StorageError), ExitStack() as resources:
            database = self._reader(resources, writable=True).connection
            database.pragma("fullfsync", True)
            self._run_checkpoint(database, "PASSIVE")

    def _last_checkpoint(self) -> None:
        """SQLite makes one at closing only if no other connection is open.

        It saves the commits in a log that was deleted, and leaves none to be applied to a file that took our place.
        """
        self._log_holder.connection.close()
        database = self._main.connection
        try:
            self._require_own_files()
        except (StorageError, OSError):
            database.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)  # That would delete files by their names.
        with suppress(apsw.Error, OSError):
            has_successor = self._watch.is_replaced(self._lock_path)
            if not (self._log_is_astray or has_successor):
                self._run_checkpoint(database, "TRUNCATE")

    async def _erase_log(self, *, wait: bool) -> None:
        """Follows a commit that is stored, so it raises nothing. While it fails, each commit tries again."""
        self._log_has_deleted_text = True
        with suppress(apsw.Error, OSError, StorageError):
            if not await self.scan(keys.SWEEPS, keys.end_of(keys.SWEEPS), 1):  # Once, after the last of many.
                await self._finish_checkpoint(lambda: self._empty_log(wait=wait))

    async def _finish_checkpoint(self, job: Callable[[], None]) -> None:
        """Runs a job that ends by starting the log over, with nothing else at work on the files."""
        await self._turn()
        while self._checkpoint and not self._checkpoint.done():
            await asyncio.wait([self._checkpoint])
            await self._turn()
        if self._log_holder.connection.in_transaction:
            self._log_holder.query("ROLLBACK")
        self._checkpoint = None
        await self._on_thread(job)

    def _vacuum(self) -> None:
        database = self._main.connection
        if self._has_word_index:
            database.execute(word_index.PURGE)
        self._empty_log(wait=True)
        needed = _LOG_OVERHEAD * database.execute(LIVE_BYTES).get
        if shutil.disk_usage(self._path.parent).free < needed:
            raise self._no_room_to_shrink(needed)
        database.execute("PRAGMA cache_spill = ON")  # Or the whole store would be held in memory.
        try:
            database.execute("VACUUM")
        except apsw.FullError as error:
            raise self._no_room_to_shrink(needed) from error
        finally:
            database.execute("PRAGMA cache_spill = OFF")
            self._empty_log(wait=True)  # After a failure too, or the half-written copy would keep the disk full.

    def _no_room_to_shrink(self, needed: float) -> StorageRejected:
        return StorageRejected(
            f"Rewriting {self.name} takes {needed / 1e6:,.1f} MB beside it and as much for temporary files, which is "
            "not free. What was deleted is gone, and new rows will use its space. To shrink the file, make room and "
            "prune again."
        )

    def _empty_log(self, *, wait: bool) -> None:
        database = self._main.connection
        database.set_busy_timeout(_BUSY_MILLISECONDS if wait else 0)
        try:
            self._log_has_deleted_text = not self._run_checkpoint(database, "TRUNCATE")
        finally:
            database.set_busy_timeout(_BUSY_MILLISECONDS)
        if not self._log_has_deleted_text:
            self._log_pages = 0
            self._restart_log()

    def _restart_log(self) -> None:
        database = self._main.connection
        self._run_checkpoint(database, "PASSIVE")
        database.execute(f"PRAGMA user_version = {FORMAT}")  # Any write will do.
        # A reader's snapshot may have kept the log from starting over.
        self._checkpoint_at = self._log_pages + CHECKPOINT_PAGES
