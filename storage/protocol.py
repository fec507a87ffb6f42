"""What a back end must provide: an ordered key-value store with atomic batches and one writer."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Literal, Protocol, TypeAlias, runtime_checkable

from .keys import end_of, just_after

Batch: TypeAlias = Mapping[str, bytes | None]
"""Rows to write together. A body is JSON data in msgpack; None deletes the row."""

Row: TypeAlias = tuple[str, bytes]
Range: TypeAlias = tuple[str, str]
"""The keys from the first up to, but without, the second."""

Durability: TypeAlias = Literal["process", "power"]


class Reader(Protocol):
    """Keys are printable ASCII, ordered by byte.

    A damaged row raises `StorageCorrupt` from the reads that reach it, and from no others.
    """

    async def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        """The body under each key, in the order asked."""

    async def scan(self, start: str, stop: str, limit: int, *, reverse: bool = False) -> Sequence[Row]:
        """The first `limit` rows with `start <= key < stop`; in reverse, the last ones, from the end."""


@runtime_checkable
class Storage(Reader, Protocol):
    """Commits come one at a time. Reads may overlap one, and then see all of it or none, never before it is durable."""

    async def open(self) -> None:
        """Takes the writer's lock, or raises `StorageLocked`. A closed store can be opened again."""

    async def commit(self, batch: Batch) -> None:
        """Stores all of the batch or none. Raises `StorageRejected` only if it surely had no durable effect."""

    async def close(self) -> None:
        """Releases the lock. Safe to call twice, and after any failure."""


@runtime_checkable
class Snapshots(Protocol):
    """Optional: reading one state while commits go on."""

    def snapshot(self) -> AbstractAsyncContextManager[Reader]:
        """The store as it is on entering."""


@runtime_checkable
class Reclaims(Protocol):
    """Optional: giving the space of deleted rows back."""

    async def reclaim(self) -> None:
        """Commits made meanwhile may wait for it; reads go on."""


@runtime_checkable
class SelfChecks(Protocol):
    """Optional: finding damage that reading every row would not show."""

    async def check(self) -> Sequence[str]:
        """A sentence for each fault in the back end's own structures."""


@runtime_checkable
class WordIndex(Protocol):
    """Optional: an index of the words in entries, which spares `search_entries` a scan."""

    async def candidates(self, words: Sequence[str], ranges: Sequence[Range]) -> Sequence[str] | None:
        """The keys of the entries that have all the words, and perhaps of others, ascending within each range in turn.

        None asks for a scan.
        """


@runtime_checkable
class Counts(Protocol):
    """Optional, on a snapshot: the number of rows, for progress bars and to be sure that a copy missed none."""

    async def count(self) -> int:
        """The number of rows in the whole store."""


@runtime_checkable
class Sizes(Protocol):
    """Optional, on a snapshot: roughly the bytes of rows, so that copying and verifying can fit pages to memory."""

    async def sizes_from(self, start: str, limit: int) -> Sequence[int]:
        """Of the first `limit` rows with `start <= key`, in order."""

    async def sizes_of(self, keys: Sequence[str]) -> Mapping[str, int]:
        """Of those of these rows that exist."""


@asynccontextmanager
async def opened(storage: Storage) -> AsyncIterator[Storage]:
    """Opens a store for the length of a block."""
    await storage.open()
    try:
        yield storage
    finally:
        await storage.close()


def snapshot_of(storage: Reader) -> AbstractAsyncContextManager[Reader]:
    """A snapshot where the back end has them. Otherwise the store itself, which then must have no commits meanwhile."""
    return storage.snapshot() if isinstance(storage, Snapshots) else nullcontext(storage)


async def pages(
    storage: Reader, start: str, stop: str | None = None, *, reverse: bool = False, size: int = 500
) -> AsyncIterator[Sequence[Row]]:
    """All rows of a range, a page at a time. With no `stop`, `start` is a prefix."""
    stop = end_of(start) if stop is None else stop
    while page := await storage.scan(start, stop, size, reverse=reverse):
        yield page
        if len(page) < size:
            return
        if reverse:
            stop = page[-1][0]
        else:
            start = just_after(page[-1][0])
