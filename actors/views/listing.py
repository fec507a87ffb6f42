"""Reads that span many rows. They go through indexes, a page at a time, and never hold the Ledger."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Final, Self

from ...storage import Json, keys
from ...storage.records import ASK, MESSAGE, RELAY, RUN, SCHEDULE, TOOL_CALL, ConversationRecord, TaskRecord
from ...storage.values import EMPTY
from ..conversations.records import resolve
from ..definitions.checks import HasId, require_number
from ..engine import Engine
from ..errors import InvalidInput
from ..ledger.ledger import Ledger
from ..ledger.paging import indexed, records, rows_between
from ..system.clock import LAST_DATE
from .infos import ConversationInfo, TaskInfo, conversation_info, task_info

_CURSOR: Final = re.compile(r"\w{1,64}\.\w{1,64}", re.ASCII)
_PAST_TASKS: Final = "z."
"""Begins a cursor that sorts after every live task, and ends with a stalled conversation."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskNode:
    """One live task in the tree that `inspect()` returns, with its position and a description for people."""

    task: TaskInfo
    parent_id: str | None
    """The task above it, which for a subagent's run is the call that owns the subagent."""
    depth: int
    label: str
    activity: str
    """What it is doing, waiting for or blocked on, in words."""


class Inspection(list[TaskNode]):
    """Live tasks, each followed by those below it, and the runs that left an inbox stalled. Printing it draws them."""

    next: str | None = None
    """Of a page: the `after` of the next one, if there may be more."""

    @classmethod
    def of(cls, nodes: Iterable[TaskNode]) -> Self:
        """Nodes in any order, such as those of all pages, as a tree."""
        listed = {node.task.id: node for node in nodes}
        below: defaultdict[str | None, list[TaskNode]] = defaultdict(list)
        for _, node in sorted(listed.items(), reverse=True):
            below[node.parent_id if node.parent_id in listed else None].append(node)
        tree, stack = cls(), [replace(node, parent_id=None, depth=0) for node in below[None]]
        while stack:
            tree.append(node := stack.pop())
            stack += [replace(child, depth=node.depth + 1) for child in below.get(node.task.id, ())]
        return tree

    def __str__(self) -> str:
        lines = (f"{'  ' * node.depth}{node.label} ({node.task.id}): {node.activity}" for node in self)
        return "\n".join(lines) or "No live tasks."


async def _id_of(ledger: Ledger, conversation: HasId | str) -> str:
    return await ledger.read(lambda tx: resolve(tx, conversation))


async def conversations(
    ledger: Ledger, metadata: Mapping[str, Json], parent: HasId | str | None, after: str | None, *, reverse: bool
) -> AsyncIterator[ConversationInfo]:
    prefix = keys.CONVERSATIONS
    if parent is not None:
        prefix = keys.children(await _id_of(ledger, parent))
    elif metadata:
        prefix = keys.tagged(*next(iter(metadata.items())))
    async for ids in indexed(ledger, prefix, after and prefix + after, reverse=reverse):
        for record in await records(ledger, [keys.conversation(each) for each in ids]):
            hidden = record.deleted or keys.is_home(record.id)
            if not hidden and all(item in record.metadata.items() for item in metadata.items()):
                yield conversation_info(record)


async def family(ledger: Ledger, conversation_id: str) -> list[str]:
    """A conversation and all its subagents, in the background too, each before its own."""
    found = [conversation_id]
    for each in found:
        found += [child async for ids in indexed(ledger, keys.children(each)) for child in ids]
    return found


async def tasks_under(
    ledger: Ledger, prefix: str, after: str | None = None, metadata: Mapping[str, Json] = EMPTY
) -> AsyncIterator[TaskRecord]:
    """With `metadata`, only those whose conversation has these values. The others are never loaded."""
    async for ids in indexed(ledger, prefix, after):
        homes = {each: keys.conversation(keys.conversation_of(each)) for each in ids if keys.is_id(each, "t")}
        if metadata:
            found = await records(ledger, sorted(set(homes.values())))
            tagged = {keys.conversation(each.id) for each in found if metadata.items() <= each.metadata.items()}
            homes = {each: home for each, home in homes.items() if home in tagged}
        for task in await records(ledger, list(map(keys.task, homes))):
            if task.status != "terminal":
                yield task


async def sleeping(
    engine: Engine, signal: str, below: HasId | str | None, after: str | None, metadata: Mapping[str, Json]
) -> AsyncIterator[TaskInfo]:
    ledger, index = engine.ledger, keys.sleepers(signal)
    prefixes = [index]
    if below is not None:  # A task's id begins with its conversation's, so the index has a range for each.
        members = await family(ledger, await _id_of(ledger, below))
        prefixes = [keys.members(index.removesuffix("/"), "t", each) for each in sorted(members)]
    for prefix in prefixes:
        async for task in tasks_under(ledger, prefix, after and index + after, metadata):
            if signal in task.awaited_signals:
                yield task_info(engine, task)


async def live_tasks(
    ledger: Ledger, members: Iterable[str] | None, after: str | None = None, limit: int | None = None
) -> list[tuple[TaskRecord, str | None]]:
    """Those of these conversations, or of all, in the order of their index. Each comes with the id of the one above."""
    prefixes = [keys.LIVE]
    if members is not None:
        prefixes = sorted(prefix for each in members for prefix in (keys.live(each), keys.members("live", "t", each)))
    tasks: list[TaskRecord] = []
    async with aclosing(task for each in prefixes async for task in tasks_under(ledger, each, after)) as found:
        while len(tasks) != limit and (task := await anext(found, None)):
            tasks.append(task)
    homes = sorted({keys.conversation(task.conversation) for task in tasks})
    owners = {each.id: each.owner for each in await records(ledger, homes)}
    return [(task, parent_of(task, owners.get(task.conversation))) for task in tasks]


async def inspect_tasks(engine: Engine, top: HasId | str | None, after: str | None, limit: int | None) -> Inspection:
    require_number("limit", limit, 1, whole=True, optional=True)
    if after is not None and not (isinstance(after, str) and _CURSOR.fullmatch(after)):
        raise InvalidInput(f"after= takes the `next` of the page before, not {after!r:.80}.")
    ledger, nodes = engine.ledger, Inspection()
    members = None if top is None else await family(ledger, await _id_of(ledger, top))
    for task, parent in await live_tasks(ledger, members, after and keys.LIVE + after.replace(".", "/"), limit):
        info = task_info(engine, task)
        nodes.append(
            TaskNode(task=info, parent_id=parent, depth=0, label=label_of(task), activity=activity_of(task, info))
        )
        if len(nodes) == limit:
            nodes.next = f"{task.owner or task.conversation}.{task.id}"
            return nodes
    passed = after.removeprefix(_PAST_TASKS) if after and after.startswith(_PAST_TASKS) else ""
    async for conversation in stalled_conversations(ledger, members, passed):
        nodes.append(_stalled_node(engine, conversation))
        if len(nodes) == limit:
            nodes.next = _PAST_TASKS + conversation.id
            break
    return Inspection.of(nodes) if limit is None else nodes


async def stalled_conversations(
    ledger: Ledger, members: Iterable[str] | None = None, after: str = ""
) -> AsyncIterator[ConversationRecord]:
    """Those with inputs queued and no run. It reads one row of each inbox that has any, however long that is."""
    for prefix in [keys.INBOXES] if members is None else sorted(map(keys.inbox, members)):
        start = max(prefix, keys.end_of(keys.inbox(after))) if after else prefix
        while row := await anext(rows_between(ledger, start, keys.end_of(prefix)), None):
            conversation_id = row[0].split("/")[1]
            start = keys.end_of(keys.inbox(conversation_id))
            for each in await records(ledger, [keys.conversation(conversation_id)]):
                if each.run is None and not each.deleted and any(lane != "write" for lane in each.inbox):
                    yield each


def _stalled_node(engine: Engine, conversation: ConversationRecord) -> TaskNode:
    """It stands for the run that ended, whose record may have been pruned, and whose id format 1 did not keep."""
    stopped = conversation.stopped or {"run_id": keys.member_id("t", conversation.id, 0), "reason": "unknown"}
    run = TaskRecord(stopped["run_id"], RUN, "terminal", result=stopped["reason"], error=stopped.get("detail"))
    run.outcome = "aborted" if run.result == "aborted" else "failed"
    waiting = sum(filled for lane, (_, _, filled) in conversation.inbox.items() if lane != "write")
    activity = (
        f"ended ({run.result}), and the inbox of {conversation.name or conversation.id} is stalled with {waiting} "
        "queued. Call retry() on it, or submit again."
    )
    return TaskNode(task=task_info(engine, run), parent_id=None, depth=0, label="run", activity=activity)


def parent_of(task: TaskRecord, conversation_owner: str | None) -> str | None:
    return task.owner or (None if task.background else conversation_owner)


def label_of(task: TaskRecord) -> str:
    if task.input is None:  # As that of one which has ended is.
        return task.kind.removeprefix("repertory.")
    if task.kind == MESSAGE:
        return f"{task.input['actor']}.{task.input['handler'] or 'delete'} of {task.input['key']!r}"
    if task.kind == ASK:
        return f"ask {task.input['actor']}.{task.input['handler'] or 'delete'} of {task.input['key']!r}"
    if task.kind == RELAY:
        return f"relay to partition {task.input['partition']}"
    if task.kind == SCHEDULE:
        return f"schedule {task.input['name']}"
    return f"tool {task.input['name']}" if task.kind == TOOL_CALL else task.kind.removeprefix("repertory.")


def activity_of(task: TaskRecord, info: TaskInfo) -> str:
    if info.blocked or info.held:
        return f"blocked. {info.blocked}" if info.blocked else f"pending. {info.held}"
    if task.sleep is not None and "after" in task.sleep:
        return f"waiting for the {'messages' if task.kind == MESSAGE else 'calls'} before it"
    if task.kind == ASK and task.abort is None:
        return f"waiting for the reply from partition {task.input['partition']}"
    if task.sleep is not None:
        ends = [f"signal {each}" for each in task.awaited_signals]
        ends += [f"{'task' if each[0] == 't' else 'submission'} {each}" for each in task.awaited_work]
        if "until" in task.sleep:
            ends.append(f"{datetime.fromtimestamp(min(task.sleep['until'], LAST_DATE), UTC):%Y-%m-%d %H:%M:%S} UTC")
        return f"sleeping until {' or '.join(ends)}" + (
            f", after {task.failures} failed tries" if task.failures else ""
        )
    if task.status == "completing":
        return f"{task.outcome}, once the {task.live} that it owns have ended"
    if task.abort is not None:
        return (
            f"aborting, after the {task.live} that it owns" if task.abort == "marked" else "running its abort handler"
        )
    if task.child_wait is not None:
        return f"waiting for {task.child_wait['left']} of its tasks ({task.child_wait['policy']})"
    return "awaiting other work" if task.inline_waits else task.status
