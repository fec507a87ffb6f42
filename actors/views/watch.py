"""Watches: what users iterate over."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Generic, Self, TypeVar, cast

from ...storage import Json
from .events import ConversationEvent, Snapshot
from .frames import Frame
from .hub import join
from .projection import Projection

Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class Pause:
    """What a watch's source yields in place of waiting. A cancellation that reached the source would end it."""

    wait: Callable[[], Awaitable[object]]


class Watch(Generic[Item]):
    """A stream for `async for`. Inside `async with` it is attached at once, and so misses nothing that follows.

    A step that is cancelled, as by a timeout, loses nothing.
    """

    def __init__(self, items: AsyncGenerator[Item | Pause, None]) -> None:
        self._items = items
        self._ahead: list[Item] = []

    async def __aenter__(self) -> Self:
        try:
            self._ahead.append(await anext(self))
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> AsyncIterator[Item]:
        return self

    async def __anext__(self) -> Item:
        if self._ahead:
            return self._ahead.pop()
        while isinstance(item := await anext(self._items), Pause):
            await item.wait()
        return item

    async def aclose(self) -> None:
        """Stops watching and frees what the watch holds. Leaving its `async with` block does the same."""
        await self._items.aclose()


async def pausing(endless: AsyncGenerator[Item, None]) -> AsyncGenerator[Item | Pause, None]:
    """Reads in a task of its own, which a watcher's timeout does not reach."""
    async with aclosing(endless):
        while True:
            step = asyncio.ensure_future(anext(endless))
            try:
                while not step.done():
                    yield Pause(partial(asyncio.wait, [step]))
            except GeneratorExit:
                step.cancel()
                await asyncio.gather(step, return_exceptions=True)
                raise
            yield step.result()


async def view_of(projection: Projection) -> Json:
    """The view as it stands, read anew."""
    await projection.load()
    return projection.value


def frames_of(projection: Projection) -> Watch[Frame]:
    return Watch(_frames(projection))


def events_of(projection: Projection) -> Watch[ConversationEvent]:
    return Watch(_events(projection))


async def _frames(projection: Projection) -> AsyncGenerator[Frame | Pause, None]:
    channel, seen = join(projection), None
    try:
        while True:
            if (found := channel.frame_after(seen)) is None:
                yield Pause(channel.changed.wait)
            else:
                seen, frame = found
                yield frame
    finally:
        channel.leave()


async def _events(projection: Projection) -> AsyncGenerator[ConversationEvent | Pause, None]:
    async with aclosing(_frames(projection)) as frames:
        async for frame in frames:
            if isinstance(frame, Pause):
                yield frame
            elif frame.ops is None:
                yield Snapshot(frame.view)
            else:
                for event in frame._events:
                    yield cast(ConversationEvent, event)
