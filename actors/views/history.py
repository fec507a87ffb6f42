"""The listings of runs and tasks: live work from the index of that, and then what has ended, newest first."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import replace
from typing import Any, Final

from ...storage import keys
from ...storage.records import RUN, TaskRecord
from ..conversations.records import resolve
from ..engine import Engine
from ..ledger.ledger import Ledger
from ..ledger.paging import records, rows_between
from .filters import ENDED, LIVE, Filter
from .summaries import cursor_of, newest_tasks, summaries

_FIRST_BATCH: Final = 4
_LARGEST_BATCH: Final = 128


async def list_work(engine: Engine, wanted: Filter) -> AsyncGenerator[Any, None]:
    """Work that ends while this is read may be listed twice, but is never missed."""
    statuses = LIVE if wanted.status == "live" else (*LIVE, *ENDED) if wanted.status is None else (wanted.status,)
    async for batch in _batches(_candidates(engine.ledger, wanted, statuses)):
        cursors: dict[str, str] = {}
        for cursor in batch:
            cursors.setdefault(cursor.rpartition(".")[2], cursor)
        tasks = await records(engine.ledger, list(map(keys.task, cursors)))
        for each in await summaries(engine, [task for task in tasks if _may_fit(task, wanted)], wanted.metadata):
            when = each.started if each.ended is None else each.ended
            if each.status in statuses and wanted.admits(when, each.metadata, reason=each.reason):
                # If it has just ended, going on from its new place would pass over all the work in between.
                yield each if each.cursor == cursors[each.id] else replace(each, cursor=cursors[each.id])


def _may_fit(task: TaskRecord, wanted: Filter) -> bool:
    if (task.kind == RUN) != (wanted.subject == "runs") or wanted.kind not in (None, task.kind):
        return False
    # Calls and messages that are live are shown to those who look for them, or for whatever is stuck.
    return task.is_listed or (task.status != "terminal" and (wanted.kind is not None or wanted.status == "blocked"))


async def _candidates(ledger: Ledger, wanted: Filter, statuses: Sequence[str]) -> AsyncIterator[str]:
    """The cursor of each, which ends in its id."""
    after, name = wanted.after, wanted.conversation
    if name is not None:
        conversation_id = await ledger.read(lambda tx: resolve(tx, name))
        async for task in newest_tasks(ledger, conversation_id, after):
            if _may_fit(task, wanted):
                yield cursor_of(task)
        return
    if after is None or after.startswith("z."):
        if set(statuses) & set(LIVE) and wanted.reason is None:
            async for cursor in _live(ledger, wanted):
                yield cursor
        after = None
    sources = [_ended(ledger, prefix, wanted, after) for prefix in _indexes(wanted, statuses)]
    heads = {source: place for source in sources if (place := await anext(source, None))}
    while heads:
        source = max(heads, key=heads.__getitem__)
        yield heads.pop(source).replace("/", ".")
        if place := await anext(source, None):
            heads[source] = place


async def _live(ledger: Ledger, wanted: Filter) -> AsyncIterator[str]:
    prefix = keys.RUNS if wanted.subject == "runs" else keys.LIVE
    stop = keys.end_of(prefix)
    if wanted.after is not None:
        stop = min(stop, prefix + wanted.after.removeprefix("z.").replace(".", "/"))
    async for key, _ in rows_between(ledger, prefix, stop, reverse=True):
        if keys.is_id(keys.last_part(key), "t"):
            yield "z." + key.removeprefix(prefix).replace("/", ".")


def _indexes(wanted: Filter, statuses: Sequence[str]) -> list[str]:
    """The narrowest that together hold all the matches. The records are checked against the rest of the filter."""
    facets = ["all/"]
    if wanted.metadata:
        facets = [keys.tagged(*next(iter(wanted.metadata.items()))), "untagged/"]
    elif wanted.reason is not None:
        facets = [keys.reason(wanted.reason)]
    ended = [each for each in statuses if each in ENDED and not (each == "done" and wanted.reason)]
    return [
        keys.ended("run" if wanted.subject == "runs" else "task", each, facet) for each in ended for facet in facets
    ]


async def _ended(ledger: Ledger, prefix: str, wanted: Filter, after: str | None) -> AsyncIterator[str]:
    start = prefix + keys.millisecond(wanted.since or 0)
    stop = keys.end_of(prefix if wanted.until is None else prefix + keys.millisecond(wanted.until))
    if after is not None:
        stop = min(stop, prefix + after.replace(".", "/"))
    async for key, _ in rows_between(ledger, start, stop, reverse=True):
        yield key.removeprefix(prefix)


async def _batches(cursors: AsyncIterator[str]) -> AsyncIterator[list[str]]:
    """They grow, so a caller who stops early pays for little more than it took."""
    batch: list[str] = []
    size = _FIRST_BATCH
    async for each in cursors:
        batch.append(each)
        if len(batch) == size:
            yield batch
            batch, size = [], min(2 * size, _LARGEST_BATCH)
    if batch:
        yield batch
