"""The files of a JSONL store, and the index of its rows.

A commit appends a line for each row to a sidecar, then one marker to `commits.jsonl`. The marker lists each row's key
and length, so opening reads markers alone, and a damaged row harms no other. Nothing counts until its marker is whole.
"""

import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from io import FileIO
from itertools import islice
from pathlib import Path
from typing import Any, Final

from sortedcontainers import SortedDict

from .. import keys
from ..backend import FORMAT, checksum
from ..disk import flush
from ..errors import StorageCorrupt, StorageError
from ..lines import row_line, row_of, seal, unseal
from ..migration import PAGE_BYTES, PAGE_ROWS, Stored
from ..protocol import Row

COMMITS: Final = "commits.jsonl"
DRAFT: Final = "commits.jsonl.new"
SIDECARS: Final = ("entries", "documents", "state")
_SIDECAR_OF_FAMILY: Final = {"entry": "entries", "document": "documents", "revision": "documents"}
_RESTORE: Final = "Run `repertory verify`, and restore from a backup."

Marker = dict[str, Any]


def sidecar_of(key: str) -> str:
    return _SIDECAR_OF_FAMILY.get(keys.family(key), "state")


def sidecar_name(sidecar: str, generation: int) -> str:
    return f"{sidecar}.{generation}.jsonl"


def header(generation: int, format_number: int = FORMAT) -> bytes:
    return seal({"repertory": "jsonl", "format": format_number, "generation": generation})


class Files:
    """One generation of a store's files. Reclaiming space writes the next."""

    def __init__(self, folder: Path, generation: int, log: FileIO, log_start: int, mode: str) -> None:
        """Takes over `log`, the open file of markers, which begin at `log_start`."""
        self.folder = folder
        self.generation = generation
        self.commits = 0
        self.format = FORMAT
        self._log_start = log_start
        self._ends = {COMMITS: log_start} | dict.fromkeys(SIDECARS, 0)
        self._last_lines: dict[str, tuple[str, int, int]] = {}
        self._places: SortedDict[str, tuple[int, int]] = SortedDict()
        with ExitStack() as opened:
            self._files = {COMMITS: opened.enter_context(log)}
            for sidecar in SIDECARS:
                self._files[sidecar] = opened.enter_context(FileIO(self._path(sidecar), mode))
            opened.pop_all()

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def copy(self) -> "Files":
        """The present state, on descriptors of its own."""
        twin = object.__new__(Files)
        vars(twin).update(vars(self), _places=self._places.copy(), _ends=dict(self._ends))
        twin._files = {name: FileIO(os.dup(file.fileno())) for name, file in self._files.items()}
        return twin

    @property
    def paths(self) -> list[Path]:
        return [self._path(name) for name in self._files]

    def resized(self) -> Path | None:
        """A file that does not end where its writer left off."""
        return next((self._path(name) for name, end in self._ends.items() if self._size(name) != end), None)

    @property
    def replaced(self) -> bool:
        return not os.path.samestat(os.fstat(self._files[COMMITS].fileno()), os.stat(self._path(COMMITS)))

    # Reading rows.

    async def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        return [self._body(key, *self._places[key]) if key in self._places else None for key in keys]

    async def scan(self, start: str, stop: str, limit: int, *, reverse: bool = False) -> Sequence[Row]:
        found = islice(self._places.irange(start, stop, (True, False), reverse), limit)
        return [(key, self._body(key, *self._places[key])) for key in found]

    async def count(self) -> int:
        return len(self._places)

    async def sizes_from(self, start: str, limit: int) -> Sequence[int]:
        return [self._places[key][1] for key in islice(self._places.irange(start), limit)]

    async def sizes_of(self, keys: Sequence[str]) -> Mapping[str, int]:
        return {key: self._places[key][1] for key in keys if key in self._places}

    def size_of_rows(self) -> int:
        return self._ends[COMMITS] + sum(size for _, size in self._places.values())

    def sound_rows(self, keys: Sequence[str]) -> dict[str, bytes]:
        found = {}
        for key in keys:
            with suppress(KeyError, StorageCorrupt):
                found[key] = self._body(key, *self._places[key])
        return found

    async def as_stored(self) -> AsyncIterator[Stored]:
        """Every row. A damaged one has its whole line for a body."""
        for key, (start, size) in self._places.items():
            if (body := self.sound_rows([key]).get(key)) is not None:
                yield key, body, checksum(key, body)
            else:
                yield key, os.pread(self._files[sidecar_of(key)].fileno(), size, start), -1

    def _body(self, key: str, start: int, size: int) -> bytes:
        sidecar = sidecar_of(key)
        try:
            line = os.pread(self._files[sidecar].fileno(), size, start)
            found, body = row_of(unseal(line))
            if found != key or len(line.removesuffix(b"\n")) != size - 1:
                raise ValueError("is out of place")
        except ValueError as error:
            where = f"at byte {start} of {self._path(sidecar)}"
            raise StorageCorrupt(f"The row {key}, {where}, is damaged: it {error}. {_RESTORE}", key) from error
        except OSError as error:
            raise StorageError(f"{self._path(sidecar)} cannot be read ({error}). Check the disk.") from error
        return body

    # Reading markers.

    def catch_up(self) -> None:
        """Takes in the whole markers that follow those already read."""
        sizes: dict[str, int] = {}
        for marker, size in self._markers(self._ends[COMMITS], self.commits + 1):
            self.adopt(marker, size)
            for sidecar in SIDECARS:
                if self._ends[sidecar] > sizes.get(sidecar, 0):
                    sizes[sidecar] = self._size(sidecar)
                    if self._ends[sidecar] > sizes[sidecar] + 1:  # Only the final newline may be missing.
                        raise StorageCorrupt(
                            f"{self._path(sidecar)} ends before the rows of commit {self.commits}, as it may after a "
                            "power cut. Restore from a backup, or give up that commit and all later ones by keeping "
                            f"only the first {self.commits} lines of {COMMITS}."
                        )

    def adopt(self, marker: Marker, size: int) -> None:
        for key, length in marker["put"].items():
            sidecar = sidecar_of(key)
            start = self._ends[sidecar]
            self._places[key] = start, length
            self._last_lines[sidecar] = key, start, length
            self._ends[sidecar] = start + length
        for key in marker["delete"]:
            self._places.pop(key, None)
        self._ends[COMMITS] += size
        self.commits += 1

    def _markers(self, start: int, first: int) -> Iterator[tuple[Marker, int]]:
        lines = _lines(self._files[COMMITS], start)
        for number, line in enumerate(lines, first):
            if line.isspace() and all(map(bytes.isspace, lines)):
                return
            if not line.endswith(b"\n"):
                if _is_sealed(line):
                    line += b"\n"  # An editor or a shell strips it, and the checksum shows the rest to be whole.
                elif not _is_sealed(line[:-1]):
                    return  # Torn by a crash, or still being written.
            try:
                marker = unseal(line if line.endswith(b"\n") else b"")
                if not _is_marker(marker, number):
                    raise ValueError(f"is not the marker of commit {number}")
            except ValueError as error:
                raise StorageCorrupt(
                    f"Line {number + 1} of {self._path(COMMITS)} is damaged: it {error}. Restore from a backup."
                ) from error
            yield marker, len(line)

    def faults(self) -> list[str]:
        """The damage in lines that later commits have replaced, which no read reaches."""
        found = []
        ends = dict.fromkeys(SIDECARS, 0)
        for marker, _ in islice(self._markers(self._log_start, 1), self.commits):
            for key, length in marker["put"].items():
                start = ends[sidecar_of(key)]
                ends[sidecar_of(key)] += length
                try:
                    if self._places.get(key) != (start, length):
                        self._body(key, start, length)
                except StorageCorrupt:
                    where = f"at byte {start} of {self._path(sidecar_of(key))}"
                    found.append(f"An old version of the row {key}, {where}, is damaged. Reclaiming space drops it.")
        return found

    # Writing.

    def append(self, lines: Mapping[str, bytes | None], *, sync: bool) -> tuple[Marker, int]:
        """Writes a commit, for `adopt`. After an OSError, `mend_ends` undoes it; after `SyncFailed`, nothing does."""
        put = {key: line for key, line in lines.items() if line is not None}
        parts: dict[str, list[bytes]] = {}
        for key, line in put.items():
            parts.setdefault(sidecar_of(key), []).append(line)
        for sidecar, part in parts.items():
            self._write(sidecar, b"".join(part), sync)
        marker = {
            "commit": self.commits + 1,
            "put": {key: len(line) for key, line in put.items()},
            "delete": [key for key in lines if key not in put],
        }
        self._write(COMMITS, sealed := seal(marker), sync)
        return marker, len(sealed)

    def _write(self, name: str, data: bytes, sync: bool) -> None:
        descriptor, done = self._files[name].fileno(), 0
        while done < len(data):
            done += os.pwrite(descriptor, memoryview(data)[done:], self._ends[name] + done)
        if sync:
            flush(descriptor)

    def mend_ends(self) -> None:
        """Cuts off what no marker confirms, and puts back a final newline that was stripped."""
        uneven = [name for name, end in self._ends.items() if self._size(name) != end]
        for name in uneven:
            if name in self._last_lines:
                # Bytes inserted or removed further up would have moved the confirmed rows.
                key, start, size = self._last_lines[name]
                self._body(key, start, size)
        for name in uneven:
            if self._size(name) < self._ends[name]:
                os.pwrite(self._files[name].fileno(), b"\n", self._ends[name] - 1)
            self._files[name].truncate(self._ends[name])

    def sync(self) -> None:
        for name in (*SIDECARS, COMMITS):
            flush(self._files[name].fileno())

    def copy_rows_to(self, other: "Files") -> None:
        page, size = dict[str, bytes](), 0
        for left, (key, place) in zip(range(len(self._places), 0, -1), self._places.items(), strict=True):
            page[key] = row_line(key, self._body(key, *place))
            size += len(page[key])
            if len(page) == PAGE_ROWS or size >= PAGE_BYTES or left == 1:
                other.adopt(*other.append(page, sync=False))
                page, size = {}, 0

    def _path(self, name: str) -> Path:
        return self.folder / (name if name == COMMITS else sidecar_name(name, self.generation))

    def _size(self, name: str) -> int:
        return os.fstat(self._files[name].fileno()).st_size


def _lines(file: FileIO, start: int) -> Iterator[bytes]:
    """By position, since threads share the descriptor. Only the last line may lack its end."""
    unfinished: list[bytes] = []
    while block := os.pread(file.fileno(), 1 << 16, start):
        start += len(block)
        *whole, rest = block.split(b"\n")
        for line in whole:
            yield b"".join([*unfinished, line, b"\n"])
            unfinished.clear()
        unfinished.append(rest)
    if torn := b"".join(unfinished):
        yield torn


def _is_sealed(line: bytes) -> bool:
    try:
        unseal(line)
    except ValueError:
        return False
    return True


def _is_marker(fields: Marker, number: int) -> bool:
    match fields:
        case {"commit": found, "put": dict(put), "delete": list(deleted)} if found == number:
            sizes_are_sound = all(type(size) is int and size > 0 for size in put.values())
            return sizes_are_sound and all(isinstance(key, str) for key in deleted)
    return False
