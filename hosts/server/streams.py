"""Watches as server-sent events."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeAlias

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...actors import ConversationEvent, Frame, Harness, Watch
from ..wire import HEARTBEAT, TooManyWatchers, event_parts
from .errors import status_and_body

Check: TypeAlias = Callable[[], Awaitable[None]]
"""Raises if the reader may no longer read."""

_HEADERS: Final = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store, no-transform"),
    (b"x-accel-buffering", b"no"),
]


class Streams:
    """Counts the open streams."""

    def __init__(self, harness: Harness[Any], limit: int) -> None:
        self.harness, self.limit = harness, limit
        self.open = 0

    def of_frames(self, watch: Watch[Frame], check: Check) -> "EventStream":
        return EventStream(self, watch, _frame_bytes, check)

    def of_events(self, watch: Watch[ConversationEvent], check: Check) -> "EventStream":
        return EventStream(self, watch, _event_bytes, check)


class EventStream(Response):
    """It takes the next frame only when the last is sent, so a reader that stalls holds one, and is later caught up."""

    media_type = "text/event-stream"

    def __init__(self, streams: Streams, watch: Watch[Any], encode: Callable[[Any], bytes], check: Check) -> None:
        super().__init__()
        self._streams, self._watch, self._encode, self._check = streams, watch, encode, check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._streams.open >= self._streams.limit:
            raise TooManyWatchers(
                f"The server has its limit of {self._streams.limit:,} open streams. "
                "Close some, or raise --max-watchers."
            )
        self._streams.open += 1
        try:
            async with self._watch:  # An error up to here is still an ordinary response.
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                last = b""
                try:
                    async with asyncio.TaskGroup() as group:
                        jobs = (self._pump(send), self._beat(send), _hang_up(receive))
                        parts = [group.create_task(each) for each in jobs]
                        await asyncio.wait(parts, return_when=asyncio.FIRST_COMPLETED)
                        for part in parts:
                            part.cancel()
                except ExceptionGroup as failures:
                    _, body = status_and_body(self._streams.harness, failures.exceptions[0])
                    last = f"event: error\ndata: {body}\n\n".encode()
            await send({"type": "http.response.body", "body": last})
        finally:
            self._streams.open -= 1

    async def _pump(self, send: Send) -> None:
        await _write(send, b"retry: 1000\n")
        async for item in self._watch:
            await _write(send, self._encode(item))

    async def _beat(self, send: Send) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT)
            await self._check()
            await _write(send, b":\n")


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _write(send: Send, data: bytes) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": True})


def _frame_bytes(frame: Frame) -> bytes:
    return b"event: %s\nid: %d\ndata: %s\n\n" % (b"view" if frame.ops is None else b"ops", frame.seq, frame._json)


def _event_bytes(event: ConversationEvent) -> bytes:
    name, data = event_parts(event)
    return f"event: {name}\ndata: {data}\n\n".encode()
