"""A run or a task as the history shows it: where it stands, why, and whether it can be run again."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, Final

from ...storage import Json, keys
from ...storage.records import COMPACTION, MESSAGE, RUN, SCHEDULE, TOOL_CALL, ConversationRecord, TaskRecord
from ...storage.values import EMPTY, freeze
from ..definitions.model import Usage
from ..engine import Engine
from ..ledger.ledger import Ledger
from ..ledger.paging import records, rows_between
from ..tasks.tree import tags_of
from .filters import Status, has_metadata
from .infos import task_info
from .listing import activity_of, label_of, tasks_under

_GONE_ON: Final = "It was retried, or its conversation has gone on since."


@dataclass(frozen=True, slots=True, kw_only=True)
class _Summary:
    id: str
    conversation_name: str | None
    parent_id: str | None
    """In a subagent, the conversation above it."""
    status: Status
    reason: str | None
    """A code for why it failed or was aborted."""
    detail: str | None
    """The same in words, or what it is waiting for."""
    started: float | None
    """None if Repertory 1.0 started it."""
    ended: float | None
    usage: Usage
    """Of its own requests. Subagents and summaries have theirs."""
    metadata: Mapping[str, Json]
    """Its own, over its conversation's."""
    retryable: bool
    """Whether a retry would now set it going."""
    cursor: str
    """Its place in listings, for `after=`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RunInfo(_Summary):
    """One run: the work from an input to its answer, or to the reason why there is none."""

    conversation_id: str


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskSummary(_Summary):
    """One task in the history. `harness.task(id)` has its input and result."""

    conversation_id: str | None
    """None for the work of actors and schedules."""
    kind: str
    label: str


def cursor_of(task: TaskRecord) -> str:
    """From the highest down, these give live work, and then the rest by its end. They compare across partitions."""
    if task.status == "terminal":
        return f"{keys.millisecond(task.ended or 0)}.{task.id}"
    return f"z.{keys.millisecond(task.started or 0) if task.kind == RUN else task.owner or task.conversation}.{task.id}"


async def summaries(engine: Engine, tasks: Sequence[TaskRecord], metadata: Mapping[str, Json] = EMPTY) -> list[Any]:
    """A `RunInfo` or a `TaskSummary` for each that has this metadata, but for those of deleted conversations."""
    wanted = list({keys.conversation(task.conversation) for task in tasks})
    homes = {each.id: each for each in await records(engine.ledger, wanted) if not each.deleted}
    found = [(task, homes[task.conversation]) for task in tasks if task.conversation in homes]
    return await asyncio.gather(*(_summary(engine, *each) for each in found if has_metadata(_tags(*each), metadata)))


def _tags(task: TaskRecord, home: ConversationRecord) -> Mapping[str, Json]:
    return tags_of(home, task) if task.tags is None else task.tags


async def _summary(engine: Engine, task: TaskRecord, home: ConversationRecord) -> RunInfo | TaskSummary:
    status, detail = await standing(engine, task)
    usage: Mapping[str, Any] = task.usage
    shared: dict[str, Any] = {
        "id": task.id,
        "conversation_name": home.name,
        "parent_id": home.parent,
        "status": status,
        "reason": task.reason,
        "detail": detail,
        "started": task.started,
        "ended": task.ended,
        "usage": Usage(**usage),
        "metadata": freeze(_tags(task, home)),
        "retryable": await why_no_retry(engine.ledger, task, home) is None,
        "cursor": cursor_of(task),
    }
    if task.kind == RUN:
        return RunInfo(conversation_id=home.id, **shared)
    conversation_id = None if keys.is_home(home.id) else home.id
    return TaskSummary(conversation_id=conversation_id, kind=task.kind, label=label_of(task), **shared)


async def standing(engine: Engine, task: TaskRecord) -> tuple[Status, str | None]:
    """Its status, and the same in words. One that waits for its own tasks stands as they do."""
    if task.status == "terminal":
        return task.ending, task.error
    info = task_info(engine, task)
    if engine.config.mode != "run":  # A reader lacks the app's code, which does not mean that the owner does.
        info = replace(info, blocked=None)
    if (damage := engine.damage.get(task.conversation)) is not None or info.blocked:
        return "blocked", info.blocked or str(damage)
    if task.sleep is not None or info.held:
        return "waiting", activity_of(task, info)
    if task.status != "waiting":
        return "running", None
    below = [(each, await standing(engine, each)) async for each in tasks_under(engine.ledger, keys.live(task.id))]
    for status in ("blocked", "running", "waiting"):
        for child, (its_status, detail) in below:
            if its_status == status:
                return its_status, f"{label_of(child)}: {detail or status}"
    return "running", None


async def why_no_retry(ledger: Ledger, task: TaskRecord, home: ConversationRecord) -> str | None:
    if task.status != "terminal":
        return "It has not ended."
    if task.outcome == "completed":
        return "It is done."
    if task.kind == RUN:
        return await _why_run_stays(ledger, task, home)
    if task.kind in (TOOL_CALL, COMPACTION, SCHEDULE):
        return "It is part of other work, and is not retried by itself."
    if task.outcome != "faulted" or not task.attempt:
        return "Only a task that faulted keeps the state that a retry needs."
    if task.kind == MESSAGE:
        return None if task.dead_letter else "It was dropped, or whoever asked was told of the failure."
    owners = await records(ledger, [keys.task(task.owner)] if task.owner else [])
    if task.owner and not any(each.outcome == "faulted" and not each.supervises for each in owners):
        return "The task that owns it has gone on without it."
    return None


async def _why_run_stays(ledger: Ledger, run: TaskRecord, home: ConversationRecord) -> str | None:
    if home.owner is not None:
        return "It is a subagent's, whose caller was told of the failure. If the caller failed too, retry that."
    if home.run is not None or run.reason == "reset":
        return _GONE_ON
    if run.started is None:  # Format 1 did not note which run stopped a conversation.
        async with aclosing(task async for task in newest_tasks(ledger, home.id) if task.kind == RUN) as runs:
            return None if (await anext(runs, run)).id == run.id else _GONE_ON
    if home.stopped is None or home.stopped["run_id"] != run.id:
        return _GONE_ON
    inputs = await records(ledger, [keys.submission(each) for each in home.unanswered])
    return None if inputs and all(each.lane != "write" for each in inputs) else _GONE_ON


async def newest_tasks(
    ledger: Ledger, conversation_id: str, before: str | None = None
) -> AsyncGenerator[TaskRecord, None]:
    """Straight from the store, and so without their large fields."""
    prefix = keys.members("task", "t", conversation_id)
    stop = keys.end_of(prefix) if before is None else prefix + keys.number_of(before)
    async for _, task in rows_between(ledger, prefix, stop, reverse=True):
        if task is not None:
            yield task
