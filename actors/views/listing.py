"""Reads that span many rows. They go through indexes, a page at a time, and never hold the commit line."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Final

from ...storage import Json, keys
from ...storage.records import TaskRecord
from ..agent.conversations import ancestors
from ..agent.kernel import TOOL_CALL, Kernel
from ..ledger.line import Line
from ..supervision.steps import HasId
from .names import resolve
from .snapshots import ConversationInfo, TaskInfo, conversation_info, task_info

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
    line: Line, prefix: str, after: str | None = None, *, reverse: bool = False
) -> AsyncIterator[list[str]]:
    """The ids at the ends of the keys under a prefix, by the page."""
    start, stop = prefix, keys.end_of(prefix)
    position = after and prefix + after
    while True:
        if position:
            start, stop = (start, position) if reverse else (position + " ", stop)
        page = await line.scan(start, stop, _PAGE, reverse=reverse)
        if page:
            yield [keys.last_part(key) for key, _ in page]
        if len(page) < _PAGE:
            return
        position = page[-1][0]


async def _id_of(line: Line, conversation: HasId | str) -> str:
    return await line.read(lambda tx: resolve(tx, conversation))


async def _records(line: Line, wanted: Sequence[str]) -> list[Any]:
    return [each for each in await line.read(lambda tx: tx.get_many(wanted), wanted) if each is not None]


async def conversations(
    line: Line, metadata: Mapping[str, Json], parent: HasId | str | None, after: str | None, *, reverse: bool
) -> AsyncIterator[ConversationInfo]:
    prefix = keys.CONVERSATIONS
    if parent is not None:
        prefix = keys.children(await _id_of(line, parent))
    elif metadata:
        prefix = keys.tagged(*next(iter(metadata.items())))
    async for ids in indexed(line, prefix, after, reverse=reverse):
        for record in await _records(line, [keys.conversation(each) for each in ids]):
            if not record.deleted and all(item in record.metadata.items() for item in metadata.items()):
                yield conversation_info(record)


async def family(line: Line, conversation_id: str) -> list[str]:
    """A conversation and all its subagents, in the background too, each before its own."""
    found = [conversation_id]
    for each in found:
        found += [child async for ids in indexed(line, keys.children(each)) for child in ids]
    return found


async def tasks_under(line: Line, prefix: str) -> AsyncIterator[TaskRecord]:
    async for ids in indexed(line, prefix):
        for task in await _records(line, [keys.task(each) for each in ids if each[0] == "t"]):
            if task.status != "terminal":
                yield task


async def sleeping(kernel: Kernel, signal: str, below: HasId | str | None) -> AsyncIterator[TaskInfo]:
    line = kernel.line
    top = None if below is None else await _id_of(line, below)
    async for task in tasks_under(line, keys.sleepers(signal)):
        if (task.sleep or {}).get("signal") == signal and (top is None or await _is_below(line, task, top)):
            yield task_info(kernel.runtime, task)


async def _is_below(line: Line, task: TaskRecord, conversation_id: str) -> bool:
    above = await line.read(lambda tx: ancestors(tx, tx.conversation(task.conversation)))
    return conversation_id in (task.conversation, *(each.id for each in above))


async def live_tasks(line: Line, members: Iterable[str] | None) -> list[tuple[TaskRecord, str | None]]:
    """Those of these conversations, or of all, in the order of their ids. Each comes with the id of the one above."""
    prefixes = [keys.LIVE]
    if members is not None:
        prefixes = [prefix for each in members for prefix in (keys.live(each), keys.members("live", "t", each))]
    tasks = {task.id: task for prefix in prefixes async for task in tasks_under(line, prefix)}
    homes = sorted({keys.conversation(task.conversation) for task in tasks.values()})
    owners = {each.id: each.owner for each in await _records(line, homes)}
    return [(task, parent_of(task, owners.get(task.conversation))) for _, task in sorted(tasks.items())]


async def inspect_tasks(kernel: Kernel, top: HasId | str | None) -> Inspection:
    line = kernel.line
    tasks = await live_tasks(line, None if top is None else await family(line, await _id_of(line, top)))
    listed = {task.id for task, _ in tasks}
    below: defaultdict[str | None, list[TaskRecord]] = defaultdict(list)
    for task, parent in tasks:
        below[parent if parent in listed else None].append(task)
    return Inspection(_in_tree_order(kernel, below))


def _in_tree_order(kernel: Kernel, below: Mapping[str | None, list[TaskRecord]]) -> Iterator[TaskNode]:
    stack: list[tuple[TaskRecord, str | None, int]] = [(task, None, 0) for task in reversed(below[None])]
    while stack:
        task, parent, depth = stack.pop()
        info = task_info(kernel.runtime, task)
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
    if task.wait is not None:
        return f"waiting for {task.wait['left']} of its tasks ({task.wait['policy']})"
    return "awaiting other work" if task.awaiting else task.status
