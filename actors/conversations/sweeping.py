"""Clearing away the rows of deleted conversations, in short commits that a restart takes up again.

A deleted conversation's record is a tombstone. While it has forks, it stays, with the entries and the document history
that they reach. Rows go in an order that leaves the store sound after every commit.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from functools import partial
from typing import Any, Final

from msgspec.structs import replace

from ...storage import Json, Reclaims, StorageCorrupt, keys
from ...storage.records import ConversationRecord, DocumentRecord, decode
from ..ledger.blobs import release_blobs
from ..ledger.draft import Draft
from ..ledger.feed import Publication, log
from ..ledger.ledger import Ledger
from .events import ConversationDeleted
from .forgetting import forget_metadata

ROWS_PER_COMMIT: Final = 200

_NO_COMMIT: Final = -1


def ask_for_reclaim(tx: Draft) -> None:
    """Once all is swept, the back end is to give up the space, and with it the last traces."""
    tx.put(keys.RECLAIM, tx.seq)
    tx.topics.append(keys.SWEEPS)


def ask_for_sweep(tx: Draft, conversation_id: str, wish: Json = True) -> None:
    tx.put(keys.SWEEPS + conversation_id, wish)
    tx.topics.append(keys.SWEEPS)


class Sweeper:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._latest: asyncio.Task[Exception | None] | None = None
        self._queued = False
        self._stuck: dict[str, StorageCorrupt] = {}
        """The conversations that a damaged row keeps from being swept. The next opening tries them again."""
        self._reclaim_tried: int | None = _NO_COMMIT
        """One that failed is tried again at the next opening. Until then, it must not fail each deletion."""
        ledger.feed.listeners[keys.SWEEPS] = self._follow

    def start(self) -> asyncio.Task[Exception | None]:
        """A pass that begins after now. Passes run one at a time."""
        if self._latest is None or not self._queued:
            self._queued = True
            self._latest = self._ledger.loop.create_task(self._pass(self._latest), context=contextvars.Context())
        return self._latest

    async def finish(self, conversations: Iterable[str] = ()) -> None:
        """Returns once all that was asked for is done. The work goes on if the caller is cancelled.

        Damage is raised if it leaves rows of one of `conversations`, and otherwise only reported.
        """
        error = await asyncio.shield(self.start())
        if error := error or next(filter(None, map(self._stuck.get, conversations)), None):
            raise error

    async def close(self) -> None:
        """The Ledger has ended, so a pass stops at its next step."""
        if self._latest is not None:
            await asyncio.wait([self._latest])

    def _follow(self, commit: Publication) -> None:
        self.start()

    async def _pass(self, before: asyncio.Task[Exception | None] | None) -> Exception | None:
        if before is not None:
            await asyncio.wait([before])
        self._queued = False
        try:
            # Taken first, since a reclaim counts only for what was deleted before it was asked for.
            asked = await self._page(keys.RECLAIM, keys.end_of(keys.RECLAIM))
            while conversation_id := await self._next():
                try:
                    await self._sweep(conversation_id)
                except StorageCorrupt as damage:
                    self._stuck[conversation_id] = damage
                    self._ledger.report_damage(damage)
            if asked:
                await self._reclaim(asked[0][1])
        except Exception as error:
            if self._ledger.error is None:
                log.exception("Deleted rows were not cleared away. The next deletion or opening tries again")
            return error
        return None

    async def _next(self) -> str | None:
        """The youngest go first, and so each fork before its source."""
        stop = keys.end_of(keys.SWEEPS)
        while rows := await self._page(keys.SWEEPS, stop, 1, reverse=True):
            if (conversation_id := keys.last_part(stop := rows[0][0])) not in self._stuck:
                return conversation_id
        return None

    async def _reclaim(self, asked_in: int | None) -> None:
        if asked_in == self._reclaim_tried:
            return
        self._reclaim_tried = asked_in
        if isinstance(self._ledger.storage, Reclaims):
            await self._ledger.storage.reclaim()
        await self._commit(partial(_note_reclaimed, asked_in=asked_in))

    async def _sweep(self, conversation_id: str) -> None:
        def members(family: str, kind: keys.IdKind) -> str:
            return keys.members(family, kind, conversation_id)

        wish = await self._ledger.read(lambda tx: tx.get_unless_damaged(keys.SWEEPS + conversation_id))
        if isinstance(wish, dict):
            await forget_metadata(self._ledger, conversation_id, wish["forget"])
        await self._release_all(members("hold", "s"))
        async for page in self._pages(members("submission", "s")):
            ids = [each.request_id for _, each in page if each is not None and each.request_id is not None]
            await self._delete([key for key, _ in page] + [keys.request(conversation_id, each) for each in ids])
        await self._delete_all(keys.requests(conversation_id))  # Those of damaged submissions.
        await self._delete_all(members("memo", "t"))
        await self._delete_all(keys.memos(conversation_id))
        await self._cut_documents(members("document", "t"), _NO_COMMIT)
        await self._release_all(members("hold", "t"))
        await self._delete_tasks(members("task", "t"))
        await self._delete_all(members("field", "t"))
        reach = await self._reach(conversation_id)
        seq = await self._ledger.read(lambda tx: tx.entry(reach).seq) if reach else _NO_COMMIT
        await self._cut_documents(keys.documents(conversation_id), seq)
        await self._release_all(members("hold", "e"), after=reach and keys.end_of(keys.holds(reach)))
        await self._delete_all(members("entry", "e"), after=reach and keys.entry(reach))
        await self._commit(partial(_conclude, conversation_id=conversation_id, reached=bool(reach)))

    async def _reach(self, conversation_id: str) -> str:
        """Its newest entry that a fork shows, or ""."""
        reach = ""
        async for page in self._pages(keys.forks(conversation_id)):
            wanted = [keys.conversation(keys.last_part(key)) for key, _ in page]
            forks = await self._ledger.read(partial(Draft.get_many, wanted=wanted), wanted)
            reach = max(reach, *(each.fork for each in forks))
        return reach

    async def _cut_documents(self, prefix: str, seq: int) -> None:
        """Leaves only the history up to commit `seq`."""
        async for page in self._pages(prefix):
            for key, document in page:
                await self._cut_document(key, document, seq if document and document.history else _NO_COMMIT)

    async def _cut_document(self, key: str, document: DocumentRecord | None, seq: int) -> None:
        prefix = keys.revisions_of(key)
        while True:
            page = await self._page(prefix, keys.end_of(prefix), reverse=True)
            gone = [row for row, revision in page[: ROWS_PER_COMMIT - 1] if revision is None or revision.seq > seq]
            left = [(row, revision) for row, revision in page if row not in gone]
            if left and not gone:
                return
            writes: dict[str, Any] = dict.fromkeys(gone)
            if left and document is not None and (newest := left[0][1]) is not None:
                number = keys.from_ordinal(keys.last_part(left[0][0]))
                writes[key] = replace(document, base=newest.base, last=number, version=newest.version)
            elif not page or (not left and page[0][1] is not None):
                await self._delete([*gone, key])
                return
            await self._commit(partial(_write, writes=writes))

    async def _delete_tasks(self, prefix: str) -> None:
        async for page in self._pages(prefix):
            doomed = [row for key, task in page for row in (key, *(task.indexes() if task else ()))]
            if page[0][1] is None:  # It is damaged, and cannot say where the history lists it.
                task_id = keys.last_part(page[0][0])
                listed = self._pages(keys.ENDED)
                doomed += [key async for rows in listed for key, _ in rows if keys.last_part(key) == task_id]
            await self._delete(doomed)

    async def _delete_all(self, prefix: str, after: str = "") -> None:
        async for page in self._pages(prefix, after):
            await self._delete(key for key, _ in page)

    async def _release_all(self, prefix: str, after: str = "") -> None:
        async for page in self._pages(prefix, after):
            await self._commit(partial(release_blobs, holds=[key for key, _ in page]))

    async def _pages(self, prefix: str, after: str = "") -> AsyncIterator[Sequence[tuple[str, Any]]]:
        start, stop = keys.just_after(after) if after else prefix, keys.end_of(prefix)
        while page := await self._page(start, stop):
            yield page
            start = keys.just_after(page[-1][0])

    async def _page(
        self, start: str, stop: str, limit: int = ROWS_PER_COMMIT, *, reverse: bool = False
    ) -> Sequence[tuple[str, Any]]:
        """The next rows. A damaged one comes alone, with None for its value, so that it too can be deleted."""
        try:
            rows = await self._ledger.scan(start, stop, limit, reverse=reverse)
            return [(key, decode(key, body)) for key, body in rows]
        except StorageCorrupt as error:
            if error.key is None or not start <= error.key < stop:
                raise
            sound = [] if reverse else await self._page(start, error.key)
            return sound or [(error.key, None)]

    async def _delete(self, doomed: Iterable[str]) -> None:
        await self._commit(partial(_write, writes=dict.fromkeys(doomed)))

    async def _commit(self, change: Callable[[Draft], None]) -> None:
        await self._ledger.commit(change, new_work=True)


def _write(tx: Draft, writes: dict[str, Any]) -> None:
    tx.writes.update(writes)


def _note_reclaimed(tx: Draft, asked_in: int | None) -> None:
    if tx.get_unless_damaged(keys.RECLAIM) == asked_in:
        tx.delete(keys.RECLAIM)


def _conclude(tx: Draft, conversation_id: str, reached: bool) -> None:
    tx.delete(keys.SWEEPS + conversation_id)
    if reached:
        return
    tombstone = tx.get(keys.conversation(conversation_id))
    tx.delete(keys.conversation(conversation_id))
    if tombstone.fork is not None:
        source = keys.conversation_of(tombstone.fork)
        tx.delete(keys.forks(source) + conversation_id)
        if tx.get(keys.conversation(source)).deleted:
            ask_for_sweep(tx, source, tx.get_unless_damaged(keys.SWEEPS + source) or True)


def family_records(tx: Draft, conversation_id: str, *, with_forks: bool = False) -> list[ConversationRecord]:
    """A conversation and its subagents, with or without the forks of all these. Deleted ones are left out."""

    def below(tx: Draft, each: str) -> Sequence[str]:
        if tx.get(keys.conversation(each)) is None:
            return ()
        prefixes = [keys.children(each), keys.forks(each)] if with_forks else [keys.children(each)]
        return [keys.last_part(key) for prefix in prefixes for key in tx.scan(prefix)]

    found = tx.get_many([keys.conversation(each) for each in tx.walk([conversation_id], below)])
    return [each for each in found if each is not None and not each.deleted]


def live_task_ids(tx: Draft, conversation_id: str) -> list[str]:
    """All of a conversation's unfinished tasks, in the background too."""
    rows = list(tx.scan(keys.live(conversation_id)))
    if rows:
        rows += tx.scan(keys.members("live", "t", conversation_id))
    return [each for each in map(keys.last_part, rows) if keys.is_id(each, "t")]


def entomb(tx: Draft, conversations: Sequence[ConversationRecord], *, forget: bool = False) -> None:
    """Takes idle conversations from users. A tombstone remembers only what it was forked from.

    With `forget`, the sums of usage lose the metadata that only these had.
    """
    for record in conversations:
        tombstone = ConversationRecord(record.id, record.created, fork=record.fork, deleted=True)
        for key in record.indexes():
            if key not in tombstone.indexes():
                tx.delete(key)
        if record.name is not None:
            tx.delete(keys.name(record.name))
        tx.put(keys.conversation(record.id), tombstone)
        tx.events.append(ConversationDeleted(record.id))
        ask_for_sweep(tx, record.id, {"forget": record.metadata} if forget else True)
