"""Watches as server-sent events."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Final, TypeAlias
from weakref import WeakValueDictionary

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...actors import ConversationEvent, Frame, Harness, Watch
from ..wire import HEARTBEAT, TooManyWatchers, event_parts
from .errors import status_and_body
from .pieces import evened, json_pieces
from .waiting import first_of, unwanted

Check: TypeAlias = Callable[[], Awaitable[None]]
"""Raises if the reader may no longer read."""
Encode: TypeAlias = Callable[[Any], Iterable[bytes]]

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
        self.delivered: dict[str, None] = {}
        """The latest submissions whose end a front end has been given, oldest first."""
        self._sending: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def sending(self, name: str) -> asyncio.Lock:
        """Held while a front end's message is on its way into this conversation."""
        return self._sending.setdefault(name, asyncio.Lock())

    def of_frames(self, watch: Watch[Frame], check: Check) -> "EventStream":
        return EventStream(self, watch, _frame_bytes, check)

    def of_events(self, watch: Watch[ConversationEvent], check: Check) -> "EventStream":
        return EventStream(self, watch, _event_bytes, check)


class EventStream(Response):
    """It makes the next piece only when the last is sent, so a reader that stalls holds one, and is later caught up."""

    media_type = "text/event-stream"

    def __init__(self, streams: Streams, watch: Watch[Any], encode: Encode, check: Check) -> None:
        super().__init__()
        self.raw_headers = list(_HEADERS)
        self._streams, self._watch, self._encode, self._check = streams, watch, encode, check
        self._within_event = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._streams.open >= self._streams.limit:
            raise TooManyWatchers(
                f"The server has its limit of {self._streams.limit:,} open streams. "
                "Close some, or raise --max-watchers."
            )
        self._streams.open += 1
        try:
            async with self._watch:  # An error up to here is still an ordinary response.
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                last = b""
                try:
                    await first_of(self._pump(send), self._beat(send), unwanted(receive))
                except Exception as error:
                    _, body = status_and_body(self._streams.harness, error)
                    if not self._within_event:  # A reader drops an event that is cut off, and connects again.
                        last = f"event: error\ndata: {body}\n\n".encode()
            await send({"type": "http.response.body", "body": last})
        finally:
            self._streams.open -= 1

    async def _pump(self, send: Send) -> None:
        await _write(send, b"retry: 1000\n")
        async for item in self._watch:
            for piece in evened(self._encode(item)):
                if self._within_event:
                    await asyncio.sleep(0)  # Sending to a quick reader never waits.
                self._within_event = True
                await _write(send, piece)
            self._within_event = False

    async def _beat(self, send: Send) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT)
            await self._check()
            if not self._within_event:
                await _write(send, b":\n")


async def _write(send: Send, data: bytes) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": True})


def _frame_bytes(frame: Frame) -> Iterator[bytes]:
    yield b"event: %s\nid: %d\ndata: " % (b"view" if frame.ops is None else b"ops", frame.seq)
    yield from json_pieces({"seq": frame.seq, "view": frame.view}) if frame.ops is None else [frame._json]
    yield b"\n\n"


def _event_bytes(event: ConversationEvent) -> Iterator[bytes]:
    name, fields = event_parts(event)
    yield f"event: {name}\ndata: ".encode()
    yield from json_pieces(fields)
    yield b"\n\n"
