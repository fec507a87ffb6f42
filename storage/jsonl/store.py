"""A store in a directory of append-only text files that a person can read."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, nullcontext
from io import FileIO
from pathlib import Path
from typing import Any, Final

from ..backend import FORMAT, Backend, require_known_format
from ..disk import SyncFailed, flush_names, make_file, make_folder, on_thread
from ..errors import StorageCorrupt, StorageError, StorageRejected
from ..lines import row_line, unseal
from ..lock import WriterLock
from ..migration import OldStore, announce, require_space
from ..protocol import Batch, Durability, Reader, Reclaims, Row, SelfChecks, Snapshots
from ..sqlite.migration import readable_copy
from ..sqlite.rows import SqliteReader
from ..watch import Watch
from .files import COMMITS, DRAFT, SIDECARS, Files, Marker, header, sidecar_name

_LOCK: Final = "lock"
_SIDECAR_NAME: Final = re.compile(rf"(?:{'|'.join(SIDECARS)})\.[0-9]+\.jsonl")
_REMEDY: Final = "Check the disk's free space, and that the directory and its files can be written."


class JsonlStorage(Backend, Snapshots, SelfChecks, Reclaims):
    """Keeps every key in memory, and reads bodies from the files."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        durability: Durability = "power",
        lock_timeout: float = 0,
        read_only: bool = False,
    ) -> None:
        super().__init__(f"jsonl:{os.fspath(directory)}", durability, lock_timeout, read_only)
        self._folder = Path(os.path.expanduser(directory)).absolute()
        self._watch = Watch(self.name)
        self._copy: SqliteReader | None = None
        """What a reader sees while the store has format 1."""

    async def open(self) -> None:
        self._require_closed()
        self._watch.refuse_to_start_anew(self._folder / COMMITS)
        with self._errors(), ExitStack() as undo:
            self._require_ours()
            lock, watch = WriterLock(self._folder / _LOCK), Watch(self.name)
            if not self.read_only:
                await asyncio.to_thread(make_folder, self._folder)
                await self._wait_for_lock(lock.try_acquire)
                undo.callback(lock.release)
                watch.add([self._folder / _LOCK])
            loading = asyncio.ensure_future(asyncio.to_thread(self._load if self.read_only else self._recover))
            try:
                self._files = await asyncio.shield(loading)
            except asyncio.CancelledError:
                (await loading).close()  # The lock must outlast the thread's writes.
                raise
            undo.callback(lambda: self._files.close())
            if self._files.format < FORMAT:
                old = OldStore(self.name, await self._files.count(), self._files.as_stored)
                if self.read_only:
                    self._copy = await readable_copy(old, self._checked)
                else:
                    await self._migrate(old)
            self._lock, self._writing, self._uncertain = lock, asyncio.Lock(), False
            watch.add(self._files.paths)
            self._watch, self._open_in = watch, os.getpid()
            undo.pop_all()

    async def _migrate(self, old: OldStore) -> None:
        """Copies, verifies and swaps. Until the swap, the store is whole in format 1."""
        require_space(old, self._folder, self._files.size_of_rows())
        with self._next_generation(self._files) as files:
            async for page in old.pages("Migrating it"):
                lines = {key: line for key, line, _ in page.damaged}
                files.adopt(
                    *files.append(lines | {key: row_line(key, body) for key, body in page.new.items()}, sync=False)
                )
            await on_thread(files.sync)
            await old.verify_copy(files.sound_rows)
        self._files.close()
        self._files = files
        await on_thread(lambda: flush_names(self._folder))
        self._remove_all_but(files.generation)
        announce(self.name)

    async def close(self) -> None:
        if self._is_open:
            await self._alone(self._release())

    async def _release(self) -> None:
        if not self._is_open:
            return
        files, self._open_in = self._files, None
        try:
            if not self.read_only and not self._uncertain:
                with self._errors():
                    await asyncio.to_thread(files.sync)
        finally:
            files.close()
            self._lock.release()
            if self._copy:
                self._copy.connection.close()
                self._copy = None

    async def commit(self, batch: Batch) -> None:
        self._require_writer()
        self._current()
        try:
            lines = {key: None if body is None else row_line(key, body) for key, body in batch.items()}
        except ValueError as error:
            raise StorageRejected(f"{self.name} refused a commit: {error}.") from error
        if self.durability == "power" or self._writing.locked():
            await self._alone(self._commit(lines))
        else:
            await self._commit(lines)

    async def _commit(self, lines: Mapping[str, bytes | None]) -> None:
        files = self._writable()
        if self.durability == "power":
            files.adopt(*await asyncio.to_thread(self._append, files, lines))
        else:
            files.adopt(*self._append(files, lines))

    def _append(self, files: Files, lines: Mapping[str, bytes | None]) -> tuple[Marker, int]:
        self._uncertain = True
        with self._errors():
            try:
                written = files.append(lines, sync=self.durability == "power")
            except SyncFailed:
                raise
            except OSError as error:
                files.mend_ends()
                self._uncertain = False
                message = f"{self.name} refused a commit ({error}), and stored none of it. {_REMEDY}"
                raise StorageRejected(message) from error
            self._watch.check()
        self._uncertain = False
        return written

    async def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        return await self._reader().get(keys)

    async def scan(self, start: str, stop: str, limit: int, *, reverse: bool = False) -> Sequence[Row]:
        return await self._reader().scan(start, stop, limit, reverse=reverse)

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[Reader]:
        reader = self._reader()
        with closing(reader.copy()) if isinstance(reader, Files) else nullcontext(reader) as unchanging:
            yield unchanging

    async def check(self) -> Sequence[str]:
        with self._errors(), closing(self._current().copy()) as files:
            return await asyncio.to_thread(files.faults)

    async def reclaim(self) -> None:
        self._require_writer()
        self._current()
        await self._alone(self._compact())

    async def _compact(self) -> None:
        old = self._writable()
        with self._errors():
            self._files = await asyncio.to_thread(self._write_generation, old)
            self._watch.remove(old.paths)
            self._watch.add(self._files.paths)
            old.close()
            self._uncertain = True  # Until the new files are sure to be the ones that a restart finds.
            await asyncio.to_thread(flush_names, self._folder)
            self._uncertain = False
            await asyncio.to_thread(self._remove_all_but, self._files.generation)

    async def _alone(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs work after any other on the files, and to its end even if the caller is cancelled."""

        async def in_turn() -> None:
            async with self._writing:
                await work

        await asyncio.shield(in_turn())

    def _writable(self) -> Files:
        files = self._current()
        with self._errors():
            self._watch.check()
            if self._uncertain:
                raise StorageError(f"The outcome of a write to {self.name} is uncertain. Close it, and open it again.")
            if path := files.resized():
                self._watch.stop(path, "changed by another program")
        return files

    def _reader(self) -> Files | SqliteReader:
        if (files := self._current()).format == FORMAT:
            return files
        if self._copy is None:
            raise self._replaced_by_old()
        return self._copy

    def _current(self) -> Files:
        self._require_open()
        if self.read_only:
            with self._errors():
                if self._files.replaced:
                    old, self._files = self._files, self._load()
                    old.close()
                self._files.catch_up()
        return self._files

    def _require_ours(self) -> None:
        if self._folder.is_file():
            raise StorageError(f"{self.name} is a file, and a JSONL store is a directory. Is it an export to import?")
        found = {path.name: path for path in self._folder.glob("[!.]*")}
        if COMMITS in found:
            with FileIO(found[COMMITS]) as log:
                self._read_header(log)
        elif not all(name in (_LOCK, DRAFT, "lost+found") or _SIDECAR_NAME.fullmatch(name) for name in found):
            raise self._foreign()
        elif any(path.stat().st_size for name, path in found.items() if _SIDECAR_NAME.fullmatch(name)):
            raise StorageCorrupt(f"{self.name} has rows, but its {COMMITS} is missing. Restore from a backup.")
        elif self.read_only:
            raise self._missing()

    def _read_header(self, log: FileIO) -> tuple[int, int, int]:
        """The format, the generation, and where the markers start."""
        line = log.read(4096).partition(b"\n")[0]
        try:
            fields = unseal(line)
        except ValueError as error:
            raise self._foreign() from error
        if not (fields.get("repertory") == "jsonl" and isinstance(fields.get("format"), int)):
            raise self._foreign()
        require_known_format(self.name, fields["format"])
        if not isinstance(generation := fields.get("generation"), int):
            raise self._foreign()
        if line + b"\n" != header(generation, fields["format"]):
            raise StorageCorrupt(
                f"The files of {self.name} were saved with other line ends or a byte order mark, and rows are found by "
                "position. Convert them back to plain UTF-8 with LF."
            )
        return fields["format"], generation, len(line) + 1

    def _load(self) -> Files:
        mode = "r" if self.read_only else "r+"
        with ExitStack() as undo:
            log = undo.enter_context(FileIO(self._folder / COMMITS, mode))
            found, generation, start = self._read_header(log)
            identity = os.fstat(log.fileno())
            try:
                files = Files(self._folder, generation, log, start, mode)
            except FileNotFoundError as error:
                if not os.path.samestat(identity, os.stat(self._folder / COMMITS)):
                    return self._load()  # The writer has just reclaimed space.
                raise StorageCorrupt(f"{error.filename} is missing. Restore from a backup.") from error
            undo.callback(files.close)
            files.format = found
            files.catch_up()
            undo.pop_all()
        return files

    def _recover(self) -> Files:
        files = self._load() if (self._folder / COMMITS).exists() else self._write_generation(None)
        try:
            files.mend_ends()
            files.sync()  # What a killed writer left in the system's cache is about to be acted on.
            flush_names(self._folder)
            self._remove_all_but(files.generation)
        except BaseException:
            files.close()
            raise
        return files

    def _write_generation(self, old: Files | None) -> Files:
        with self._next_generation(old) as files:
            if old:
                old.copy_rows_to(files)
            files.sync()
        return files

    @contextmanager
    def _next_generation(self, old: Files | None) -> Iterator[Files]:
        """New files, for the block to fill and sync. They then take effect in one rename."""
        generation = old.generation + 1 if old else 1
        with ExitStack() as undo:
            undo.callback(self._remove_all_but, generation - 1)
            self._remove_all_but(generation - 1)
            for name in (DRAFT, *(sidecar_name(sidecar, generation) for sidecar in SIDECARS)):
                make_file(self._folder / name, succeeding=self._folder / COMMITS if old else None)
            (self._folder / DRAFT).write_bytes(first_line := header(generation))
            files = Files(self._folder, generation, FileIO(self._folder / DRAFT, "r+"), len(first_line), "r+")
            undo.callback(files.close)
            yield files
            flush_names(self._folder)
            os.replace(self._folder / DRAFT, self._folder / COMMITS)
            undo.pop_all()

    def _remove_all_but(self, generation: int) -> None:
        kept = {sidecar_name(sidecar, generation) for sidecar in SIDECARS}
        for path in self._folder.iterdir():
            if path.name == DRAFT or (_SIDECAR_NAME.fullmatch(path.name) and path.name not in kept):
                path.unlink()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"{self.name} cannot be used ({error}). {_REMEDY}") from error
