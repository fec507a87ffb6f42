"""Watches: what users iterate over."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Generic, Self, TypeVar, cast

from ...storage import Json
from .events import ConversationEvent, Snapshot
from .frames import Frame
from .hub import join
from .projection import Projection

Item = TypeVar("Item")


class Watch(Generic[Item]):
    """A stream for `async for`. Inside `async with` it is attached at once, and so misses nothing that follows."""

    def __init__(self, items: AsyncGenerator[Item, None]) -> None:
        self._items = items
        self._ahead: list[Item] = []

    async def __aenter__(self) -> Self:
        self._ahead.append(await anext(self))
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> AsyncIterator[Item]:
        return self

    async def __anext__(self) -> Item:
        return self._ahead.pop() if self._ahead else await anext(self._items)

    async def aclose(self) -> None:
        await self._items.aclose()


async def view_of(projection: Projection) -> Json:
    """The view as it stands, read anew."""
    await projection.load()
    return projection.value


def frames_of(projection: Projection) -> Watch[Frame]:
    return Watch(_frames(projection))


def events_of(projection: Projection) -> Watch[ConversationEvent]:
    return Watch(_events(projection))


async def _frames(projection: Projection) -> AsyncGenerator[Frame, None]:
    channel, seen = join(projection), None
    try:
        while True:
            seen, frame = await channel.frame_after(seen)
            yield frame
    finally:
        channel.leave()


async def _events(projection: Projection) -> AsyncGenerator[ConversationEvent, None]:
    async with aclosing(_frames(projection)) as frames:
        async for frame in frames:
            for event in [Snapshot(frame.view)] if frame.ops is None else frame.events:
                yield cast(ConversationEvent, event)
