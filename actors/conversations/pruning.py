"""Retention: finished tasks and idle conversations go, once they are old and no unfinished work refers to them."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Final, TypeAlias

from ...storage import StorageCorrupt, keys
from ...storage.records import TaskRecord
from ...storage.transfer import Progress
from ..definitions.checks import require_number
from ..errors import InvalidInput
from ..ledger.blobs import release_blobs
from ..ledger.draft import Draft
from ..ledger.ledger import Ledger
from ..ledger.paging import indexed, pages, records
from .sweeping import Sweeper, ask_for_reclaim, entomb, family_records, live_task_ids

Age: TypeAlias = float | timedelta | None

_MENTION: Final = re.compile(r"[cest][0-9]{1,5}(?:_[1-9a-f][0-9a-f]+){1,2}")
_LONGEST_RETRY: Final = 86400


@dataclass(frozen=True, slots=True)
class Pruned:
    """How many were removed, or in a dry run would be."""

    tasks: int
    """Those removed for their own age."""
    conversations: int
    """With their subagents."""


async def prune(
    ledger: Ledger, sweeper: Sweeper, tasks: Age, conversations: Age, dry_run: bool, progress: Progress | None
) -> Pruned:
    if tasks is None and conversations is None:
        raise InvalidInput("Say what to prune, as in tasks=timedelta(days=7) or conversations=timedelta(days=90).")
    now = ledger.clock.now()
    cutoffs = _cutoff(now, "tasks", tasks), _cutoff(now, "conversations", conversations)
    pruned = await _Pruning(ledger, *cutoffs, dry_run).run(progress)
    if not dry_run:
        await ledger.commit(ask_for_reclaim)
        await sweeper.finish()
    return pruned


def _cutoff(now: float, what: str, age: Age) -> float | None:
    seconds = age.total_seconds() if isinstance(age, timedelta) else age
    require_number(f"The age of the {what} to prune, in seconds or as a timedelta,", seconds, 0, optional=True)
    return None if seconds is None else now - seconds


class _Pruning:
    def __init__(self, ledger: Ledger, tasks_before: float | None, idle_since: float | None, dry_run: bool) -> None:
        self._ledger = ledger
        self._tasks_before = tasks_before
        self._idle_since = idle_since
        self._dry_run = dry_run
        self._needed: set[str] = set()
        """The ids of the tasks and conversations that must stay."""
        self._faulted: set[str] = set()
        self._supervisors: set[str] = set()
        """They may live for good, and so keep only the children whose ids they hold."""
        self._keyed: tuple[str, set[str]] = "", set()

    async def run(self, progress: Progress | None) -> Pruned:
        stages = {keys.TASKS: self._take_tasks}
        if self._idle_since is not None:
            stages[keys.CONVERSATIONS] = self._take_conversations
        total = sum([len(page) for prefix in stages async for page in pages(self._ledger, prefix)]) if progress else 0
        await self._find_needed()
        await self._find_needed_for_retries()
        taken, done = {keys.TASKS: 0, keys.CONVERSATIONS: 0}, 0
        for prefix, take in stages.items():
            async for page in pages(self._ledger, prefix):
                taken[prefix] += await take([record for _, record in page if record is not None])
                done += len(page)
                if progress:
                    progress(done, max(done, total))
        if self._tasks_before is not None and not self._dry_run:
            await self._take_retry_ids()
        return Pruned(taken[keys.TASKS], taken[keys.CONVERSATIONS])

    async def _take_retry_ids(self) -> None:
        """A client makes one up for each message to an actor. It goes after its message, once no retry can come."""

        def change(tx: Draft, page: Sequence[tuple[str, Any]]) -> None:
            old = [(key, keys.task(row["value"])) for key, row in page if row and row["time"] < tx.now - _LONGEST_RETRY]
            tx.writes.update(dict.fromkeys(key for key, task in old if tx.get_unless_damaged(task) is None))

        async for page in pages(self._ledger, f"{keys.memos(keys.home_id(self._ledger.partition))}retry/"):
            needs = [keys.task(row["value"]) for _, row in page if row]
            await self._ledger.commit(partial(change, page=page), needs=needs, new_work=True)

    async def _find_needed(self) -> None:
        """Whatever an unfinished task names anywhere, in its state, memos or documents, it may come back to."""
        indexes = (keys.LIVE, keys.DEAD_LETTERS)
        live = [each for index in indexes async for page in indexed(self._ledger, index) for each in page]
        self._needed.update(live)
        unread = [each for each in live if keys.is_id(each, "t")]
        while unread:
            task_id = unread.pop()
            for prefix in (keys.task(task_id), keys.task_fields(task_id), keys.memos(task_id), f"revision/{task_id}/"):
                async for page in pages(self._ledger, prefix):
                    self._supervisors.update(each.id for _, each in page if getattr(each, "supervises", False))
                    for found in set(_MENTION.findall(repr([value for _, value in page]))) - self._needed:
                        self._needed.update([found] if found.count("_") == 1 else [found, keys.conversation_of(found)])
                        if keys.is_id(found, "t"):
                            unread.append(found)

    async def _find_needed_for_retries(self) -> None:
        """A faulted task that stays may be retried, and then reads again the replies that its journal names."""
        if self._tasks_before is None:
            return
        async for ids in indexed(self._ledger, keys.ended("task", "failed", "all/")):
            for task in await records(self._ledger, [keys.task(each) for each in ids]):
                if task.journal and (task.ended >= self._tasks_before or await self._is_needed(task)):
                    async for page in pages(self._ledger, f"{keys.memos(task.id)}step/"):
                        named = _MENTION.findall(repr([line for _, line in page]))
                        self._needed.update(each for each in named if each[0] == "t")

    async def _take_tasks(self, records: Sequence[Any]) -> int:
        finished = [each for each in records if each.status == "terminal"]
        if self._idle_since is not None:
            self._needed.update(each.conversation for each in finished if each.ended >= self._idle_since)
        if self._tasks_before is None:
            return 0
        unneeded = []
        for each in finished:
            if each.ended < self._tasks_before and not await self._is_needed(each):
                unneeded.append(each.id)
            elif each.outcome == "faulted":  # Its children come after it, and a retry would look for them.
                self._faulted.add(each.id)

        def change(tx: Draft, task_id: str) -> int:
            if not self._dry_run:
                release_blobs(tx, list(tx.scan(keys.holds(task_id))))
                tx.writes.update(dict.fromkeys(tx.walk([keys.task(task_id)], _rows_below)))
            return 1

        return await self._take(change, unneeded)

    async def _is_needed(self, task: TaskRecord) -> bool:
        """A task that was started with a key stays as long as its conversation, so that the key goes on finding it."""
        is_owned = task.owner in self._needed and task.owner not in self._supervisors
        if task.id in self._needed or is_owned or task.owner in self._faulted:
            return True
        if task.kind.startswith("repertory."):
            return False
        if self._keyed[0] != task.conversation:
            rows = pages(self._ledger, f"{keys.memos(task.conversation)}task/")
            self._keyed = task.conversation, {memo["value"] async for page in rows for _, memo in page if memo}
        return task.id in self._keyed[1]

    async def _take_conversations(self, records: Sequence[Any]) -> int:
        def change(tx: Draft, conversation_id: str) -> int:
            members = family_records(tx, conversation_id)
            if not all(self._is_old(each) and not each.inbox and not live_task_ids(tx, each.id) for each in members):
                return 0
            if not self._dry_run:
                entomb(tx, members)
            return len(members)

        old = [each.id for each in records if each.parent is None and not each.deleted and self._is_old(each)]
        return await self._take(change, old)

    async def _take(self, change: Callable[[Draft, str], int], ids: Sequence[str]) -> int:
        """Each has a change of its own, so that a damaged row keeps only the one that it belongs to."""

        async def take(any_id: str) -> int:
            try:
                return await self._ledger.commit(lambda tx: change(tx, any_id), new_work=True)
            except StorageCorrupt as error:
                self._ledger.report_damage(error)
                return 0

        return sum(await asyncio.gather(*map(take, ids)))

    def _is_old(self, conversation: Any) -> bool:
        last_used = conversation.updated or conversation.created
        needed = conversation.id in self._needed or keys.is_home(conversation.id)
        return not needed and bool(last_used < self._idle_since)


def _rows_below(tx: Draft, key: str) -> Sequence[str]:
    if keys.family(key) == "task":
        task_id = keys.last_part(key)
        prefixes = keys.task_fields(task_id), keys.memos(task_id), keys.documents(task_id)
        listed = task.indexes() if (task := tx.get(key)) else ()
        return [*listed, *(row for prefix in prefixes for row in tx.scan(prefix))]
    return list(tx.scan(keys.revisions_of(key))) if keys.family(key) == "document" else ()
