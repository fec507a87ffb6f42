"""The commands that read a server or a store, and change nothing."""

from contextlib import aclosing
from dataclasses import replace
from datetime import datetime
from typing import Annotated

import typer

from ...actors import ConversationInfo, Entry, Harness, HarnessLike, TaskNode
from .addresses import Partition
from .sources import Source, existing, reading
from .terminal import QUIET, AsJson, complain, execute, harmless, one_line, print_json, print_table, styled
from .transcript import call_text, lines_of

Name = Annotated[str, typer.Argument(help="A conversation's name or id.", show_default=False)]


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
        if as_json:
            for info in found:
                print_json(info)
        elif found:
            print_table(["ID", "NAME", "STATE", "TOKENS", "COST", "UPDATED"], [_row(each) for each in found])
        else:
            typer.echo("No conversations.")

    execute(work())


def _row(info: ConversationInfo) -> list[str]:
    state = ("busy" if info.run_id else "idle") + (f", {info.queued} queued" if info.queued else "")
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
    """Draw the live tasks, and what each is doing or waiting for. The store may be in use."""

    async def work() -> None:
        async with reading(source, partition) as host:
            nodes = await host.inspect(conversation and (await existing(host, conversation)).id)
            if isinstance(host, Harness):
                nodes[:] = map(_without_code, nodes)
            if not as_json:
                typer.echo("\n".join(await tree_lines(host, nodes)))
            for node in nodes if as_json else ():
                print_json(node)

    execute(work())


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
        if homes.get(node.parent_id or "") != task.conversation_id:
            chat = await host.conversation(task.conversation_id, create=False)
            label += f" in {chat.name or chat.id}"
        label, activity = styled(one_line(label, 80), bold=True), one_line(node.activity)
        lines.append(f"{indent}{branch}{label}  {activity}  {styled(task.id, QUIET)}")
    return lines or ["No live tasks."]
