"""The commands that list runs, tasks, actors, dead letters and schedules, and act on what they list."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Final

import typer

from ...actors import Acted, ActorInfo, DeadLetter, InvalidInput, RunInfo, ScheduleInfo, TaskSummary
from ...actors.hosting import (
    MOST_AT_ONCE,
    Filter,
    Order,
    Subject,
    act_on,
    checked_id,
    checked_request_id,
    history,
    ids_in_turn,
    narrowed,
)
from .addresses import Partition
from .filters import Metadata, Reason, Since, Until, narrowing
from .sources import Source, changing, is_url, reading
from .terminal import AsJson, complain, counted, dollars, execute, one_line, print_json, print_table, when

Ids = Annotated[list[str] | None, typer.Argument(help="What to act on, in place of a filter.", show_default=False)]
Status = Annotated[str | None, typer.Option(help="running, waiting, blocked, live, done, failed or aborted.")]
InConversation = Annotated[str | None, typer.Option(help="A conversation's name or id.")]
Limit = Annotated[
    int | None, typer.Option(min=0, help="The most to list. 0 lists all. By default 100; with --json, all.")
]
Retry = Annotated[bool, typer.Option("--retry", help="Run them again.")]
Abort = Annotated[bool, typer.Option("--abort", help="Abort them.")]
Everything = Annotated[bool, typer.Option("--all", help="Act although there is no filter.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and do nothing.")]
RequestId = Annotated[str | None, typer.Option(help="With the same one, nothing is set going twice.")]

_PAST: Final = {"retry": "retried", "abort": "aborted", "resend": "resent", "drop": "dropped"}


def register(app: typer.Typer) -> None:
    app.command("runs")(runs_command)
    app.command("tasks")(tasks_command)
    app.command("actors")(actors_command)
    app.command("dead-letters")(dead_letters_command)
    app.command("schedules")(schedules_command)


def runs_command(
    source: Source,
    ids: Ids = None,
    status: Status = None,
    reason: Reason = None,
    since: Since = None,
    until: Until = None,
    metadata: Metadata = None,
    conversation: InConversation = None,
    limit: Limit = None,
    retry: Retry = False,
    abort: Abort = False,
    everything: Everything = False,
    dry_run: DryRun = False,
    request_id: RequestId = None,
    as_json: AsJson = False,
    partition: Partition = None,
) -> None:
    """List runs, the live ones and then the newest first, or retry or abort all that match."""

    async def work() -> None:
        given = {"status": status, "reason": reason, "conversation": conversation, **narrowing(since, until, metadata)}
        action = _Action({"retry": retry, "abort": abort}, ids or (), everything, dry_run, request_id)
        await _Command("runs", source, partition, given, limit, as_json).do(action)

    execute(work())


def tasks_command(
    source: Source,
    ids: Ids = None,
    kind: Annotated[str | None, typer.Option(help="The task's name.")] = None,
    status: Status = None,
    reason: Reason = None,
    since: Since = None,
    until: Until = None,
    metadata: Metadata = None,
    conversation: InConversation = None,
    limit: Limit = None,
    retry: Retry = False,
    abort: Abort = False,
    everything: Everything = False,
    dry_run: DryRun = False,
    request_id: RequestId = None,
    as_json: AsJson = False,
    partition: Partition = None,
) -> None:
    """List tasks, the live ones and then the newest first, or retry or abort all that match."""

    async def work() -> None:
        given = {"kind": kind, "status": status, "reason": reason, "conversation": conversation}
        action = _Action({"retry": retry, "abort": abort}, ids or (), everything, dry_run, request_id)
        await _Command("tasks", source, partition, given | narrowing(since, until, metadata), limit, as_json).do(action)

    execute(work())


def actors_command(
    source: Source,
    actor: Annotated[str | None, typer.Option(help="The class's name.")] = None,
    status: Annotated[str | None, typer.Option(help="idle, busy or blocked.")] = None,
    limit: Limit = None,
    as_json: AsJson = False,
    partition: Partition = None,
) -> None:
    """List actors by class and key."""
    execute(_Command("actors", source, partition, {"actor": actor, "status": status}, limit, as_json).show())


def dead_letters_command(
    source: Source,
    ids: Ids = None,
    actor: Annotated[str | None, typer.Option(help="The class's name.")] = None,
    key: Annotated[str | None, typer.Option(help="The actor's key.")] = None,
    handler: Annotated[str | None, typer.Option(help="The handler's name.")] = None,
    reason: Reason = None,
    since: Since = None,
    until: Until = None,
    metadata: Metadata = None,
    limit: Limit = None,
    resend: Annotated[bool, typer.Option("--resend", help="Put them back in their mailboxes.")] = False,
    drop: Annotated[bool, typer.Option("--drop", help="Take them off the list.")] = False,
    everything: Everything = False,
    dry_run: DryRun = False,
    request_id: RequestId = None,
    as_json: AsJson = False,
    partition: Partition = None,
) -> None:
    """List the told messages whose handlers failed, oldest first, or resend or drop all that match."""

    async def work() -> None:
        given = {"actor": actor, "key": key, "handler": handler, "reason": reason, **narrowing(since, until, metadata)}
        action = _Action({"resend": resend, "drop": drop}, ids or (), everything, dry_run, request_id)
        await _Command("dead_letters", source, partition, given, limit, as_json).do(action)

    execute(work())


def schedules_command(
    source: Source,
    status: Annotated[str | None, typer.Option(help="active, paused or failed.")] = None,
    pause: Annotated[str | None, typer.Option(metavar="NAME", help="Skip its rounds from now on.")] = None,
    resume: Annotated[str | None, typer.Option(metavar="NAME", help="End its pause.")] = None,
    ring: Annotated[str | None, typer.Option(metavar="NAME", help="Start a round now. It takes a server.")] = None,
    request_id: RequestId = None,
    as_json: AsJson = False,
    partition: Partition = None,
) -> None:
    """List schedules, or pause, resume or ring one."""

    async def work() -> None:
        if ring is not None and not is_url(source):
            raise InvalidInput(
                "Only the app knows what a schedule starts. Give its server's URL in place of the store."
            )
        Filter.of("schedules", 0, {"status": status})  # A refusal must come before any change.
        if (pause, resume, ring) != (None, None, None):
            async with changing(source, partition) as host:
                if pause is not None:
                    await host.schedule(pause).pause()
                if resume is not None:
                    await host.schedule(resume).resume()
                if ring is not None:
                    await host.schedule(ring).ring(request_id=request_id)
        await _Command("schedules", source, partition, {"status": status}, 0, as_json).show()

    execute(work())


@dataclass(frozen=True, slots=True)
class _Action:
    verbs: Mapping[Any, bool]
    ids: Sequence[str]
    everything: bool
    dry_run: bool
    request_id: str | None


@dataclass(frozen=True, slots=True)
class _Command:
    subject: Subject
    source: str
    partition: int | None
    given: Mapping[str, Any]
    limit: int | None
    as_json: bool

    def _filter(self) -> Filter:
        if self.given.get("status") == "blocked" and not is_url(self.source):
            raise InvalidInput("Only the app knows what is blocked. Give its server's URL in place of the store.")
        return Filter.of(self.subject, time.time(), self.given)

    async def show(self) -> None:
        wanted, (header, row_of) = self._filter(), _TABLES[self.subject]
        limit, rows, count = (0 if self.as_json else 100) if self.limit is None else self.limit, [], 0
        advice = None
        async with reading(self.source, self.partition) as host:
            async for item in history(host, wanted):
                if limit and (count := count + 1) > limit:
                    complain(f"These are the first {limit:,}. List all with --limit 0.")
                    break
                if self.as_json:
                    print_json(item)
                else:
                    rows.append(row_of(item))
                    advice = advice or _where_to_look(item)
        if rows:
            print_table(header.split(), rows)
            if advice:
                complain(advice)
        elif not self.as_json:
            typer.echo(f"No {self.subject.replace('_', ' ')}{' match' if wanted.given() else ''}.")

    async def do(self, action: _Action) -> None:
        choices, verbs = (
            " or ".join(f"--{each}" for each in action.verbs),
            [it for it in action.verbs if action.verbs[it]],
        )
        if not verbs and not (action.ids or action.everything or action.dry_run or action.request_id):
            return await self.show()
        wanted = self._filter()
        if len(verbs) != 1:
            raise InvalidInput(f"Say what to do, with either {choices}.")
        if self.limit is not None or (action.ids and wanted.given()):
            raise InvalidInput(f"--{verbs[0]} takes either ids or all that match a filter, and no --limit.")
        if not (action.ids or wanted.given() or action.everything or action.dry_run):
            raise InvalidInput(f"Give ids or a filter. To {verbs[0]} all, add --all, and to see them first, --dry-run.")
        if len(action.ids) > MOST_AT_ONCE:  # Only within one request can ids be put in the right order.
            raise InvalidInput(f"Give at most {MOST_AT_ONCE:,} ids, or a filter, which can match any number.")
        order = Order(self.subject, verbs[0], action.dry_run, checked_request_id(action.request_id))
        async with (reading if order.dry_run else changing)(self.source, self.partition) as host:
            ids = [checked_id(each, "t") for each in action.ids]
            ids = ids or await ids_in_turn(order, history(host, narrowed(wanted, order.verb)))
            acted = await act_on(host, order, ids)
        self._report(order, acted)
        if action.ids and acted.skipped:
            raise typer.Exit(1)
        return None

    def _report(self, order: Order, acted: Acted) -> None:
        if self.as_json:
            print_json(acted)
            return
        done = f"would be {_PAST[order.verb]}" if order.dry_run else _PAST[order.verb]
        rows = [[each, done] for each in acted.changed] + [
            [each, f"skipped. {why}"] for each, why in acted.skipped.items()
        ]
        if rows:
            print_table(["ID", "RESULT"], rows)
        later = acted.changed and not (order.dry_run or is_url(self.source) or order.verb == "drop")
        total = f"{counted(len(acted.changed), self.subject.replace('_', ' ')[:-1])} {done}"
        note = " That takes effect when the store is next opened." if later else ""
        typer.echo(f"{total}, {len(acted.skipped):,} skipped.{note}")


def _where_to_look(item: object) -> str | None:
    """A table has only the type of an error, so the way to the rest is named below it."""
    match item:
        case RunInfo(status="failed"):
            return f"To see why: repertory timeline SOURCE {item.id}"
        case TaskSummary(reason="faulted") | DeadLetter(reason="faulted"):
            return f"To see why: repertory traceback SOURCE {item.id}"
        case ScheduleInfo(status="failed"):
            return "To see why: repertory tasks SOURCE --status failed"
    return None


def _standing(each: RunInfo | TaskSummary) -> list[str]:
    status = each.status + (f" ({each.reason})" if each.reason not in (None, each.status) else "")
    took = "-" if each.started is None or each.ended is None else f"{each.ended - each.started:,.1f} s"
    return [each.conversation_name or each.conversation_id or "-", status, when(each.ended or each.started), took]


def _run_row(run: RunInfo) -> list[str]:
    return [run.id, *_standing(run), dollars(run.usage.cost), one_line(run.detail or "", 80)]


def _task_row(task: TaskSummary) -> list[str]:
    return [task.id, one_line(task.label, 40), *_standing(task), one_line(task.detail or "", 80)]


def _actor_row(actor: ActorInfo) -> list[str]:
    return [actor.actor, actor.key, actor.status, f"{actor.queued:,}"]


def _letter_row(letter: DeadLetter) -> list[str]:
    return [letter.id, f"{letter.actor}.{letter.handler}", letter.key, when(letter.failed), one_line(letter.error, 80)]


def _schedule_row(schedule: ScheduleInfo) -> list[str]:
    rule = f"{schedule.when} ({schedule.zone})" if isinstance(schedule.when, str) else f"every {schedule.when:g} s"
    return [
        schedule.name,
        rule,
        schedule.status,
        "-" if schedule.paused else when(schedule.due, zoned=True),
        schedule.round_id or "-",
    ]


_TABLES: Final[Mapping[str, tuple[str, Callable[[Any], list[str]]]]] = {
    "runs": ("ID CONVERSATION STATUS TIME TOOK COST DETAIL", _run_row),
    "tasks": ("ID TASK CONVERSATION STATUS TIME TOOK DETAIL", _task_row),
    "actors": ("ACTOR KEY STATUS QUEUED", _actor_row),
    "dead_letters": ("ID HANDLER KEY FAILED ERROR", _letter_row),
    "schedules": ("NAME WHEN STATUS NEXT ROUND", _schedule_row),
}
