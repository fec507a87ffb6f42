"""Receives a response's body, within limits of time and size."""

import asyncio
from collections.abc import Iterable
from typing import Final

import httpx

from ...actors import Json
from .events import DONE, EventParser, json_or_text
from .failures import Rejection
from .reader import Reader, too_large

MAX_STREAM_BYTES: Final = 256 * 2**20
"""A token takes some hundreds of bytes on the wire."""
MAX_EVENT_BYTES: Final = 24 * 2**20
MAX_ERROR_BYTES: Final = 64 * 2**10
THINKING_PATIENCE: Final = 12
"""Behind keep-alives, a model may think for this many times `stall_timeout`."""
_LINGER: Final = 0.25
"""How long to wait, after a reply's last event, for the end of the body that lets its connection be reused."""


async def rejection_in(response: httpx.Response) -> Rejection:
    body = b""
    async for chunk in response.aiter_bytes():
        if len(body := body + chunk[:MAX_ERROR_BYTES]) >= MAX_ERROR_BYTES:
            break
    text = body[:MAX_ERROR_BYTES].decode(errors="replace")
    return Rejection(json_or_text(text), response.status_code, response.headers)


class Reception:
    """Feeds a stream to its reader, and moves the deadline on for as long as the stream is alive."""

    def __init__(self, reader: Reader, stall_timeout: float) -> None:
        self._reader, self._stall_timeout = reader, stall_timeout
        self._clock = asyncio.get_running_loop().time
        self._progress, self._progress_at = 0, self._clock()
        self.deadline = asyncio.timeout(stall_timeout)

    async def read(self, response: httpx.Response) -> None:
        parser, received = EventParser(), 0
        async for chunk in response.aiter_bytes():
            if (received := received + len(chunk)) > MAX_STREAM_BYTES:
                raise too_large(f"The stream has more than {MAX_STREAM_BYTES >> 20} MiB")
            if parser.unread + len(chunk) > MAX_EVENT_BYTES:
                raise too_large(f"One event of the stream has more than {MAX_EVENT_BYTES >> 20} MiB")
            self._take(parser.feed(chunk))
        self._take(parser.finish())

    def _take(self, events: Iterable[Json]) -> None:
        if self._reader.ended:
            return
        for event in events:
            _feed(self._reader, event)
            if self._reader.ended:
                self.deadline.reschedule(self._clock() + _LINGER)
                return
        self._extend_deadline()

    def stalled(self) -> str:
        thought = self._clock() - self._progress_at >= self._stall_timeout * THINKING_PATIENCE
        if thought and not self._reader.mid_text:
            return f"The server sent only keep-alives for {THINKING_PATIENCE} times stall_timeout."
        return f"The reply made no progress for {self._stall_timeout:g} s (stall_timeout)."

    def _extend_deadline(self) -> None:
        now, reader = self._clock(), self._reader
        if reader.progress > self._progress:
            self._progress, self._progress_at = reader.progress, now
        patience = 1 if reader.mid_text or reader.complete else THINKING_PATIENCE
        wanted = min(now + self._stall_timeout, self._progress_at + self._stall_timeout * patience)
        if wanted > (self.deadline.when() or 0):
            # With a little slack, the timer need not be replaced for every token.
            self.deadline.reschedule(wanted + self._stall_timeout * 0.02)


def _feed(reader: Reader, event: Json) -> None:
    if event is DONE:
        reader.ended = True
        reader.complete = reader.complete or (reader.closed_by_done and reader.progress > 0)
    elif isinstance(event, list) or (event and event.get("error") and event.get("object") != "response"):
        raise Rejection(event)
    elif event:
        reader.feed(event)
