"""A request's body as bytes. A history is encoded once, a message at a time, and each request joins the pieces."""

import json
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any, Final, TypeAlias

import pybase64

from ...actors import File, Image, Json, ToolSpec
from ...storage import clean_text

_GAP: Final = secrets.token_hex(16)
"""Holds the place of a piece while the JSON around it is written. It never leaves the process."""
_QUOTED_GAP: Final = f'"{_GAP}"'.encode()
_CHUNK_BYTES: Final = 3 * 2**16
"""A multiple of three, so that the chunks of a file add up to its base64."""


@dataclass(frozen=True, slots=True)
class Base64:
    """Stands in a body for the string that is `prefix` and then the attachment in base64."""

    attachment: Image | File
    prefix: str = ""

    def __len__(self) -> int:
        return len(json.dumps(self.prefix)) + (len(self.attachment.data) + 2) // 3 * 4

    def __iter__(self) -> Iterator[bytes]:
        data = memoryview(self.attachment.data)
        yield json.dumps(self.prefix)[:-1].encode()
        for start in range(0, len(data), _CHUNK_BYTES):
            yield pybase64.b64encode(data[start : start + _CHUNK_BYTES])
        yield b'"'


_Piece: TypeAlias = bytes | Base64
"""JSON text, or an attachment, which becomes base64 only while it is sent."""


def data_url(attachment: Image | File) -> Base64:
    return Base64(attachment, f"data:{attachment.media_type};base64,")


class Encoded(Mapping[str, Json]):
    """A JSON object together with its bytes. One that stands in another is not encoded again."""

    __slots__ = ("_fields", "pieces")

    def __init__(self, fields: Mapping[str, Json]) -> None:
        self._fields = fields
        self.pieces: tuple[_Piece, ...] = _pieces(fields)

    def __getitem__(self, name: str) -> Json:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


@dataclass(frozen=True, slots=True)
class _Items:
    """Stands in an array for several of its items."""

    text: bytes


def tool_list(tools: Sequence[ToolSpec], wire_form: Callable[[ToolSpec], Json]) -> list[Json]:
    """An array of at least one tool. The last stands alone, so that it can be marked for caching."""
    return list(tools[0].form(_tool_list, wire_form, *tools))


def _tool_list(first: ToolSpec, wire_form: Callable[[ToolSpec], Json], *tools: ToolSpec) -> list[Json]:
    *most, last = (tool.form(_encoded, wire_form) for tool in tools)
    return [_Items(b",".join(each.pieces[0] for each in most)), last] if most else [last]


def _encoded(tool: ToolSpec, wire_form: Callable[[ToolSpec], Json]) -> Json:
    return Encoded(wire_form(tool))


class Body:
    """Can be sent again, and holds no copy of what it sends."""

    def __init__(self, fields: Mapping[str, Json]) -> None:
        self._pieces = _pieces(fields)
        self.length = sum(map(len, self._pieces))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        runs: Iterator[tuple[type, Iterator[Any]]] = groupby(self._pieces, type)
        for kind, run in runs:
            for chunk in [b"".join(run)] if kind is bytes else chain.from_iterable(run):
                yield chunk


def _pieces(fields: Mapping[str, Json]) -> tuple[_Piece, ...]:
    gaps: list[tuple[_Piece, ...]] = []

    def leave_gap(value: object) -> str:
        if type(value) is Encoded:
            gaps.append(value.pieces)
        elif isinstance(value, _Items):
            gaps.append((value.text,))
        elif isinstance(value, Base64):
            gaps.append((value,))
        else:
            raise TypeError(f"A request holds a {type(value).__name__}, which is not JSON data.")
        return _GAP

    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"), default=leave_gap)
    try:
        written = text.encode()
    except UnicodeEncodeError:
        written = clean_text(text).encode()
    if not gaps:
        return (written,)
    first, *rest = written.split(_QUOTED_GAP)
    pieces: list[_Piece] = [first]
    for gap, after in zip(gaps, rest, strict=True):
        pieces += gap
        pieces.append(after)
    return tuple(pieces)
