"""The commands that explain a run, sum up usage, and count what needs a person."""

import json
from dataclasses import asdict
from textwrap import indent
from typing import Annotated, Final

import typer

from ...actors import NotFound, SentRequest, Timeline, TimelineStep
from .addresses import Partition
from .filters import Metadata, Since, Until, narrowing
from .sources import Source, is_url, reading
from .terminal import (
    QUIET,
    AsJson,
    complain,
    dollars,
    execute,
    harmless,
    one_line,
    print_json,
    print_table,
    styled,
    when,
)
from .transcript import call_text

_LISTED_BY: Final = {
    "failed_runs": "runs SOURCE --status failed --since 24h",
    "failed_tasks": "tasks SOURCE --status failed --since 24h",
    "blocked": "tree SOURCE",
    "stalled": "ls SOURCE",
    "dead_letters": "dead-letters SOURCE",
}


def register(app: typer.Typer) -> None:
    app.command("timeline")(timeline_command)
    app.command("traceback")(traceback_command)
    app.command("usage")(usage_command)
    app.command("health")(health_command)


def timeline_command(
    source: Source,
    run: Annotated[str, typer.Argument(help="A run's id, as `repertory runs` lists it.", show_default=False)],
    request: Annotated[str | None, typer.Option(metavar="ID", help="Print this request as the model saw it.")] = None,
    as_json: AsJson = False,
    partition: Partition = None,
) -> None:
    """Show each request, retry, call, approval and subagent of a run, and then any tracebacks."""

    async def work() -> None:
        async with reading(source, partition) as host:
            found = await (host.timeline(run) if request is None else host.sent_request(run, request))
        if as_json:
            print_json(found)
        elif isinstance(found, Timeline):
            _print_timeline(found)
        else:
            _print_request(found)

    execute(work())


def _print_timeline(timeline: Timeline) -> None:
    run = timeline.run
    reason = f" ({run.reason})" if run.reason not in (None, run.status) else ""
    place = run.conversation_name or run.conversation_id
    typer.echo(
        one_line(f"Run {run.id} in {place}, {when(run.started or run.ended)}: {run.status}{reason}. {run.detail or ''}")
    )
    zero = run.started or next((each.started for each in timeline.steps if each.started), 0)
    header = ["AT", "TOOK", "STEP", "STATUS", "TOKENS", "COST", "ID", "TEXT"]
    print_table(header, [_step_row(each, zero) for each in timeline.steps])
    for name, traceback in (*((each.id, each.traceback) for each in timeline.steps), (run.id, timeline.traceback)):
        if traceback:
            typer.echo(f"\n{styled(name, bold=True)}\n{harmless(traceback).rstrip()}")


def _step_row(step: TimelineStep, zero: float) -> list[str]:
    started, usage = step.started, step.usage
    is_call = step.kind == "call" and "arguments" in step.data
    name = call_text(step.name, step.data["arguments"]) if is_call else step.name
    return [
        "-" if started is None else f"{started - zero:+,.1f} s",
        "-" if started is None or step.ended is None or step.kind == "input" else f"{step.ended - started:,.1f} s",
        one_line(f"{step.kind} {name}", 50),
        step.status,
        f"{usage.tokens:,}" if usage else "-",
        dollars(usage.cost if usage else 0),
        "-" if step.kind == "retry" else step.id,
        one_line(step.text, 60),
    ]


def _print_request(request: SentRequest) -> None:
    settings = [f"{name}={value}" for name, value in request.settings.items()]
    typer.echo(styled(" ".join([request.model, *settings]), bold=True))
    if not request.exact:
        typer.echo(styled("This is the transcript alone. What hooks changed was not kept.", QUIET))
    parts = [("tools", ", ".join(each["name"] for each in request.tools)), ("system", request.system)]
    for message in request.messages:
        calls = [f"{each['name']}({json.dumps(each['arguments'], ensure_ascii=False)})" for each in message["calls"]]
        files = [f"[{each['name'] or each['media_type']}, {each['size']:,} bytes]" for each in message["attachments"]]
        speaker = f"result of {message['name']}" if message["role"] == "tool" else message["role"]
        parts.append((speaker, "\n".join(filter(None, [message["text"], *calls, *files]))))
    for title, text in parts:
        if text:
            typer.echo(f"{styled(one_line(title), bold=True)}\n{indent(harmless(text), '  ')}")


def traceback_command(
    source: Source,
    task: Annotated[str, typer.Argument(help="The id of a task or a dead letter.", show_default=False)],
    partition: Partition = None,
) -> None:
    """Print the whole error of a task or a dead letter. It may hold secrets."""

    async def work() -> None:
        async with reading(source, partition) as host:
            if (traceback := await (await host.task(task)).traceback()) is None:
                raise NotFound(f"{task} has no traceback: its code has not raised, or Repertory 1.0 ran it.")
            typer.echo(harmless(traceback).rstrip())

    execute(work())


def usage_command(
    source: Source,
    by: Annotated[list[str] | None, typer.Option(help="hour, day, model or metadata.KEY. By default, day.")] = None,
    since: Since = None,
    until: Until = None,
    metadata: Metadata = None,
    as_json: AsJson = False,
    partition: Partition = None,
) -> None:
    """Sum up tokens and cost, with summaries, failed requests and deleted conversations. Days are UTC's."""

    async def work() -> None:
        names = list(dict.fromkeys(name.strip() for each in by or ["day"] for name in each.split(",")))
        async with reading(source, partition) as host:
            sums = await host.usage(names, **narrowing(since, until, metadata))
        for each in sums if as_json else ():
            print_json(each)
        if as_json:
            return
        counts = [] if "model" in names else ["runs", "failed"]
        rows = [
            [
                *("-" if value is None else str(value) for value in each.group.values()),
                *(f"{getattr(each, name):,}" for name in counts),
                *(f"{count:,}" for count in (each.usage.input_tokens, each.usage.output_tokens)),
                dollars(each.usage.cost),
            ]
            for each in sums
        ]
        if rows:
            print_table([each.upper() for each in (*names, *counts, "input", "output", "cost")], rows)
        else:
            typer.echo("Nothing was used.")

    execute(work())


def health_command(source: Source, as_json: AsJson = False, partition: Partition = None) -> None:
    """Count the work that has failed, is stuck, or waits for a person. Exits with 1 if any has failed or is stuck."""

    async def work() -> bool:
        async with reading(source, partition) as host:
            health = await host.health()
        facts = asdict(health) | {"blocked": health.blocked if is_url(source) else health.blocked or None}
        if as_json:
            print_json(facts)
        else:
            facts["oldest_approval"] = when(health.oldest_approval)
            shown = {name: "unknown: ask the server" if value is None else str(value) for name, value in facts.items()}
            print_table(["WORK", "COUNT"], [[name.replace("_", " "), value] for name, value in shown.items()])
            for name in health.attention:
                complain(f"{name.replace('_', ' ').capitalize()}: see `repertory {_LISTED_BY[name]}`.")
        return bool(health.attention)

    raise typer.Exit(int(execute(work())))
