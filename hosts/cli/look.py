"""The commands that read a server or a store, and change nothing."""

import time
from contextlib import aclosing
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Final

import typer

from ...actors import ConversationInfo, Entry, Harness, HarnessLike, TaskNode
from ...storage import keys
from .addresses import Partition
from .sources import Source, existing, reading
from .terminal import QUIET, AsJson, complain, execute, harmless, one_line, print_json, print_table, styled, when
from .transcript import call_text, lines_of

Name = Annotated[str, typer.Argument(help="A conversation's name or id.", show_default=False)]

_FAILURES_SHOWN: Final = 5
_FAILURES_EXAMINED: Final = 1000


def register(app: typer.Typer) -> None:
    app.command("ls")(ls_command)
    app.command("show")(show_command)
    app.command("tree")(tree_command)


def ls_command(
    source: Source,
    subagents: Annotated[bool, typer.Option("--all", "-a", help="List subagents too.")] = False,
    limit: Annotated[int, typer.Option(min=0, help="The most to list. 0 lists all.")] = 100,
    as_json: AsJson = False,
    partition: Partition = None,
) -> None:
    """List conversations, newest first. The store may be in use."""

    async def work() -> None:
        found: list[ConversationInfo] = []
        async with reading(source, partition) as host:
            async for info in host.conversations(reverse=True):
                if subagents or info.parent_id is None:
                    if limit and len(found) == limit:
                        complain(f"These are the newest {limit:,}. List all with --limit 0.")
                        break
                    found.append(info)
            states = {} if as_json else await _states(host, found)
        if as_json:
            for info in found:
                print_json(info)
        elif found:
            print_table(
                ["ID", "NAME", "STATE", "TOKENS", "COST", "UPDATED"], [_row(each, states[each.id]) for each in found]
            )
        else:
            typer.echo("No conversations.")

    execute(work())


async def _states(host: HarnessLike, found: list[ConversationInfo]) -> dict[str, str]:
    states = {each.id: "idle" for each in found}
    # The history also has the failures of Repertory 1.0, which no conversation's info tells of.
    async for run in host.runs(status="failed", since=min((each.updated for each in found), default=time.time())):
        if run.retryable:
            states[run.conversation_id] = f"failed ({run.reason})"
    for info in found:
        if info.stopped and info.stopped["reason"] not in ("aborted", "reset"):
            states[info.id] = f"failed ({info.stopped['reason']})"
        elif info.run_id:
            live = await anext(host.runs(conversation=info.id), None)
            states[info.id] = "blocked" if live and live.status == "blocked" else "busy"
    return states


def _row(info: ConversationInfo, state: str) -> list[str]:
    state += f", {info.queued} queued" if info.queued else ""
    name = info.name or (f"(subagent of {info.parent_id})" if info.parent_id else "-")
    cost = f"${info.tree_usage.cost:.4f}" if info.tree_usage.cost else "-"
    updated = f"{datetime.fromtimestamp(info.updated):%Y-%m-%d %H:%M}"
    return [info.id, name, state, f"{info.tree_usage.tokens:,}", cost, updated]


def show_command(
    source: Source,
    conversation: Name,
    last: Annotated[int | None, typer.Option(min=1, help="Only this many of the newest entries.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Whole results, thinking and the system prompt.")] = False,
    as_json: AsJson = False,
    partition: Partition = None,
) -> None:
    """Print a conversation's transcript. The store may be in use."""

    def print_entry(entry: Entry) -> None:
        if as_json:
            print_json(entry)
        elif lines := lines_of(entry, full=full):
            typer.echo("\n".join(lines))

    async def work() -> None:
        async with reading(source, partition) as host:
            chat = await existing(host, conversation)
            newest: list[Entry] = []
            async with aclosing(chat.entries(reverse=last is not None)) as entries:
                async for entry in entries:
                    if last is None:
                        print_entry(entry)
                    elif len(newest) < last:
                        newest.append(entry)
                    else:
                        break
            for entry in reversed(newest):
                print_entry(entry)
            if as_json:
                return
            view = await chat.view(window=0)
        if view["streaming"]:
            typer.echo(harmless(view["streaming"]["text"]) + styled(" [unfinished]", QUIET))
        for queued in view["inbox"]:
            typer.echo(styled(f"[queued] {one_line(queued['text'])}", QUIET))

    execute(work())


def tree_command(
    source: Source,
    conversation: Annotated[str | None, typer.Argument(help="Only this one, with its subagents.")] = None,
    as_json: AsJson = False,
    partition: Partition = None,
) -> None:
    """Draw the live tasks, and what each is doing or waiting for, then the latest failures. The store may be in use."""

    async def work() -> None:
        async with reading(source, partition) as host:
            nodes = await host.inspect(conversation and (await existing(host, conversation)).id)
            if isinstance(host, Harness):
                nodes[:] = map(_without_code, nodes)
            if not as_json:
                typer.echo("\n".join(await tree_lines(host, nodes)))
            for line in await _failure_lines(host, conversation):
                typer.echo(line, err=as_json)
            for node in nodes if as_json else ():
                print_json(node)

    execute(work())


async def _failure_lines(host: HarnessLike, conversation: str | None) -> list[str]:
    """What has failed is no longer live, and an empty tree must not pass for good news."""
    lines = []
    for command, failures in (("runs", host.runs), ("tasks", host.tasks)):
        shown = examined = 0
        async for each in failures(status="failed", conversation=conversation):
            if shown == _FAILURES_SHOWN or (examined := examined + 1) > _FAILURES_EXAMINED:
                lines.append(f"There are more. `repertory {command} SOURCE --status failed` lists them.")
                break
            if each.retryable or each.reason == "failed":
                place, shown = each.conversation_name or each.conversation_id, shown + 1
                label = one_line(getattr(each, "label", "run") + (f" in {place}" if place else ""), 80)
                why = one_line(f"failed ({each.reason}) {when(each.ended)}. {each.detail or ''}", 160)
                lines.append(f"{styled(label, bold=True)}  {styled(why, 'red')}  {styled(each.id, QUIET)}")
    return lines


def _without_code(node: TaskNode) -> TaskNode:
    """A reader has none of the app's task definitions, which does not mean that the owner lacks them."""
    task = node.task
    if task.blocked is None:
        return node
    signal = (task.sleep or {}).get("signal")
    activity = task.status + (f" until signal {signal}" if signal else f" in {task.phase}" if task.phase else "")
    return replace(node, task=replace(task, blocked=None), activity=activity)


async def tree_lines(host: HarnessLike, nodes: list[TaskNode]) -> list[str]:
    last_below = {node.parent_id: node.task.id for node in nodes}
    homes = {node.task.id: node.task.conversation_id for node in nodes}
    indents: dict[str | None, str] = {}
    lines = []
    for node in nodes:
        task, branch, indent = node.task, "", indents.get(node.parent_id, "")
        indents[task.id] = indent
        if node.depth:
            branch, below = ("└─ ", "   ") if last_below[node.parent_id] == task.id else ("├─ ", "│  ")
            indents[task.id] += below
        is_call = task.kind == "repertory.tool" and task.input
        label = call_text(task.input["name"], task.input["arguments"]) if is_call else node.label
        if homes.get(node.parent_id or "") != task.conversation_id and not keys.is_home(task.conversation_id):
            chat = await host.conversation(task.conversation_id, create=False)
            label += f" in {chat.name or chat.id}"
        label, activity = styled(one_line(label, 80), bold=True), one_line(node.activity)
        lines.append(f"{indent}{branch}{label}  {activity}  {styled(task.id, QUIET)}")
    return lines or ["No live tasks."]
