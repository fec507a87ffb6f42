"""A store in memory, for tests and throwaway work."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from itertools import islice

from sortedcontainers import SortedDict

from .backend import Backend
from .protocol import Batch, Counts, Reader, Row, Sizes, Snapshots


class MemoryStorage(Backend, Snapshots, Counts, Sizes):
    """Keeps its rows for as long as the object lives, so it can be closed and opened again."""

    def __init__(self, *, lock_timeout: float = 0) -> None:
        super().__init__("memory:", "process", lock_timeout, read_only=False)
        self._rows: SortedDict[str, bytes] = SortedDict()

    async def open(self) -> None:
        await self._wait_for_lock(self._try_lock)

    async def _try_lock(self) -> bool:
        if self._is_open:
            return False
        self._open_in = os.getpid()
        return True

    async def close(self) -> None:
        self._open_in = None

    async def commit(self, batch: Batch) -> None:
        rows = self._open_rows()
        for key, body in batch.items():
            if body is None:
                rows.pop(key, None)
            else:
                rows[key] = body

    async def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        return list(map(self._open_rows().get, keys))

    async def scan(self, start: str, stop: str, limit: int, *, reverse: bool = False) -> Sequence[Row]:
        rows = self._open_rows()
        return [(key, rows[key]) for key in islice(rows.irange(start, stop, (True, False), reverse), limit)]

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[Reader]:
        copy = MemoryStorage()
        copy._rows = self._open_rows().copy()
        await copy.open()
        yield copy

    async def count(self) -> int:
        return len(self._open_rows())

    async def sizes_from(self, start: str, limit: int) -> Sequence[int]:
        rows = self._open_rows()
        return [len(rows[key]) for key in islice(rows.irange(start), limit)]

    async def sizes_of(self, keys: Sequence[str]) -> Mapping[str, int]:
        rows = self._open_rows()
        return {key: len(rows[key]) for key in keys if key in rows}

    def _open_rows(self) -> "SortedDict[str, bytes]":
        self._require_open()
        return self._rows
