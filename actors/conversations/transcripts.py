"""Reading transcripts across forks, and the cache of model contexts that outlives the actors."""

from collections.abc import AsyncGenerator
from typing import Final

from ...storage import Entry, keys
from ...storage.records import decode
from ..ledger.cache import Cache
from ..ledger.feed import Publication
from ..ledger.ledger import Ledger
from .context import ModelContext
from .events import ConversationCreated, ConversationDeleted
from .records import lineage

_PAGE: Final = 200


async def entry_ranges(ledger: Ledger, conversation_id: str) -> list[tuple[str, str]]:
    """The key ranges that make up a transcript as it now stands, newest first."""
    stretches = await ledger.read(lambda tx: list(lineage(tx, tx.conversation(conversation_id))))
    return [(keys.members("entry", "e", author), keys.entry(last) + " ") for author, last in stretches]


async def read_entries(
    ledger: Ledger, conversation_id: str, *, after: str | None = None, before: str | None = None, reverse: bool = False
) -> AsyncGenerator[Entry, None]:
    ranges = await entry_ranges(ledger, conversation_id)
    for start, stop in ranges if reverse else reversed(ranges):
        start = max(start, keys.entry(after) + " ") if after else start
        stop = min(stop, keys.entry(before)) if before else stop
        while start < stop:
            page = await ledger.scan(start, stop, _PAGE, reverse=reverse)
            for key, body in page:
                yield decode(key, body)
            if len(page) < _PAGE:
                break
            start, stop = (start, page[-1][0]) if reverse else (page[-1][0] + " ", stop)


class ContextCache:
    def __init__(self, ledger: Ledger, cache_bytes: int) -> None:
        self._ledger = ledger
        self._cache: Cache[ModelContext] = Cache(cache_bytes)
        self._arrived_while_loading: dict[str, dict[object, list[Entry]]] = {}
        ledger.feed.subscribe(self._follow)

    async def get(self, conversation_id: str) -> ModelContext:
        """The context as committed. It goes on changing, so take what you need of it before the next `await`."""
        if conversation_id in self._cache:
            return self._cache[conversation_id]
        context, token = ModelContext(), object()
        loads = self._arrived_while_loading.setdefault(conversation_id, {})
        arrived = loads[token] = []
        try:
            entries = await self._since_last_cut(conversation_id)
        finally:
            del loads[token]
            if not loads:
                del self._arrived_while_loading[conversation_id]
        for entry in (*reversed(entries), *arrived):
            context.add(entry)
        self._keep(conversation_id, context)
        return context

    async def _since_last_cut(self, conversation_id: str) -> list[Entry]:
        """Newest first, and no further back than the model sees."""
        entries: list[Entry] = []
        summarized = ""
        for start, stop in await entry_ranges(self._ledger, conversation_id):
            while start < stop:
                page = await self._ledger.scan(start, stop, _PAGE, reverse=True)
                for key, body in page:
                    entry: Entry = decode(key, body)
                    if entry.id <= summarized:
                        return entries
                    entries.append(entry)
                    if entry.kind == "reset":
                        return entries
                    if entry.kind == "compaction":
                        summarized = max(summarized, entry.data["through"])
                stop = page[-1][0] if len(page) == _PAGE else start
        return entries

    def _follow(self, commit: Publication) -> None:
        for event in commit.events:
            if type(event) is Entry:
                conversation_id = event.conversation_id
                if conversation_id in self._cache:
                    context = self._cache[conversation_id]
                    context.add(event)
                    self._keep(conversation_id, context)
                if conversation_id in self._arrived_while_loading:
                    for arrived in self._arrived_while_loading[conversation_id].values():
                        arrived.append(event)
            elif type(event) is ConversationCreated and event.forked_at is None:
                self._keep(event.conversation_id, ModelContext())
            elif type(event) is ConversationDeleted:
                self._cache.discard(event.conversation_id)

    def _keep(self, conversation_id: str, context: ModelContext) -> None:
        self._cache.put(conversation_id, context, context.size)
        self._cache.trim()
