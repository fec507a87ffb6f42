"""From format 1 to today's. Back ends hand over their old rows, and only `upgrade` knows what is in them."""

import asyncio
import hashlib
import logging
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Final, NamedTuple, TypeAlias

from . import keys
from .backend import FORMAT, checksum
from .errors import StorageCorrupt, StorageError
from .protocol import Row
from .records import (
    LARGE_BYTES,
    RUN,
    ConversationRecord,
    LargeValue,
    TaskRecord,
    by_reference,
    decode,
    encode,
    map_attachments,
)
from .values import Json, pack, thaw, unpack

PAGE_ROWS: Final = 500
PAGE_BYTES: Final = 4 * 1024 * 1024
_REPORT_SECONDS: Final = 5
_GROWTH_PER_ROW: Final = 200
"""Bytes, for the new indexes and for SQLite's second copy of each key. It is generous, to be safe."""

_GONE_FROM_STATE: Final[Mapping[object, str]] = {"repertory.compaction": "halved", "repertory.run": "no_images"}
_RENAMED: Final = {
    "conversation": {"strays": "busy_subagents"},
    "task": {
        "turn": "attempt",
        "step": "checkpoints",
        "wait": "child_wait",
        "awaited": "owner_waits",
        "awaiting": "inline_waits",
    },
}

log: Final = logging.getLogger("repertory")

Stored: TypeAlias = tuple[str, bytes, int]
"""A key, a body and a checksum, as they were found."""


def upgrade(rows: Sequence[Row]) -> dict[str, bytes]:
    """The rows that take the place of some sound rows of format 1. Every back end, and the import, goes through here.

    It gets one partition's rows a page at a time, and must give the same rows whenever it gets the same page.
    """
    upgraded: dict[str, bytes] = {}
    for key, body in rows:
        upgraded |= _reshaped(key, body)
        upgraded |= _with_blobs(key, upgraded[key]) | _history_of(key, upgraded[key])
        if key.startswith(keys.CONVERSATIONS):
            upgraded |= _by_activity(key, upgraded[key])
    return upgraded


def _by_activity(key: str, body: bytes) -> dict[str, bytes]:
    """A conversation with its place in the order of activity, and the index rows for that."""
    try:
        record = decode(key, body)
        record.active = record.updated
        return {key: encode(record)} | dict.fromkeys(record.activity_indexes(), pack(True))
    except (StorageCorrupt, ValueError, TypeError, AttributeError):
        return {}


def _history_of(key: str, body: bytes) -> dict[str, bytes]:
    """Lists runs and ended tasks, and keeps what a conversation has used, whose days and models are unknown."""
    try:
        match decode(key, body) if keys.family(key) in ("task", "conversation") else None:
            case TaskRecord() as task if task.status == "terminal" or task.kind == RUN:
                return dict.fromkeys(task.indexes(), pack(True))
            case ConversationRecord() as chat if chat.usage:
                return {keys.usage("undated") + chat.id: pack({"metadata": chat.metadata, "models": {"": chat.usage}})}
    except (StorageCorrupt, ValueError, TypeError, AttributeError):  # It is no record, and goes on failing its reads.
        pass
    return {}


def _with_blobs(key: str, body: bytes) -> dict[str, bytes]:
    """Moves large images out of a row. Other pages may have the same ones, unseen, so each holder gets its own."""
    rows, holder = {key: body}, keys.last_part(key)

    def store(content: str) -> str:
        blob_id = hashlib.sha256((holder + content).encode()).hexdigest()
        rows[keys.blob(blob_id)] = encode(LargeValue(content))
        rows[keys.holders(blob_id)], rows[keys.holds(holder) + blob_id] = pack(1), pack(True)
        return blob_id

    def move_images(owner: Json, field: str) -> None:
        owner[field] = map_attachments(owner[field], lambda item: by_reference(item, store))

    if len(body) <= LARGE_BYTES or b"images" not in body:
        return rows
    try:
        match keys.family(key), record := thaw(unpack(body)):
            case "entry", {"kind": "user" | "tool_result", "data": dict()}:
                move_images(record, "data")
            case "submission", {"content": {"kind": "user", "data": dict()}}:
                move_images(record["content"], "data")
            case "task", {"kind": "repertory.tool", "result": dict()}:
                move_images(record, "result")
    except (ValueError, TypeError, AttributeError):
        return {key: body}
    return rows | {key: pack(record)} if len(rows) > 1 else rows


def _reshaped(key: str, body: bytes) -> dict[str, bytes]:
    if (names := _RENAMED.get(keys.family(key))) is None:
        return {key: body}
    try:
        record = {names.get(name, name): value for name, value in unpack(body).items()}
        if (gone := _GONE_FROM_STATE.get(record.get("kind"))) and record.get("state"):
            record["state"] = {name: value for name, value in record["state"].items() if name != gone}
        if "kind" in record and not record["kind"].startswith("repertory.") and record.get("attempt"):
            record |= {} if "outcome" in record else {"numbered_calls": True}
        mail = _mailbox_rows(record) if "signals" in record else {}
    except (ValueError, TypeError, AttributeError, KeyError):  # It is no record, and goes on failing its reads.
        return {key: body}
    return {key: pack(record), **mail}


def _mailbox_rows(task: dict[str, Json]) -> dict[str, bytes]:
    """Takes the early signals out of a task's record."""
    rows, counts, signals = {}, Counter[str](), task.pop("signals")
    task["early_signals"] = len(signals)
    for name, value in signals:
        rows[keys.memo(task["id"], "mail", f"{counts[name]} {name}")] = pack({"value": [0, value]})
        counts[name] += 1
        rows[keys.memo(task["id"], "mailbox", name)] = pack({"value": [0, counts[name]]})
    return rows


class Page(NamedTuple):
    old: Sequence[Row]
    new: Mapping[str, bytes]
    damaged: Sequence[Stored]
    """Carried over as they are, so that they go on failing the reads that reach them."""


class OldStore(NamedTuple):
    name: str
    total: int
    rows: Callable[[], AsyncIterator[Stored]]

    async def pages(self, doing: str) -> AsyncIterator[Page]:
        """All of its rows, upgraded. Progress is logged as a warning, which shows without any set-up."""
        done, reported = 0, -float("inf")
        async for found in self._in_pages():
            if time.monotonic() - reported >= _REPORT_SECONDS:
                log.warning("%s has format 1. %s: %s of %s rows.", self.name, doing, f"{done:,}", f"{self.total:,}")
                reported = time.monotonic()
            sound = {key: body for key, body, stored in found if checksum(key, body) == stored}
            old = list(sound.items())
            yield Page(old, upgrade(old), [row for row in found if row[0] not in sound])
            done += len(found)
            await asyncio.sleep(0)

    async def _in_pages(self) -> AsyncIterator[list[Stored]]:
        page: list[Stored] = []
        size = 0
        async for row in self.rows():
            page.append(row)
            size += len(row[1])
            if len(page) >= PAGE_ROWS or size >= PAGE_BYTES:
                yield page
                page, size = [], 0
        if page:
            yield page

    async def verify_copy(self, read: Callable[[Sequence[str]], Mapping[str, bytes]]) -> None:
        """`read` gives the sound rows among some keys of the copy."""
        async for page in self.pages("Verifying the migrated copy"):
            if read(list(page.new)) != page.new:
                raise StorageError(
                    f"The migrated copy of {self.name} does not read back as it was written, so the store was left as "
                    "it is. Check the disk, and open the store again."
                )


def require_space(old: OldStore, folder: Path, size: int) -> None:
    name, needed = old.name, size + old.total * _GROWTH_PER_ROW
    if (free := shutil.disk_usage(folder).free) < needed:
        raise StorageError(
            f"Migrating {name} to format {FORMAT} takes up to {needed / 1e6:,.1f} MB in {folder}, which has "
            f"{free / 1e6:,.1f} MB free. The store was left as it is. Make room, and open it again."
        )


def announce(name: str) -> None:
    log.warning("%s is migrated to format %d.", name, FORMAT)
