"""Turns a response body into JSON events."""

import json
from collections.abc import Iterable, Iterator
from typing import Final

# The library's public reader drops two things that real servers send: a space before `data:`, and an `error:` field.
from httpx_sse._decoders import SSEDecoder, SSELineDecoder

from ...actors import Json

DONE: Final = object()
"""Stands for `data: [DONE]`."""

_FIELDS: Final = ("data:", "event:", "id:", "retry:", ":")


def json_or_text(text: str) -> Json:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


class EventDecoder:
    """Every kind of in-stream error comes out as `{"error": ...}`, and a plain JSON body as one event."""

    def __init__(self) -> None:
        self._lines = SSELineDecoder()
        self._events = SSEDecoder()
        self._plain: list[str] = []
        self._streamed = False

    def feed(self, text: str) -> Iterator[Json]:
        return self._decode(self._lines.decode(text))

    def end(self) -> Iterator[Json]:
        yield from self._decode([*self._lines.flush(), ""])
        if self._plain and not self._streamed:
            yield json.loads("\n".join(self._plain))

    def _decode(self, lines: Iterable[str]) -> Iterator[Json]:
        for raw in lines:
            line = raw.lstrip(" \ufeff")
            if line.startswith("error:"):
                yield {"error": json_or_text(line.removeprefix("error:"))}
            elif line and not line.startswith(_FIELDS):
                self._plain.append(line)
            elif (event := self._events.decode(line)) and (data := event.data.strip()):
                self._streamed = True
                if event.event == "error":
                    body = json_or_text(data)
                    yield body if isinstance(body, dict) and body.get("error") else {"error": body}
                elif data == "[DONE]":
                    yield DONE
                elif event.event != "ping":
                    yield json.loads(data)
