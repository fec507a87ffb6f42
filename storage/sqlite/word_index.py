"""SQLite's index of the words in entries. Searches build it, so a store that is never searched has none."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Final

from ..backend import checksum
from ..protocol import Range
from ..records import decode
from ..search import ENTRIES, words_of
from .rows import Statement

# The text is split and folded before FTS5 sees it, so the index and a scan cannot disagree on what a word is.
CREATE: Final[Sequence[Statement]] = [
    ("CREATE TABLE IF NOT EXISTS indexed_entries (id INTEGER PRIMARY KEY, key TEXT UNIQUE, checksum INTEGER)", ()),
    # To overwrite an entry's words when it is deleted, FTS5 must keep a list of them.
    ("CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5(text, detail=none, columnsize=0, tokenize=ascii)", ()),
    ("INSERT INTO words (words, rank) VALUES ('secure-delete', 1)", ()),
]
PURGE: Final = "INSERT INTO words (words) VALUES ('optimize')"

_ENTRIES_PER_STEP: Final = 200
_NOT_INDEXED: Final = """
SELECT rows.key FROM json_each(?) AS span
CROSS JOIN rows ON rows.key >= span.value ->> 0 AND rows.key < span.value ->> 1
WHERE NOT EXISTS (SELECT 1 FROM indexed_entries AS known WHERE known.key = rows.key AND known.checksum = rows.checksum)
"""
# The join leaves out an entry that was deleted since it was read.
_ADD_KEYS: Final = """
INSERT INTO indexed_entries (key, checksum)
SELECT rows.key, checksum FROM json_each(?) AS new CROSS JOIN rows ON rows.key = new.key AND checksum = new.value ->> 0
"""
_ADD_WORDS: Final = """
INSERT INTO words (rowid, text)
SELECT known.id, new.value ->> 1 FROM json_each(?) AS new CROSS JOIN indexed_entries AS known ON known.key = new.key
"""
_AMONG: Final = "FROM indexed_entries WHERE key IN (SELECT value FROM json_each(?))"
_FIND: Final = """
SELECT known.key FROM json_each(?) AS span
CROSS JOIN indexed_entries AS known ON known.key >= span.value ->> 0 AND known.key < span.value ->> 1
WHERE +known.id IN (SELECT rowid FROM words(?)) ORDER BY span.key, known.key
"""


def forget(keys: Sequence[str]) -> list[Statement]:
    """Takes the entries among these keys out of the index."""
    if not (entries := [key for key in keys if key.startswith(ENTRIES)]):
        return []
    bindings = [json.dumps(entries)]
    return [(f"DELETE FROM words WHERE rowid IN (SELECT id {_AMONG})", bindings), (f"DELETE {_AMONG}", bindings)]


def find(words: Sequence[str], ranges: Sequence[Range]) -> Statement:
    return _FIND, [json.dumps(list(ranges)), " ".join(f'"{word}"' for word in words)]


async def catch_up(
    ranges: Sequence[Range],
    query: Callable[[str, Sequence[Any]], list[Any]],
    get: Callable[[Sequence[str]], Awaitable[Sequence[bytes | None]]],
    write: Callable[[Sequence[Statement]], Awaitable[None]],
) -> None:
    """Indexes the ranges' new entries in short steps, with commits going on between them."""
    new = [key for (key,) in await asyncio.to_thread(query, _NOT_INDEXED, [json.dumps(list(ranges))])]
    for start in range(0, len(new), _ENTRIES_PER_STEP):
        keys = new[start : start + _ENTRIES_PER_STEP]
        bindings = [await asyncio.to_thread(_describe, keys, await get(keys))]
        await write([*forget(keys), (_ADD_KEYS, bindings), (_ADD_WORDS, bindings)])


def _describe(keys: Sequence[str], bodies: Sequence[bytes | None]) -> str:
    return json.dumps(
        {
            key: [checksum(key, body), " ".join(sorted(set(words_of(decode(key, body).text))))]
            for key, body in zip(keys, bodies, strict=True)
            if body is not None
        }
    )
