"""Turns a response body into JSON events."""

import json
from collections.abc import Iterator
from typing import Final

from pydantic_core import from_json

from ...actors import Json

DONE: Final = object()
"""Stands for `data: [DONE]`."""

_IGNORED_FIELDS: Final = (b"id:", b"retry:", b":")
_PADDING: Final = " \ufeff".encode()


def json_or_text(text: str) -> Json:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


class EventParser:
    """Reads server-sent events, with what real servers send and the standard drops: a space before `data:`, an `error:`
    field, a last event without its blank line, and a body that is no stream, which comes as one event.

    A keep-alive comes out as None, and every kind of in-stream error as `{"error": ...}`.
    """

    def __init__(self) -> None:
        self.unread = 0
        """The bytes that it holds of an event that has not ended."""
        self._unfinished: list[bytes] = []
        self._after_return = False
        self._name = b""
        self._data = bytearray()
        self._plain: bytearray | None = bytearray()
        """The lines so far, until one shows that this is a stream."""

    def feed(self, chunk: bytes) -> Iterator[Json]:
        self.unread += len(chunk)
        if self._after_return:  # A chunk may end between the two halves of a line's end.
            chunk = chunk.removeprefix(b"\n")
        self._after_return = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        unfinished = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        if lines and self._unfinished:
            lines[0], self._unfinished = b"".join([*self._unfinished, lines[0]]), []
        if unfinished:
            self._unfinished.append(unfinished)
        for line in lines:
            line = line.lstrip(_PADDING)
            if line.startswith(b"data:"):
                self._data += line[5:] + b"\n"
                self._plain = None
            elif not line:
                if self._data or self._name:
                    yield self._take()
            elif line.startswith(b"event:"):
                self._name = line[6:].strip()
            elif line.startswith(b"error:"):
                yield self._take()
                yield _payload(b"error", line[6:])
            elif self._plain is not None and not line.startswith(_IGNORED_FIELDS):
                self._plain += line + b"\n"

    def finish(self) -> Iterator[Json]:
        yield from self.feed(b"\r\n\r\n")
        if self._plain:
            yield _payload(b"", self._plain)

    def _take(self) -> Json:
        name, data = self._name, self._data
        self._name, self._data = b"", bytearray()
        if self._plain is None:
            self.unread = 0
        return _payload(name, data)


def _payload(name: bytes, data: bytes | bytearray) -> Json:
    if not (data := data.strip()) or name == b"ping":
        return None
    if name == b"error":
        body = json_or_text(data.decode(errors="replace"))
        return body if isinstance(body, dict) and body.get("error") else {"error": body}
    if data == b"[DONE]":
        return DONE
    try:
        return from_json(data)
    except ValueError:  # The fast parser refuses half a character, and servers do cut text there.
        return json.loads(data.decode(errors="replace"))
