"""JSON that is written as it is sent, so that a reader who stalls holds one piece of it."""

import json
from collections.abc import Iterable, Iterator
from typing import Final

from ...actors import Json
from ...storage.values import takes_more_than

PIECE: Final = 64 * 1024

_dumps: Final = json.JSONEncoder(separators=(",", ":")).encode


def json_pieces(value: Json) -> Iterator[bytes]:
    if not takes_more_than(value, PIECE):
        yield _dumps(value).encode()
    elif isinstance(value, str):
        yield b'"'
        for start in range(0, len(value), PIECE):
            yield _dumps(value[start : start + PIECE])[1:-1].encode()
        yield b'"'
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield b"%s%s:" % (b"," if index else b"{", _dumps(key).encode())
            yield from json_pieces(item)
        yield b"}"
    else:
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from json_pieces(item)
        yield b"]"


def evened(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, with small pieces joined and large ones cut."""
    held = bytearray()
    for piece in pieces:
        for start in range(0, len(piece), PIECE):
            held += piece[start : start + PIECE]
            if len(held) >= PIECE:
                yield bytes(held)
                held.clear()
    if held:
        yield bytes(held)
