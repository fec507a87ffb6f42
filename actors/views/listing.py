"""Reads that span many rows. They go through indexes, a page at a time, and never hold the commit line."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Final

from ...storage import Json, keys
from ...storage.records import TaskRecord
from ..conversations.records import ancestors, resolve
from ..conversations.states import TOOL_CALL
from ..definitions.checks import HasId
from ..engine import Engine
from ..ledger.ledger import Ledger
from .infos import ConversationInfo, TaskInfo, conversation_info, task_info

_PAGE: Final = 200
_LAST_DATE: Final = 253_402_300_799


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskNode:
    task: TaskInfo
    parent_id: str | None
    """The task above it, which for a subagent's run is the call that owns the subagent."""
    depth: int
    label: str
    activity: str
    """What it is doing, waiting for or blocked on, in words."""


class Inspection(list[TaskNode]):
    """Live tasks, each followed by those below it. Printing it draws the tree."""

    def __str__(self) -> str:
        lines = (f"{'  ' * node.depth}{node.label} ({node.task.id}): {node.activity}" for node in self)
        return "\n".join(lines) or "No live tasks."


async def indexed(
    ledger: Ledger, prefix: str, after: str | None = None, *, reverse: bool = False
) -> AsyncIterator[list[str]]:
    """The ids at the ends of the keys under a prefix, by the page."""
    start, stop = prefix, keys.end_of(prefix)
    position = after and prefix + after
    while True:
        if position:
            start, stop = (start, position) if reverse else (position + " ", stop)
        page = await ledger.scan(start, stop, _PAGE, reverse=reverse)
        if page:
            yield [keys.last_part(key) for key, _ in page]
        if len(page) < _PAGE:
            return
        position = page[-1][0]


async def _id_of(ledger: Ledger, conversation: HasId | str) -> str:
    return await ledger.read(lambda tx: resolve(tx, conversation))


async def _records(ledger: Ledger, wanted: Sequence[str]) -> list[Any]:
    return [each for each in await ledger.read(lambda tx: tx.get_many(wanted), wanted) if each is not None]


async def conversations(
    ledger: Ledger, metadata: Mapping[str, Json], parent: HasId | str | None, after: str | None, *, reverse: bool
) -> AsyncIterator[ConversationInfo]:
    prefix = keys.CONVERSATIONS
    if parent is not None:
        prefix = keys.children(await _id_of(ledger, parent))
    elif metadata:
        prefix = keys.tagged(*next(iter(metadata.items())))
    async for ids in indexed(ledger, prefix, after, reverse=reverse):
        for record in await _records(ledger, [keys.conversation(each) for each in ids]):
            if not record.deleted and all(item in record.metadata.items() for item in metadata.items()):
                yield conversation_info(record)


async def family(ledger: Ledger, conversation_id: str) -> list[str]:
    """A conversation and all its subagents, in the background too, each before its own."""
    found = [conversation_id]
    for each in found:
        found += [child async for ids in indexed(ledger, keys.children(each)) for child in ids]
    return found


async def tasks_under(ledger: Ledger, prefix: str) -> AsyncIterator[TaskRecord]:
    async for ids in indexed(ledger, prefix):
        for task in await _records(ledger, [keys.task(each) for each in ids if each[0] == "t"]):
            if task.status != "terminal":
                yield task


async def sleeping(engine: Engine, signal: str, below: HasId | str | None) -> AsyncIterator[TaskInfo]:
    ledger = engine.ledger
    top = None if below is None else await _id_of(ledger, below)
    async for task in tasks_under(ledger, keys.sleepers(signal)):
        if (task.sleep or {}).get("signal") == signal and (top is None or await _is_below(ledger, task, top)):
            yield task_info(engine, task)


async def _is_below(ledger: Ledger, task: TaskRecord, conversation_id: str) -> bool:
    above = await ledger.read(lambda tx: ancestors(tx, tx.conversation(task.conversation)))
    return conversation_id in (task.conversation, *(each.id for each in above))


async def live_tasks(ledger: Ledger, members: Iterable[str] | None) -> list[tuple[TaskRecord, str | None]]:
    """Those of these conversations, or of all, in the order of their ids. Each comes with the id of the one above."""
    prefixes = [keys.LIVE]
    if members is not None:
        prefixes = [prefix for each in members for prefix in (keys.live(each), keys.members("live", "t", each))]
    tasks = {task.id: task for prefix in prefixes async for task in tasks_under(ledger, prefix)}
    homes = sorted({keys.conversation(task.conversation) for task in tasks.values()})
    owners = {each.id: each.owner for each in await _records(ledger, homes)}
    return [(task, parent_of(task, owners.get(task.conversation))) for _, task in sorted(tasks.items())]


async def inspect_tasks(engine: Engine, top: HasId | str | None) -> Inspection:
    ledger = engine.ledger
    tasks = await live_tasks(ledger, None if top is None else await family(ledger, await _id_of(ledger, top)))
    listed = {task.id for task, _ in tasks}
    below: defaultdict[str | None, list[TaskRecord]] = defaultdict(list)
    for task, parent in tasks:
        below[parent if parent in listed else None].append(task)
    return Inspection(_in_tree_order(engine, below))


def _in_tree_order(engine: Engine, below: Mapping[str | None, list[TaskRecord]]) -> Iterator[TaskNode]:
    stack: list[tuple[TaskRecord, str | None, int]] = [(task, None, 0) for task in reversed(below[None])]
    while stack:
        task, parent, depth = stack.pop()
        info = task_info(engine, task)
        yield TaskNode(task=info, parent_id=parent, depth=depth, label=label_of(task), activity=activity_of(task, info))
        stack.extend((child, task.id, depth + 1) for child in reversed(below.get(task.id, ())))


def parent_of(task: TaskRecord, conversation_owner: str | None) -> str | None:
    return task.owner or (None if task.background else conversation_owner)


def label_of(task: TaskRecord) -> str:
    return f"tool {task.input['name']}" if task.kind == TOOL_CALL else task.kind.removeprefix("repertory.")


def activity_of(task: TaskRecord, info: TaskInfo) -> str:
    if info.blocked or info.held:
        return f"blocked. {info.blocked}" if info.blocked else f"pending. {info.held}"
    if task.sleep is not None and "after" in task.sleep:
        return "waiting for the calls before it"
    if task.sleep is not None:
        ends = [f"{what} {task.sleep[what]}" for what in ("signal", "submission") if what in task.sleep]
        if "until" in task.sleep:
            ends.append(f"{datetime.fromtimestamp(min(task.sleep['until'], _LAST_DATE), UTC):%Y-%m-%d %H:%M:%S} UTC")
        return f"sleeping until {' or '.join(ends)}"
    if task.status == "completing":
        return f"{task.outcome}, once the {task.live} that it owns have ended"
    if task.abort is not None:
        return (
            f"aborting, after the {task.live} that it owns" if task.abort == "marked" else "running its abort handler"
        )
    if task.child_wait is not None:
        return f"waiting for {task.child_wait['left']} of its tasks ({task.child_wait['policy']})"
    return "awaiting other work" if task.inline_waits else task.status
