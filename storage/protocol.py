"""What a back end must provide: an ordered key-value store with atomic batches and one writer."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Literal, Protocol, TypeAlias, runtime_checkable

from .keys import end_of

Batch: TypeAlias = Mapping[str, bytes | None]
"""Rows to write together. A body is JSON data in msgpack; None deletes the row."""

Row: TypeAlias = tuple[str, bytes]
Durability: TypeAlias = Literal["process", "power"]


@runtime_checkable
class Storage(Protocol):
    """Keys are printable ASCII, ordered by byte.

    Commits come one at a time. Reads may overlap a commit, and then see all of it or none, and never before it is
    durable. A damaged row raises `StorageCorrupt` from the reads that reach it, and from no others.
    """

    async def open(self) -> None:
        """Takes the writer's lock, or raises `StorageLocked`. A closed store can be opened again."""

    async def commit(self, batch: Batch) -> None:
        """Stores all of the batch or none. Raises `StorageRejected` only if it surely had no durable effect."""

    async def get(self, keys: Sequence[str]) -> Sequence[bytes | None]:
        """The body under each key, in the order asked."""

    async def scan(self, start: str, stop: str, limit: int, *, reverse: bool = False) -> Sequence[Row]:
        """The first `limit` rows with `start <= key < stop`; in reverse, the last ones, from the end."""

    async def close(self) -> None:
        """Releases the lock. Safe to call twice, and after any failure."""


async def pages(
    storage: Storage, start: str, stop: str | None = None, *, reverse: bool = False, size: int = 500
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
            start = page[-1][0] + " "  # The smallest printable character.
