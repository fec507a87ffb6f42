"""Committed state as users see it: values that never change."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Literal, TypeVar

from pydantic import ValidationError

from ...storage import Json, keys
from ...storage.records import ConversationRecord, Outcome, SubmissionRecord, SubmissionStatus, TaskRecord, TaskStatus
from ...storage.values import EMPTY, freeze
from ..conversations.inbox import queued_count
from ..conversations.records import sum_usage
from ..definitions.answers import adapter_for, json_in
from ..definitions.model import Usage
from ..definitions.schemas import explain
from ..engine import Engine
from ..errors import InvalidInput, Unanswered
from ..ledger.draft import Draft

Output = TypeVar("Output")

WAIT_MEMO: Final = ("wait", "tasks")


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    """Where a submission stands. After `wait()`, `status` is "done" or "unanswered"."""

    submission_id: str
    status: SubmissionStatus
    text: str = ""
    truncated: bool = False
    """The output limit or a content filter cut the text off."""
    reason: str | None = None
    """Why it is unanswered: aborted, reset, stale, model_error, hook_error, no_model, no_price, budget_exceeded,
    turn_limit, repeated_failure, invalid_output, nothing_to_answer, restart_limit, faulted or deleted."""
    detail: str | None = None
    """The same in words, with the remedy."""
    entry_id: str | None = None
    """The answer's entry."""
    input_id: str | None = None
    """The submission's own entry, once it is placed."""
    request_id: str | None = None
    metadata: Mapping[str, Json] = field(default_factory=dict)

    def parse(self, output: type[Output]) -> Output:
        """The typed answer of an agent with `output=`. Raises `Unanswered` if there is none."""
        try:
            parsed: Output = adapter_for(output).validate_json(json_in(require_answered(self).text))
        except ValidationError as error:
            raise InvalidInput(
                f"The answer does not fit the type: {explain(error)}. Give the agent the same type as output=."
            ) from None
        return parsed


@dataclass(frozen=True, slots=True, kw_only=True)
class ConversationInfo:
    """A conversation as it stood when it was read. Call `info()` again to see later changes."""

    id: str
    name: str | None
    metadata: Mapping[str, Json]
    created: float
    updated: float
    active: float
    """Its place in the order of activity: within a second of its latest input, and a minute of its latest entry."""
    run_id: str | None
    """Its live run. It is busy while it has one."""
    stopped: Mapping[str, str] | None
    """If its last run failed or was aborted: that `run_id`, the `reason` as in `Answer`, and the `detail`."""
    queued: int
    parent_id: str | None
    """For a subagent, the conversation above it."""
    owner_id: str | None
    """For a foreground subagent, the task that created it."""
    depth: int
    forked_at: str | None
    """For a fork, its last inherited entry."""
    usage: Usage
    tree_usage: Usage
    """With that of all its subagents."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskInfo:
    """A task as it stood when it was read: where it is, what it waits for, and how it ended."""

    id: str
    kind: str
    """The task's name, or "repertory.run", "repertory.tool" or "repertory.compaction"."""
    conversation_id: str
    status: TaskStatus
    phase: str | None
    owner_id: str | None
    """The task that owns it. With none, its conversation does."""
    background: bool
    input: Json
    """Until it ends. Of a tool call: `id`, `name` and `arguments`."""
    state: Json
    aborting: bool
    crashes: int
    live: int
    """The unfinished tasks and busy conversations that it owns."""
    sleep: Mapping[str, Json] | None
    """While it sleeps: any of `until`, `signal`, `submission` and `details`."""
    blocked: str | None
    """Why no installed code can run it."""
    held: str | None
    """Why else it has not started."""
    outcome: Outcome | None
    result: Json
    error: str | None

    def parse(self, result: type[Output]) -> Output:
        """The typed result of a completed task."""
        if self.outcome != "completed":
            raise InvalidInput(
                f"Task {self.id} has no result: it is {self.outcome or self.status}. {self.error or ''}".strip()
            )
        try:
            parsed: Output = adapter_for(result).validate_json(json.dumps(self.result), by_name=True)
        except ValidationError as error:
            raise InvalidInput(f"The result of task {self.id} does not fit the type: {explain(error)}") from None
        return parsed


@dataclass(frozen=True, slots=True, kw_only=True)
class Wake:
    """Why a sleep or a wait ended. It stays the same across reruns."""

    reason: Literal["signal", "deadline", "submission", "tasks"]
    signal: str | None = None
    value: Any = None
    """A signal's value, a submission's `Answer`, or a `TaskInfo` for each awaited task in order."""


def require_answered(answer: Answer) -> Answer:
    if answer.status != "done":
        why = answer.reason or f"it is still {answer.status}"
        raise Unanswered(f"The input was not answered ({why}). {answer.detail or ''}".strip(), answer.reason)
    return answer


def answer_of(tx: Draft, submission: SubmissionRecord) -> Answer:
    entry = tx.entry(submission.answer) if submission.answer else None
    return Answer(
        submission_id=submission.id,
        status=submission.status,
        text=entry.text if entry else "",
        truncated=entry is not None and "truncated" in entry.data,
        reason=submission.reason,
        detail=submission.detail,
        entry_id=submission.answer,
        input_id=submission.entry,
        request_id=submission.request_id,
        metadata=submission.metadata,
    )


def conversation_info(record: ConversationRecord) -> ConversationInfo:
    own: Mapping[str, Any] = record.usage
    tree: Mapping[str, Any] = sum_usage(record.usage, record.usage_below)
    return ConversationInfo(
        id=record.id,
        name=record.name,
        metadata=record.metadata,
        created=record.created,
        updated=record.updated or record.created,
        active=record.active or record.created,
        run_id=record.run,
        stopped=freeze(record.stopped),
        queued=queued_count(record),
        parent_id=record.parent,
        owner_id=record.owner,
        depth=record.depth,
        forked_at=record.fork,
        usage=Usage(**own),
        tree_usage=Usage(**tree),
    )


def task_info(engine: Engine, task: TaskRecord) -> TaskInfo:
    hold = engine.holds.pending.get(task.id) if task.status == "pending" else None
    if task.status == "running" and task.id in engine.holds.queued:
        hold = engine.holds.queued[task.id]()
    blocked = None if task.outcome else engine.tree.obstacle(task) or engine.holds.blocked.get(task.id)
    return TaskInfo(
        id=task.id,
        kind=task.kind,
        conversation_id=task.conversation,
        status=task.status,
        phase=task.phase,
        owner_id=task.owner,
        background=task.background,
        input=freeze(task.input),
        state=freeze(task.state),
        aborting=task.abort is not None,
        crashes=task.crashes,
        live=task.live,
        sleep=freeze(task.sleep),
        blocked=blocked,
        held=None if blocked else hold,
        outcome=task.outcome,
        result=freeze(task.result),
        error=task.error,
    )


def wake_of(tx: Draft, engine: Engine, task: TaskRecord) -> Wake:
    wake = task.wake or EMPTY
    value = wake.get("value")
    if wake["reason"] == "submission":
        submission = tx.get(keys.submission(wake["value"]))
        deleted = Answer(
            submission_id=wake["value"], status="unanswered", reason="deleted", detail="Its conversation was deleted."
        )
        value = deleted if submission is None else answer_of(tx, submission)
    elif wake["reason"] == "tasks":
        awaited = tx.get(keys.memo(task.id, *WAIT_MEMO))["value"]
        value = [task_info(engine, each) for each in tx.get_many([keys.task(each) for each in awaited])]
    return Wake(reason=wake["reason"], signal=wake.get("signal"), value=value)
