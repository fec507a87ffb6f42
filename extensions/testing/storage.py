"""A store that fails on cue."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from ...storage import Batch, MemoryStorage, Row, Storage, StorageError, StorageRejected

Fault: TypeAlias = Literal["reject", "before", "after", "ack_lost"]
"""What goes wrong with a commit.

- reject: it raises `StorageRejected`, and the store goes on.
- before: nothing is stored, and the writer dies.
- ack_lost: it is stored, and the writer dies without learning so.
- after: it is stored and acknowledged, and the writer dies when it next turns to the store.
"""


@dataclass(slots=True)
class _Cue:
    fault: Fault
    skip: int
    times: float
    when: Callable[[Batch], bool] | None


class FaultyStorage(Storage):
    """Wraps a store, by default one in memory. Once its writer is dead, every call fails until it is opened again.

    `delay` is awaited before and after each read and commit, to make a slow store.
    """

    def __init__(self, inner: Storage | None = None, *, delay: Callable[[], Awaitable[object]] | None = None) -> None:
        self.inner: Storage = MemoryStorage() if inner is None else inner
        self.delay = delay
        self.attempts = 0
        """The commits that were asked of it while its writer lived."""
        self.commits = 0
        """Those that were stored."""
        self.dead = False
        self._cues: list[_Cue] = []
        self._holds: list[tuple[asyncio.Event, asyncio.Event]] = []

    def fail(
        self, fault: Fault, *, skip: int = 0, times: float = 1, when: Callable[[Batch], bool] | None = None
    ) -> None:
        """Lets `skip` commits pass, and fails the `times` after them. With `when`, only those that it picks count."""
        if fault not in get_args(Fault):
            raise ValueError(f"The fault must be one of {', '.join(get_args(Fault))}, not {fault!r}.")
        self._cues.append(_Cue(fault, skip, times, when))

    def heal(self) -> None:
        """Forgets the faults that are still to come."""
        self._cues.clear()

    def kill(self) -> None:
        """The writer dies now. A harness finds out, and is poisoned, when it next turns to the store."""
        self.dead = True

    @contextmanager
    def hold(self) -> Iterator[asyncio.Event]:
        """Commits wait, unstored, until the block ends. The event is set once one is waiting."""
        hold = reached, released = asyncio.Event(), asyncio.Event()
        self._holds.append(hold)
        try:
            yield reached
        finally:
            self._holds.remove(hold)
            released.set()

    async def open(self) -> None:
        await self.inner.open()
        self.dead = False

    async def close(self) -> None:
        await self.inner.close()

    async def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        await self._travel()
        bodies = await self.inner.get(keys)
        await self._travel()
        return bodies

    async def scan(self, start: str, stop: str, limit: int, *, reverse: bool = False) -> Sequence[Row]:
        await self._travel()
        rows = await self.inner.scan(start, stop, limit, reverse=reverse)
        await self._travel()
        return rows

    async def commit(self, batch: Batch) -> None:
        while self._holds:
            reached, released = self._holds[0]
            reached.set()
            await released.wait()
        await self._travel()
        self.attempts += 1
        fault = self._fault_for(batch)
        if fault == "reject":
            raise StorageRejected("FaultyStorage rejected this commit on cue. Nothing was stored.")
        if fault != "before":
            await self._store(batch)
        if fault in ("before", "ack_lost"):
            self.kill()
        await self._travel()
        if fault == "after":
            self.kill()

    async def _store(self, batch: Batch) -> None:
        await self.inner.commit(batch)
        self.commits += 1

    def _fault_for(self, batch: Batch) -> Fault | None:
        fault = None
        for cue in self._cues:
            if cue.times > 0 and (cue.when is None or cue.when(batch)):
                if cue.skip > 0:
                    cue.skip -= 1
                elif fault is None:
                    cue.times -= 1
                    fault = cue.fault
        return fault

    async def _travel(self) -> None:
        if self.delay is not None and not self.dead:
            await self.delay()
        if self.dead:
            raise StorageError("FaultyStorage killed its writer on cue.")
