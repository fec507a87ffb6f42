"""A run's timeline, read from the entries and tasks that the run stored anyway."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ...storage import Entry, Json, keys
from ...storage.records import COMPACTION, RUN, TOOL_CALL, TaskRecord
from ..conversations.transcripts import read_entries
from ..definitions.model import Usage
from ..engine import Engine
from ..errors import NotFound
from ..ledger.ledger import Ledger
from ..ledger.paging import indexed, records, rows_between
from .filters import Status
from .listing import label_of
from .requests import SentRequest, sent_request
from .summaries import RunInfo, standing, summaries


@dataclass(frozen=True, slots=True, kw_only=True)
class TimelineStep:
    """One thing that happened in a run."""

    kind: Literal["input", "request", "retry", "call", "approval", "subagent", "compaction", "task"]
    id: str
    """Of a request, what `harness.sent_request` takes. Of a subagent, its run, which has a timeline of its own."""
    name: str = ""
    """The model, tool, conversation or task."""
    status: Status = "done"
    started: float | None
    ended: float | None
    text: str = ""
    usage: Usage | None = None
    data: Mapping[str, Json] = field(default_factory=dict)
    call_id: str | None = None
    """The call that it is part of."""
    traceback: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Timeline:
    """All that happened in one run, in the order in which it began. Tracebacks may hold secrets."""

    run: RunInfo
    steps: Sequence[TimelineStep]
    traceback: str | None
    """Of the latest error in the run's hooks or provider."""

    def without_tracebacks(self) -> "Timeline":
        """For those who are not operators."""
        return replace(self, steps=[replace(each, traceback=None) for each in self.steps], traceback=None)


async def find_run(engine: Engine, run_id: str) -> tuple[TaskRecord, RunInfo]:
    task = await engine.ledger.read(lambda tx: tx.get(keys.task(run_id)))
    if task is not None and task.kind != RUN:
        raise NotFound(f"{run_id} is no run, but a task. If it failed, ask for its traceback.")
    if task is None or not (found := await summaries(engine, [task])):
        raise NotFound(f"This store has no run {run_id}. The id is wrong, or it was deleted or pruned.")
    return task, found[0]


async def timeline_of(engine: Engine, run_id: str) -> Timeline:
    run, info = await find_run(engine, run_id)
    tasks, stop = await _tasks_of(engine.ledger, run)
    entries = await _entries_of(engine.ledger, run, stop)
    calls = {call[0]: task for task in tasks if (call := _call_of(task))}
    call_ids = {task.id: call_id for call_id, task in calls.items()}
    steps = {step.id: step for step in _steps_in(entries)}
    for task in tasks:
        own, (status, detail) = call_ids.get(task.id), await standing(engine, task)
        if (step := steps.get(own or "")) is not None:
            if step.ended is None:
                step = replace(step, status=status, ended=task.ended, text=detail or "")
            steps[step.id] = replace(
                step, traceback=task.traceback, data={**step.data, "task_id": task.id, "retries": task.failures}
            )
            if (held := steps.get(task.id)) is not None and held.ended is None and task.ended is not None:
                steps[task.id] = replace(held, status="aborted", ended=task.ended, text="")
        elif task.kind != TOOL_CALL or task.owner != run.id:  # Format 1 did not record which call a task was.
            steps[task.id] = _task_step(task, status, detail, call_ids.get(task.owner or ""))
    found = [*steps.values(), *await _subagents(engine, run, stop, call_ids)]
    if run.status in ("running", "sleeping", "pending") and not run.abort:
        found.append(_under_way(run, info, entries))
    return Timeline(run=info, steps=sorted(found, key=_beginning), traceback=run.traceback)


async def request_of(engine: Engine, run_id: str, entry_id: str) -> SentRequest:
    run, _ = await find_run(engine, run_id)
    _, stop = await _tasks_of(engine.ledger, run)
    for entry in await _entries_of(engine.ledger, run, stop):
        if entry.id == entry_id and entry.kind == "assistant":
            return await sent_request(engine.ledger, run.id, entry)
    raise NotFound(f"{entry_id} is no request of the run {run_id}. Use the id of a request in its timeline.")


def _beginning(step: TimelineStep) -> float:
    return next((each for each in (step.started, step.ended) if each is not None), math.inf)


def _is_during(run: TaskRecord, when: float | None) -> bool:
    return run.ended is None or when is None or when <= run.ended


async def _tasks_of(ledger: Ledger, run: TaskRecord) -> tuple[list[TaskRecord], str]:
    """The tasks below a run and the summaries beside it, and a number above those of all that it made."""
    inside, stop = {run.id: run}, keys.end_of("")
    async for _, task in rows_between(
        ledger, keys.just_after(keys.task(run.id)), keys.end_of(keys.members("task", "t", run.conversation))
    ):
        if task is not None and (task.kind == RUN or not _is_during(run, task.started)):
            stop = keys.number_of(task.id)
            break
        if task is not None and (task.owner in inside or task.kind == COMPACTION):
            inside[task.id] = task
    return await records(ledger, [keys.task(each) for each in inside if each != run.id]), stop


async def _entries_of(ledger: Ledger, run: TaskRecord, stop: str) -> list[Entry]:
    """From the inputs that stand before it. Those after its end are the next run's."""
    prefix, entries = f"e{run.conversation[1:]}_", list[Entry]()
    first = prefix + keys.number_of(run.id)
    async with aclosing(read_entries(ledger, run.conversation, before=first, reverse=True)) as earlier:
        async for entry in earlier:
            if entry.kind != "user" or (entries and entry.seq != entries[0].seq):
                break
            entries.insert(0, entry)
    async with aclosing(read_entries(ledger, run.conversation, after=first, before=prefix + stop)) as later:
        async for entry in later:
            if not _is_during(run, entry.time):
                break
            entries.append(entry)
    while entries and entries[-1].id > first and entries[-1].kind == "user" and entries[-1].time == run.ended:
        entries.pop()
    return entries


def _call_of(task: TaskRecord) -> Sequence[str]:
    return task.call or ((task.input["id"], task.input["name"]) if task.kind == TOOL_CALL and task.input else ())


def _steps_in(entries: Sequence[Entry]) -> Iterator[TimelineStep]:
    """A call and an approval come twice: as they begin, and as they end."""
    begun: dict[str, TimelineStep] = {}
    failure, tries = None, 0
    for entry in entries:
        data = entry.data
        if entry.kind == "user":
            yield TimelineStep(kind="input", id=entry.id, started=entry.time, ended=entry.time, text=entry.text)
        elif entry.kind == "assistant":
            if failure is not None:
                yield TimelineStep(kind="retry", id=f"{failure.id}:retry", started=failure.time, ended=data.get("sent"))
            failure, tries = entry if entry.error else None, tries + 1 if failure else 1
            yield _request_step(entry, tries)
            for call in data.get("calls", ()):
                yield begun.setdefault(call["id"], _begun("call", call["id"], call["name"], entry, call))
        elif entry.kind == "tool_result" and data["call"] in begun:
            step = begun[data["call"]]
            status: Status = "done" if entry.error is None else "aborted" if entry.error == "aborted" else "failed"
            yield replace(
                step, status=status, ended=entry.time, text=entry.text, data={**step.data, "error": entry.error}
            )
        elif entry.kind == "approval_request" and _are_texts(data, "approval", "tool", "call"):
            step = _begun("approval", data["approval"], data["tool"], entry, data)
            yield begun.setdefault(step.id, replace(step, status="waiting", call_id=data["call"]))
        elif entry.kind == "approval_decision" and _are_texts(data, "approval") and data["approval"] in begun:
            decision = {name: data.get(name) for name in ("verdict", "by", "reason", "arguments")}
            step = replace(begun[data["approval"]], ended=entry.time, data=decision)
            status = "done" if decision["verdict"] == "allowed" else "failed"
            yield replace(step, status=status, text=entry.text.removeprefix(f"{step.name}: "))


def _are_texts(data: Mapping[str, Json], *names: str) -> bool:
    """An app may write entries of any kind."""
    return all(isinstance(data.get(name), str) for name in names)


def _begun(kind: Literal["call", "approval"], step_id: str, name: str, entry: Entry, call: Json) -> TimelineStep:
    data = {"arguments": call.get("arguments")}
    return TimelineStep(kind=kind, id=step_id, name=name, status="running", started=entry.time, ended=None, data=data)


def _request_step(entry: Entry, tries: int) -> TimelineStep:
    data = entry.data
    return TimelineStep(
        kind="request",
        id=entry.id,
        name=data.get("model", ""),
        status="done" if entry.error is None else "aborted" if entry.error == "aborted" else "failed",
        started=data.get("sent"),
        ended=entry.time,
        text=entry.text,
        usage=Usage(**data["usage"]) if "usage" in data else None,
        data={"try": tries, "calls": [each["name"] for each in data.get("calls", ())]},
    )


def _under_way(run: TaskRecord, info: RunInfo, entries: Sequence[Entry]) -> TimelineStep:
    """The request that has no response yet, or the pause before it. Its start is stored only with its response."""
    last = entries[-1] if entries else None
    if run.status == "sleeping" and last is not None and last.kind == "assistant" and last.error:
        pause = TimelineStep(kind="retry", id=f"{last.id}:retry", started=last.time, ended=None)
        return replace(pause, status="waiting", text=info.detail or "")
    return TimelineStep(kind="request", id=run.id, status=info.status, started=None, ended=None, text=info.detail or "")


def _task_step(task: TaskRecord, status: Status, detail: str | None, call_id: str | None) -> TimelineStep:
    usage: Mapping[str, Any] = task.usage
    is_summary = task.kind == COMPACTION
    return TimelineStep(
        kind="compaction" if is_summary else "call" if task.kind == TOOL_CALL else "task",
        id=task.id,
        name="" if is_summary else call[1] if (call := _call_of(task)) else label_of(task),
        status=status,
        started=task.started,
        ended=task.ended,
        text=detail or (task.result if is_summary and task.outcome == "completed" else None) or "",
        usage=Usage(**usage) if usage else None,
        call_id=call_id,
        traceback=task.traceback,
    )


async def _subagents(engine: Engine, run: TaskRecord, stop: str, call_ids: Mapping[str, str]) -> list[TimelineStep]:
    """The runs that began in its conversation's subagents while it lasted."""
    ledger, steps = engine.ledger, []
    async for ids in indexed(ledger, keys.children(run.conversation)):
        for child in await records(ledger, [keys.conversation(each) for each in ids if keys.number_of(each) < stop]):
            if keys.number_of(child.last or child.id) < keys.number_of(run.id):
                continue
            prefix = keys.members("task", "t", child.id)
            rows = rows_between(ledger, prefix + keys.number_of(run.id), prefix + stop)
            runs = [key async for key, task in rows if task and task.kind == RUN and _is_during(run, task.started)]
            tracebacks = {each.id: each.traceback for each in await records(ledger, runs)}
            for each in await summaries(engine, await records(ledger, runs)):
                step = TimelineStep(
                    kind="subagent", id=each.id, started=each.started, ended=each.ended, usage=each.usage
                )
                step = replace(step, name=child.name or child.id, status=each.status, text=each.detail or "")
                data, call_id = {"conversation_id": child.id}, call_ids.get(child.owner or "")
                steps.append(replace(step, data=data, call_id=call_id, traceback=tracebacks.get(each.id)))
    return steps
