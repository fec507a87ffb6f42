"""An operator's actions. Each item has a commit of its own, which looks again at whether the action still applies."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Final

from ...storage import StorageCorrupt, keys
from ...storage.records import ASK, RELAY, RUN, SCHEDULE, ConversationRecord, TaskRecord
from ..engine import Engine
from ..errors import NotFound
from ..ledger.draft import Draft
from ..ledger.paging import records
from ..views.summaries import why_no_retry
from .selections import Acted, Order, turn_of

GONE: Final = "There is no such thing. The id is wrong, or it was deleted or pruned."


async def act(engine: Engine, order: Order, ids: Sequence[str]) -> Acted:
    ledger, skipped = engine.ledger, dict.fromkeys(ids, GONE)
    tasks = await records(ledger, list(map(keys.task, ids)))
    homes = {each.id: each for each in await records(ledger, [keys.conversation(it.conversation) for it in tasks])}
    tasks = [each for each in tasks if each.conversation in homes and not homes[each.conversation].deleted]
    tasks.sort(key=partial(turn_of, order))
    obstacles = await asyncio.gather(*(_obstacle(engine, order, each, homes[each.conversation]) for each in tasks))
    skipped |= {task.id: why for task, why in zip(tasks, obstacles, strict=True) if why}
    free = [task for task, why in zip(tasks, obstacles, strict=True) if not why]

    async def commit(task: TaskRecord) -> str | None:
        change = partial(_change, engine, order, task, homes[task.conversation])
        try:
            return await ledger.commit(change, needs=[keys.task(task.id)], new_work=order.verb != "abort")
        except (NotFound, StorageCorrupt) as error:
            return str(error)

    changed = []
    for task, why in zip(free, await asyncio.gather(*map(commit, free)), strict=True):
        if why is None:
            changed.append(task.id)
            del skipped[task.id]
        else:
            skipped[task.id] = why
    return Acted(changed=changed, skipped=skipped, dry_run=order.dry_run)


async def _obstacle(engine: Engine, order: Order, task: TaskRecord, home: ConversationRecord) -> str | None:
    if (task.kind == RUN) != (order.subject == "runs"):
        its = "run" if task.kind == RUN else "task"
        return f"It is a {its}. Look for it among the {its}s."
    if order.subject == "dead_letters":
        return None if task.dead_letter else "It is no dead letter, or was resent or dropped."
    if order.verb == "retry":
        return await why_no_retry(engine.ledger, task, home)
    if task.status == "terminal" or task.abort:
        return "It has ended, or is being aborted."
    if task.kind in (RELAY, ASK):
        return "It carries messages between partitions, and those would be lost."
    return "It is a schedule. Pause it instead." if task.kind == SCHEDULE else None


def _change(engine: Engine, order: Order, seen: TaskRecord, home: ConversationRecord, tx: Draft) -> str | None:
    """Returns why it did nothing."""
    task, conversation = tx.task(seen.id), tx.conversation(home.id)
    if order.verb == "abort":
        # One that its owner's abort has just reached counts as aborted, as the dry run said.
        if task.status == "terminal":
            return None if task.outcome == "aborted" else "It has ended meanwhile."
        if not order.dry_run:
            engine.tree.abort(tx, [task.id])
        return None
    # A retried run is followed by a new one, so it is the conversation that remembers.
    receipt = order.request_id and keys.memo(home.id if task.kind == RUN else task.id, "operator", order.request_id)
    if receipt and tx.get(receipt) is not None:
        return "This request id has already set it going once."
    if _state(task, conversation) != _state(seen, home):
        return "It has changed meanwhile."
    if order.dry_run:
        return None
    if receipt:
        tx.put(receipt, {"value": task.id})
    if order.verb == "drop":
        tx.edit_task(task.id).dead_letter = False
    elif task.kind == RUN:
        engine.inbox.admit(tx, home.id, None, "follow_up")
    else:
        engine.tree.retry(tx, tx.edit_task(task.id))
    return None


def _state(task: TaskRecord, home: ConversationRecord) -> object:
    if task.kind == RUN:
        return home.run, list(home.unanswered)
    return task.status, task.attempt, task.dead_letter
