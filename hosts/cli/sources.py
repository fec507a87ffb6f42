"""What a command works on: a server, an app's harness, or a bare store."""

import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any, Final

import typer

from ...actors import ConversationLike, Harness, HarnessLike, InvalidInput, NotFound, RepertoryError, StorageLocked
from ..client import Client
from .addresses import offline
from .serve import load

Source = Annotated[
    str,
    typer.Argument(help='A server\'s URL, a SQLite file, "jsonl:DIRECTORY" or "postgresql://…".', show_default=False),
]

_PATIENCE: Final = 2.0


def is_url(source: str) -> bool:
    return source.strip().lower().startswith(("http://", "https://"))


def harness_in(target: str) -> Harness[Any]:
    try:
        found = load(target)
    except RepertoryError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
        raise InvalidInput(f"Importing {target} failed. Mend this: {type(error).__name__}: {error}{place}") from error
    harness = getattr(found, "harness", found)  # A `Server` has one.
    if not isinstance(harness, Harness):
        raise InvalidInput(f"{target} is a {type(found).__name__}. Name a Harness.")
    return harness


@asynccontextmanager
async def connected(url: str) -> AsyncIterator[Client]:
    """A client that rides out a restart, once a first call has shown that the address and the token are right."""
    async with Client(url, patience=_PATIENCE) as probe:
        await anext(probe.conversations(), None)
    async with Client(url) as client:
        yield client


@asynccontextmanager
async def reading(source: str, partition: int | None) -> AsyncIterator[HarnessLike]:
    """A server, or one state of a store. It takes no lock, writes nothing and runs nothing."""
    if is_url(source):
        async with Client(source, patience=_PATIENCE) as client:
            yield client
        return
    async with offline(source, partition, "read") as harness:
        yield harness


@asynccontextmanager
async def changing(source: str, partition: int | None) -> AsyncIterator[Client | Harness[Any]]:
    """A server, or a store that nothing has open. What is set going there goes on when the store is next opened."""
    if is_url(source):
        async with connected(source) as client:
            yield client
        return
    try:
        async with offline(source, partition, "edit") as harness:
            yield harness
    except StorageLocked:
        raise InvalidInput(
            "The store is in use, and only its owner can change it. Give its server's URL in place of the store."
        ) from None


async def existing(host: HarnessLike, name: str) -> ConversationLike:
    try:
        return await host.conversation(name, create=False)
    except NotFound as error:
        raise NotFound(f"{error} `repertory ls` lists those that there are.") from None
