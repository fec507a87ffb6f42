"""Turns a response body into JSON events."""

import json
from collections.abc import AsyncIterator
from typing import Final

import httpx
from httpx_sse import EventSource, ServerSentEvent

from ...actors import Json

DONE: Final = object()
"""Stands for `data: [DONE]`."""

_FIELDS: Final = (b"data:", b"event:", b"id:", b"retry:", b":", b"\r", b"\n")
_PADDING: Final = " \ufeff".encode()


def json_or_text(text: str) -> Json:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def events_of(chunks: AsyncIterator[bytes]) -> AsyncIterator[ServerSentEvent]:
    """A plain JSON body comes as one event."""
    standard = _standard_stream(chunks)
    return EventSource(httpx.Response(200, headers={"content-type": "text/event-stream"}, content=standard)).aiter_sse()


def payload(event: ServerSentEvent) -> Json:
    """None for a keep-alive. Every kind of in-stream error comes out as `{"error": ...}`."""
    if not (data := event.data.strip()) or event.event == "ping":
        return None
    if event.event == "error":
        body = json_or_text(data)
        return body if isinstance(body, dict) and body.get("error") else {"error": body}
    return DONE if data == "[DONE]" else json.loads(data)


async def _standard_stream(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Mends what real servers send and the SSE standard drops: a space before `data:`, an `error:` field, a last event
    without its blank line, and a body that is no stream."""
    unfinished: list[bytes] = []
    plain: list[bytes] = []
    streamed = False

    def mended(line: bytes) -> bytes:
        nonlocal streamed
        line = line.lstrip(_PADDING)
        if line.startswith(b"error:"):
            line = b"\r\nevent: error\ndata:%b\n\n" % line.removeprefix(b"error:")
        elif not line.startswith(_FIELDS):
            plain.append(b"data:" + line)
        streamed = streamed or line.startswith(b"data:")
        return line

    async for chunk in chunks:
        if end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1:
            lines = b"".join([*unfinished, chunk[:end]]).splitlines(keepends=True)
            unfinished.clear()
            yield b"".join(map(mended, lines))
        unfinished.append(chunk[end:])
    yield mended(b"".join(unfinished)) + b"\r\n\r\n"
    if not streamed:
        yield b"".join(plain) + b"\r\n\r\n"
