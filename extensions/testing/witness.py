"""Holds what a harness does against what its store holds at that moment. It outlives every crash.

It reads rows by the documented format, and shares no code with the kernel that it checks.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, Final

import msgpack

from ...actors import (
    Call,
    ConversationCreated,
    DocumentChanged,
    Entry,
    Event,
    Request,
    RunEnded,
    RunStarted,
    Streamed,
    ToolContext,
    ToolStarted,
)
from ...storage import Batch
from .promises import JournalChecks, MessageChecks
from .requests import request_problems

Row = Mapping[str, Any]

_FINAL_FIELDS: Final = {"task": ("outcome", "error"), "submission": ("status", "answer", "reason")}


class Witness:
    """`broken` is told of each broken promise."""

    def __init__(self, broken: Callable[[str], None], now: Callable[[], float]) -> None:
        self.rows: dict[str, Any] = {}
        """The store's rows, decoded."""
        self._broken = broken
        self._now = now
        self._ever: set[str] = set()
        """Keys that a commit has touched."""
        self._intents: dict[str, Row] = {}
        self._started: set[str] = set()
        self._admitted: dict[tuple[str, str], str] = {}
        self._streams: set[tuple[str, str]] = set()
        self._revised: set[str] = set()
        self._live: defaultdict[str, set[str]] = defaultdict(set)
        """The unfinished foreground tasks directly below each task, across a conversation that it owns too."""
        self._stopping: list[str] = []
        self._stopped_at: dict[str, float] = {}
        self._checks = MessageChecks(self.rows), JournalChecks()

    def stored(self, batch: Batch) -> None:
        before = {key: self.rows.get(key) for key in batch}
        self._ever.update(batch)
        for key, body in batch.items():
            if body is None:
                self.rows.pop(key, None)
            else:
                self.rows[key] = msgpack.unpackb(body, ext_hook=self._not_data)
        for key, old in before.items():
            for problem in self._row_problems(key, old, self.rows.get(key)):
                self._broken(problem)
        changes = {key: (old, self.rows.get(key)) for key, old in before.items()}
        for problem in [problem for each in self._checks for problem in each.problems(changes)]:
            self._broken(problem)
        tasks = [(old or {}, self.rows.get(key)) for key, old in before.items() if key.startswith("task/")]
        for old, task in tasks:
            if task is not None and task.get("abort") != old.get("abort"):
                for problem in self._abort_problems(task):
                    self._broken(problem)
        for old, task in tasks:
            if task is not None:
                self._follow_task(old, task)

    def acknowledged(self) -> None:
        """The harness has learnt of all that is stored: from the store's reply, or by opening it."""
        self._stopped_at.update(dict.fromkeys(self._stopping, self._now()))
        self._stopping.clear()

    def shown(self, event: Event) -> None:
        if not self._is_stored(event):
            self._broken(f"Published before it was stored: {event!r:.200}")

    def requested(self, request: Request) -> None:
        for problem in request_problems(request):
            self._broken(f"A model request of {request.conversation_id} is invalid: {problem}.")

    async def around_tool(self, ctx: ToolContext, call: Call, proceed: Callable[[Call], Awaitable[Any]]) -> Any:
        what = f"The tool {call.name} ({ctx.task_id})"
        intent = self._intents.get(ctx.task_id)
        if intent is None:
            self._broken(f"{what} started before its intent was stored.")
        elif intent["key"] != ctx.idempotency_key:
            self._broken(f"{what} got an idempotency key that is not the stored one.")
        elif ctx.task_id in self._started and intent["state"]["replay"] != "safe":
            self._broken(f"{what} is not replay-safe, and started twice.")
        elif self._stopped_at.get(ctx.task_id, self._now()) < self._now():
            # Time only passes when the loop is idle, so by then the news has reached every actor.
            self._broken(f"{what} started after its result or its abort was stored.")
        self._started.add(ctx.task_id)
        return await proceed(call)

    def _is_stored(self, event: Event) -> bool:
        # A later commit of the same group may have changed the row again, or deleted it.
        match event:
            case Entry():
                return f"entry/{event.id}" in self._ever
            case ConversationCreated():
                return f"conversation/{event.conversation_id}" in self._ever
            case RunStarted():
                return f"task/{event.run_id}" in self._ever
            case RunEnded():
                return self._is_decided(event.run_id)
            case ToolStarted():
                return event.task_id in self._intents or self._is_decided(event.task_id)
            case Streamed():
                return event.replaces or not self._streams.isdisjoint(
                    [(event.task_id, event.text), (event.task_id, "")]
                )
            case DocumentChanged():
                return event.owner in self._revised
        return True

    def _is_decided(self, task_id: str) -> bool:
        key = f"task/{task_id}"
        return key in self._ever and (key not in self.rows or "outcome" in self.rows[key])

    def _row_problems(self, key: str, old: Any, new: Any) -> Iterator[str]:
        family, _, rest = key.partition("/")
        if family == "piece":
            self._streams.add((rest.partition("/")[0], new[1] if new else ""))
        elif family == "revision":
            self._revised.add(rest.partition("/")[0])
        if new is None:
            return
        if family == "submission" and "request_id" in new:
            first = self._admitted.setdefault((_conversation_of(rest), new["request_id"]), rest)
            if first != rest:
                yield f"The request id {new['request_id']!r} admitted both {first} and {rest}."
        if old is None:
            return
        if family == "entry" and new != old:
            yield f"The entry {rest} was overwritten."
        elif family == "clock" and (new["seq"] <= old["seq"] or new["next"] < old["next"]):
            yield f"The store's counters went from {old} to {new}."
        elif family in _FINAL_FIELDS and ("outcome" in old or old["status"] in ("done", "unanswered")):
            if old.get("outcome") == "faulted" and old["status"] == "terminal":  # It may be retried.
                return
            for name in _FINAL_FIELDS[family]:
                if old.get(name) != new.get(name):
                    yield f"The {name} of {rest} was final as {old.get(name)!r}, and became {new.get(name)!r}."

    def _abort_problems(self, task: Row) -> Iterator[str]:
        if "abort" not in task:
            if task["status"] != "terminal":
                yield f"Task {task['id']} lost its abort mark."
            return
        if task.get("supervises") and "outcome" not in task:  # Its handler is what stops its children.
            return
        for child_id in sorted(self._live[task["id"]]):
            child = self.rows.get(f"task/{child_id}")
            if child is None or child["status"] == "terminal":
                continue
            if task["abort"] == "handling":
                yield f"The abort handler of {task['id']} began before its child {child_id} had ended."
            elif "abort" not in child:
                yield f"Task {task['id']} was marked for abort, and its child {child_id} was not."

    def _follow_task(self, old: Row, task: Row) -> None:
        task_id = task["id"]
        if task["kind"] == "repertory.tool":
            if task.get("phase") == "execute":
                self._intents.setdefault(task_id, task)
            if ("abort" in task or "outcome" in task) and not ("abort" in old or "outcome" in old):
                self._stopping.append(task_id)
        if not old and not task.get("background"):
            home = self.rows.get(f"conversation/{_conversation_of(task_id)}", {})
            if owner := task.get("owner") or home.get("owner"):
                self._live[owner].add(task_id)

    def _not_data(self, code: int, data: bytes) -> None:
        self._broken(f"A stored row holds more than plain data (msgpack extension {code}).")


def _conversation_of(member_id: str) -> str:
    return "c" + member_id[1:].rpartition("_")[0]
