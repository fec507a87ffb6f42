"""The store at an address that a command was given."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import typer

from ...storage import Storage, opened, storage_for

_ADDRESS = 'A SQLite file, "jsonl:DIRECTORY" or "postgresql://…".'

Store = Annotated[str, typer.Argument(help=_ADDRESS, show_default=False)]
Target = Annotated[str, typer.Argument(help=f"A new or empty store. {_ADDRESS}", show_default=False)]
Partition = Annotated[int | None, typer.Option(min=0, help="The partition, of a PostgreSQL store that has several.")]


@asynccontextmanager
async def open_to_read(address: str, partition: int | None) -> AsyncIterator[Storage]:
    _refuse_memory(address)
    async with opened(storage_for(address, read_only=True, partition=partition or 0)) as store:
        found = await store.partitions() if hasattr(store, "partitions") else [0]
        if found != [0] and partition not in found:
            raise ValueError(f"The store has the partitions {found}. Take one at a time, with --partition.")
        if found == [0] and partition:
            raise ValueError("The store has only partition 0. Drop --partition.")
        yield store


def target_at(address: str, partition: int | None) -> Storage:
    """A partition goes to its own number in PostgreSQL, and elsewhere to a store of its own."""
    _refuse_memory(address)
    return storage_for(address, partition=partition if holds_partitions(address) else None)


def holds_partitions(address: str) -> bool:
    return hasattr(storage_for(address), "partitions")


def _refuse_memory(address: str) -> None:
    if address.strip().lower() in ("memory:", ":memory:"):
        raise ValueError("A store in memory ends with its process, so a command cannot use it. Give a lasting one.")
