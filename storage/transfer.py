"""Copying a store: to another store, to a portable file, and back."""

import asyncio
import os
import tempfile
from bisect import bisect_right
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, Final, TypeAlias

from . import keys, migration
from .backend import FORMAT, require_known_format
from .disk import flush, flush_names, make_file, make_folder
from .errors import LimitExceeded, StorageCorrupt, StorageError, StorageFormatError
from .lines import row_line, row_of, seal, unseal
from .protocol import Counts, Reader, Row, Sizes, Storage, pages, snapshot_of
from .values import pack

IMPORTING: Final = "importing"
"""The row that a copy writes first and deletes last."""

Progress: TypeAlias = Callable[[int, int | None], None]
"""Takes the number of rows done, and their total if it is known."""
OnDamage: TypeAlias = Callable[[StorageCorrupt], None]

MAX_LINE_BYTES: Final = 256 * 1024 * 1024

_PAGE_ROWS: Final = 500
_PAGE_BYTES: Final = 4 * 1024 * 1024
ASSUMED_BYTES: Final = _PAGE_BYTES // 32
"""Of a row whose back end cannot tell."""


def rows_that_fit(sizes: Iterable[int]) -> int:
    """How many rows make the next page. It is at least one."""
    return max(1, bisect_right(list(accumulate(sizes)), _PAGE_BYTES))


async def all_rows(
    reader: Reader, progress: Progress | None = None, on_damage: OnDamage | None = None
) -> AsyncIterator[Sequence[Row]]:
    """Every row, in pages. With `on_damage`, a damaged row is reported to it and passed over."""
    total = await reader.count() if isinstance(reader, Counts) else None
    start, done, size = "", 0, 1
    while True:
        size = rows_that_fit(
            await reader.sizes_from(start, size) if isinstance(reader, Sizes) else [ASSUMED_BYTES] * size
        )
        try:
            page = await reader.scan(start, keys.end_of(""), size)
        except StorageCorrupt as damage:
            if on_damage is None or damage.key is None or damage.key < start:
                raise
            if size == 1:
                on_damage(damage)
                start, done = keys.just_after(damage.key), done + 1
            size = 1
            continue
        if not page:
            break
        yield page
        start, done, size = keys.just_after(page[-1][0]), done + len(page), min(size * 4, _PAGE_ROWS)
        if progress:
            progress(done, total)
        await asyncio.sleep(0)  # A back end may answer without ever yielding to the loop.
    if total not in (None, done):  # A damaged key can make a search pass over sound rows.
        raise StorageCorrupt(f"The store has {total:,} rows, and its keys lead to {done:,}. Restore from a backup.")


async def require_complete(storage: Reader) -> None:
    if (await storage.get([IMPORTING]))[0] is not None:
        raise StorageError("An import or backup into this store did not finish. Run it again; it starts over.")


async def backup(
    source: Reader, target: Storage, *, progress: Progress | None = None, on_damage: OnDamage | None = None
) -> int:
    """Copies one consistent state of a store, which may be in use, into an empty one. Gives the number of rows."""
    async with snapshot_of(source) as snapshot:
        await require_complete(snapshot)
        return await fill(target, all_rows(snapshot, progress, on_damage))


async def export_store(
    source: Reader, path: str | os.PathLike[str], *, progress: Progress | None = None, on_damage: OnDamage | None = None
) -> int:
    """Writes one consistent state of a store to a new file, which appears only once whole. Gives the number of rows."""
    path = Path(os.path.expanduser(path))
    count = 0
    with _file_errors(path):
        if os.path.lexists(path):
            raise StorageError(f"{path} exists already, and was left as it is. Give a new name, or remove it.")
        await asyncio.to_thread(make_folder, path.parent)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
            make_file(draft := Path(folder, path.name))
            with draft.open("wb") as file:
                file.write(seal({"repertory": "export", "format": FORMAT}))
                async with snapshot_of(source) as snapshot:
                    await require_complete(snapshot)
                    async for page in all_rows(snapshot, progress, on_damage):
                        await asyncio.to_thread(_write_rows, file, page)
                        count += len(page)
                file.write(seal({"rows": count}))
                file.flush()
                await asyncio.to_thread(flush, file.fileno())
            draft.rename(path)
        await asyncio.to_thread(flush_names, path.parent)
    return count


def _write_rows(file: BinaryIO, rows: Sequence[Row]) -> None:
    try:
        file.writelines(_importable_line(key, body) for key, body in rows)
    except ValueError as error:
        raise StorageCorrupt(f"The store cannot be exported: {error}. Run `repertory verify`.") from error


async def import_store(path: str | os.PathLike[str], target: Storage, *, progress: Progress | None = None) -> int:
    """Fills an empty store from an export, and gives the number of rows. After a failure, it can be run again."""
    with exported_rows(path, progress) as rows:
        return await fill(target, rows)


@contextmanager
def exported_rows(path: str | os.PathLike[str], progress: Progress | None) -> Iterator[AsyncIterator[Sequence[Row]]]:
    """The pages of an export. A file that is none is refused on entering."""
    path = Path(os.path.expanduser(path))

    async def rows(file: BinaryIO, is_old: bool) -> AsyncIterator[Sequence[Row]]:
        reading, done, size = _read_rows(path, file), 0, os.fstat(file.fileno()).st_size
        while page := await asyncio.to_thread(next, reading, None):
            yield list(migration.upgrade(page).items()) if is_old else page
            done += len(page)
            if progress:
                progress(done, max(done, done * size // file.tell()) if size else None)

    with _file_errors(path), path.open("rb") as file:
        yield rows(file, _format_in_header(path, file.readline(4096)) < FORMAT)


def _importable_line(key: str, body: bytes) -> bytes:
    if len(line := row_line(key, body)) > MAX_LINE_BYTES:
        raise LimitExceeded(f"The row {key} is too large for an export. Copy the store with `repertory backup`.")
    return line


def _lines(file: BinaryIO) -> Iterator[bytearray]:
    """One that is too long is given as soon as that shows."""
    line = bytearray()
    while part := file.readline(_PAGE_BYTES):
        line += part
        if part.endswith(b"\n") or len(line) > MAX_LINE_BYTES:
            yield line
            line = bytearray()
    if line:
        yield line


def _read_rows(path: Path, file: BinaryIO) -> Iterator[list[Row]]:
    lines = ((number, line) for number, line in enumerate(_lines(file), 2) if not line.isspace())
    page: list[Row] = []
    previous, count, size = "", 0, 0
    for number, line in lines:
        try:
            if len(line) > MAX_LINE_BYTES:
                raise ValueError(f"is longer than {MAX_LINE_BYTES:,} bytes, which no row is")
            fields = unseal(line)
            if "rows" in fields:
                if fields["rows"] != count:
                    raise ValueError(f"counts {fields['rows']!r:.20} rows, and {count} came before it")
                if next(lines, None):
                    raise ValueError("ends the export, and more follows")
                yield page
                return
            key, body = row_of(fields)
            if key <= previous:
                raise ValueError("is repeated or out of order")
        except ValueError as error:
            raise StorageCorrupt(f"Line {number} of {path} is damaged: it {error}. Copy or export it again.") from error
        page.append((key, body))
        previous, count, size = key, count + 1, size + len(body)
        if len(page) >= _PAGE_ROWS or size >= _PAGE_BYTES:
            yield page
            page, size = [], 0
    raise StorageCorrupt(f"{path} is cut off after {count} rows. Copy or export it again.")


def _format_in_header(path: Path, line: bytes) -> int:
    try:
        fields = unseal(line)
    except ValueError:
        fields = {}
    if fields.get("repertory") != "export" or not isinstance(fields.get("format"), int):
        raise StorageFormatError(
            f"{path} is not a Repertory export, or its first line was changed. An export is uncompressed UTF-8 text "
            "with LF or CRLF line ends, and its checksums cover each value and the order of keys. "
            "Make one with `repertory export`, or copy a store with `repertory backup`."
        )
    require_known_format(str(path), fields["format"])
    return int(fields["format"])


async def fill(target: Storage, rows: AsyncIterator[Sequence[Row]]) -> int:
    """Stores the rows in an empty store, or in one whose last filling was cut off. Gives their number."""
    if (await target.get([IMPORTING]))[0] is not None:
        await _empty(target)
    elif await target.scan("", keys.end_of(""), 1):
        raise StorageError("The target store has rows already, and was left as it is. Give a new, empty one.")
    # Even a copy that fails at its first row must not pass for a sound, empty store.
    await target.commit({IMPORTING: pack(True)})
    count, unchecked = 0, hasattr(target, "partitions")
    async for page in rows:
        if unchecked and (partition := _first_partition(page)) is not None:
            await _require_partition(target, partition)
            unchecked = False
        await target.commit(dict(page))
        count += len(page)
    await target.commit({IMPORTING: None})
    return count


def _first_partition(page: Sequence[Row]) -> int | None:
    ids = (keys.last_part(key) for key, _ in page if key.startswith(keys.CONVERSATIONS))
    return next((keys.partition_of(each) for each in ids if keys.is_id(each, "c")), None)


async def _require_partition(target: Storage, partition: int) -> None:
    """An id tells its partition, so in any other, a cluster would never find the rows."""
    if partition != (getattr(target, "partition", None) or 0):
        await _empty(target)
        await target.commit({IMPORTING: None})
        raise StorageError(
            f"These rows belong in partition {partition}, and none was copied. Give --partition {partition}."
        )


async def _empty(target: Storage) -> None:
    async for page in pages(target, "", size=_PAGE_BYTES // ASSUMED_BYTES):
        await target.commit({key: None for key, _ in page if key != IMPORTING})


@contextmanager
def _file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"{path} cannot be used ({error.strerror or error}). Check the path and the disk."
        ) from error
