"""Lines of JSON that carry their own checksum, for the JSONL store and for exports."""

import json
import re
from typing import Any, Final
from zlib import crc32

from .protocol import Row
from .values import pack, unpack

_KEY: Final = re.compile("[ -~]+")
_to_json: Final = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def seal(fields: dict[str, Any]) -> bytes:
    """The checksum is of the data, not of its spelling, so spacing and line ends may change."""
    return _to_json({**fields, "checksum": crc32(pack(fields))}).encode() + b"\n"


def unseal(line: bytes | bytearray) -> dict[str, Any]:
    """Raises ValueError, with the cause as the end of a sentence that begins with "it"."""
    try:
        fields = json.loads(line.decode("utf-8-sig"))
        if isinstance(fields, dict) and fields.pop("checksum", None) == crc32(pack(fields)):
            return fields
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError("is not valid JSON") from error
    raise ValueError("does not match its checksum")


def row_line(key: str, body: bytes) -> bytes:
    """Raises ValueError unless the body is JSON data."""
    try:
        return seal({"key": key, "value": unpack(body)})
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"the row {key} is not JSON data") from error


def row_of(fields: dict[str, Any]) -> Row:
    key = fields.get("key")
    if not (isinstance(key, str) and _KEY.fullmatch(key) and "value" in fields):
        raise ValueError("is not a row")
    return key, pack(fields["value"])
