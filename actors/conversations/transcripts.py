"""Reading transcripts across forks, and the cache of model contexts that outlives the actors."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Final

from ...storage import Entry, StorageCorrupt, keys
from ...storage.records import ATTACHMENTS, decode
from ..ledger.cache import Cache
from ..ledger.feed import Publication
from ..ledger.ledger import Ledger
from ..system.pacing import Pacer
from .attachments import has_blobs, load_attachments
from .context import ModelContext
from .events import ConversationCreated, ConversationDeleted
from .records import lineage

LEFT_OUT: Final = "[The images and files of this message are left out, since one is damaged in the store.]"

_PAGE_ROWS: Final = 200
_PAGE_BYTES: Final = 1024 * 1024
_BYTES_PER_TURN: Final = 512 * 1024
"""Whoever gets a context builds a request from it at once, so this bounds how long a burst of runs holds the loop."""
_REQUEST_BYTES: Final = 2048
"""What any request is taken to cost, besides its context."""
_SHORT_BYTES: Final = 16 * 1024
_LOADS_AT_ONCE: Final = 2
"""A context's size is known only once it is loaded. Unless it is short, its load keeps a place for the whole turn."""
_LONG_BYTES: Final = 256 * 1024
"""From this size on, loading and encoding a context costs more than all the rest of a request."""
_IDLE_SECONDS: Final = 300


async def entry_ranges(ledger: Ledger, conversation_id: str) -> list[tuple[str, str]]:
    """The key ranges that make up a transcript as it now stands, newest first."""
    stretches = await ledger.read(lambda tx: list(lineage(tx, tx.conversation(conversation_id))))
    return [(keys.members("entry", "e", author), keys.just_after(keys.entry(last))) for author, last in stretches]


async def read_entries(
    ledger: Ledger,
    conversation_id: str,
    *,
    after: str | None = None,
    before: str | None = None,
    reverse: bool = False,
    expected: int = 1,
) -> AsyncGenerator[Entry, None]:
    """Pages start at `expected` rows and grow, so a caller who stops early pays for little more than it took."""
    ranges, rows = await entry_ranges(ledger, conversation_id), expected
    for start, stop in ranges if reverse else reversed(ranges):
        start = max(start, keys.just_after(keys.entry(after))) if after else start
        stop = min(stop, keys.entry(before)) if before else stop
        while start < stop:
            page = await ledger.scan(start, stop, rows, reverse=reverse)
            for key, body in page:
                yield decode(key, body)
            if len(page) < rows:
                break
            start, stop = (start, page[-1][0]) if reverse else (keys.just_after(page[-1][0]), stop)
            rows = max(1, min(4 * rows, _PAGE_ROWS, _PAGE_BYTES * rows // sum(len(body) for _, body in page)))


async def with_attachments(ledger: Ledger, entry: Entry) -> Entry:
    """The entry as a model is to see it. A damaged blob must not fail every later request."""
    if not has_blobs(entry):
        return entry
    try:
        return replace(entry, data=await load_attachments(ledger, entry.data))
    except StorageCorrupt as error:
        ledger.report_damage(error)
        rest = {name: value for name, value in entry.data.items() if name not in ATTACHMENTS}
        return replace(entry, text=f"{entry.text}\n{LEFT_OUT}".lstrip(), data=rest)


async def back_to_cut(newest_first: AsyncGenerator[Entry, None]) -> list[Entry]:
    """As many of these as a model sees, which a reset or a summary ends."""
    entries: list[Entry] = []
    summarized = ""
    async with aclosing(newest_first):
        async for entry in newest_first:
            if entry.id <= summarized:
                break
            entries.append(entry)
            if entry.kind == "reset":
                break
            if entry.kind == "compaction":
                summarized = max(summarized, entry.data["through"])
    return entries


def _just_before(entry_id: str) -> str:
    return entry_id[:-1] + chr(ord(entry_id[-1]) - 1)


class ContextCache:
    """The newest contexts. A long one that had to be loaded is likely to be needed again, and a few dozen of those
    would push each other out. So they have a larger room of their own, for as long as they are in use."""

    def __init__(self, ledger: Ledger, newest_bytes: int, long_bytes: int) -> None:
        self._ledger = ledger
        self._newest: Cache[ModelContext] = Cache(newest_bytes)
        self._long: Cache[ModelContext] = Cache(long_bytes)
        self._idle: set[str] = set()
        """The long ones that have not grown since the last look."""
        self._next_look: asyncio.TimerHandle | None = None
        self._arrived_while_loading: dict[str, dict[object, list[Entry]]] = {}
        self._pacer = Pacer(_BYTES_PER_TURN)
        self._loads = asyncio.Semaphore(_LOADS_AT_ONCE)
        ledger.feed.subscribe(self._follow)

    async def get(self, conversation_id: str) -> ModelContext:
        """The context as committed. It goes on changing, so take what you need of it before the next `await`."""
        cached = self._held(conversation_id)
        await self._pacer.admit(_REQUEST_BYTES + (0 if cached is None else cached.size))
        while (context := self._held(conversation_id)) is None or context.behind:
            await self._catch_up(conversation_id, context or ModelContext())
        return context

    async def _catch_up(self, conversation_id: str, context: ModelContext) -> None:
        loads, token = self._arrived_while_loading.setdefault(conversation_id, {}), object()
        arrived = loads[token] = []
        try:
            async with self._loads:
                for entry in reversed(await self._since_last_cut(conversation_id, context.last)):
                    context.add(await with_attachments(self._ledger, entry))
                if context.size > _SHORT_BYTES:
                    await asyncio.sleep(0)
        finally:
            del loads[token]
            if not loads:
                del self._arrived_while_loading[conversation_id]
        context.behind = False
        for entry in arrived:
            context.follow(entry)
        self._drop(conversation_id)
        self._keep(conversation_id, context, loaded=True)

    async def _since_last_cut(self, conversation_id: str, seen: str) -> list[Entry]:
        """The entries after `seen`, newest first, and no further back than the model sees."""
        record = await self._ledger.read(lambda tx: tx.conversation(conversation_id))
        # Where the cut lies is known, unless a fork has inherited it.
        after = max(seen, _just_before(record.floor) if record.floor else "")
        expected = 1 if record.fork and not after else _PAGE_ROWS
        return await back_to_cut(
            read_entries(self._ledger, conversation_id, after=after, reverse=True, expected=expected)
        )

    def _follow(self, commit: Publication) -> None:
        for event in commit.events:
            if type(event) is Entry:
                conversation_id = event.conversation_id
                if (context := self._held(conversation_id)) is not None:
                    context.follow(event)
                    self._keep(conversation_id, context)
                if conversation_id in self._arrived_while_loading:
                    for arrived in self._arrived_while_loading[conversation_id].values():
                        arrived.append(event)
            elif type(event) is ConversationCreated and event.forked_at is None:
                self._keep(event.conversation_id, ModelContext())
            elif type(event) is ConversationDeleted:
                self._drop(event.conversation_id)

    def _held(self, conversation_id: str) -> ModelContext | None:
        return self._newest.get(conversation_id) or self._long.get(conversation_id)

    def _keep(self, conversation_id: str, context: ModelContext, *, loaded: bool = False) -> None:
        cache = self._newest
        if conversation_id in self._long or (loaded and context.size >= _LONG_BYTES):
            cache = self._long
            self._idle.discard(conversation_id)
            self._next_look = self._next_look or self._ledger.loop.call_later(_IDLE_SECONDS, self._drop_idle)
        cache.put(conversation_id, context, context.size)
        cache.trim()

    def _drop(self, conversation_id: str) -> None:
        self._newest.discard(conversation_id)
        self._long.discard(conversation_id)

    def _drop_idle(self) -> None:
        for conversation_id in self._idle:
            self._long.discard(conversation_id)
        self._idle = set(self._long)
        self._next_look = self._ledger.loop.call_later(_IDLE_SECONDS, self._drop_idle) if self._idle else None

    async def close(self) -> None:
        if self._next_look:
            self._next_look.cancel()
