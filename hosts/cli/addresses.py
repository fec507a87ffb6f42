"""The store at an address that a command was given."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ...storage import Storage, opened, storage_for

if TYPE_CHECKING:
    from ...actors import Harness

_ADDRESS = 'A SQLite file, "jsonl:DIRECTORY" or "postgresql://…".'

Store = Annotated[str, typer.Argument(help=_ADDRESS, show_default=False)]
Target = Annotated[str, typer.Argument(help=f"A new or empty store. {_ADDRESS}", show_default=False)]
Partition = Annotated[int | None, typer.Option(min=0, help="The partition, of a PostgreSQL store that has several.")]


@asynccontextmanager
async def open_to_read(address: str, partition: int | None) -> AsyncIterator[Storage]:
    async with opened(_readable(address, partition)) as store:
        await _require_partition(store, partition)
        yield store


def _readable(address: str, partition: int | None) -> Storage:
    _refuse_memory(address)
    return storage_for(address, read_only=True, partition=partition or 0)


async def _require_partition(store: Storage, partition: int | None) -> None:
    found = await store.partitions() if hasattr(store, "partitions") else [0]
    if found != [0] and partition not in found:
        raise ValueError(f"The store has the partitions {found}. Take one at a time, with --partition.")
    if found == [0] and partition:
        raise ValueError("The store has only partition 0. Drop --partition.")


@asynccontextmanager
async def offline(address: str, partition: int | None, mode: Literal["edit", "read"]) -> AsyncIterator["Harness[Any]"]:
    """A harness that runs none of the store's work."""
    from ...actors.hosting import harness_to  # The commands that only copy or check a store need no kernel.

    # Reading comes first in any case, since a writer would create a store at a wrong address.
    async with harness_to("read", store := _readable(address, partition)) as harness:
        await _require_partition(store, partition)
        if mode == "read":
            yield harness
            return
    async with harness_to("edit", storage_for(address, partition=partition), partition) as harness:
        yield harness


def target_at(address: str, partition: int | None) -> Storage:
    """A partition goes to its own number in PostgreSQL, and elsewhere to a store of its own."""
    _refuse_memory(address)
    return storage_for(address, partition=partition if holds_partitions(address) else None)


def holds_partitions(address: str) -> bool:
    return hasattr(storage_for(address), "partitions")


def _refuse_memory(address: str) -> None:
    if address.strip().lower() in ("memory:", ":memory:"):
        raise ValueError("A store in memory ends with its process, so a command cannot use it. Give a lasting one.")
