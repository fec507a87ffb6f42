"""What the built-in tasks store between their attempts. A field at its default is left out."""

import secrets
from collections.abc import Mapping, Sequence

from msgspec import field

from ...storage import Json
from ...storage.records import COMPACTION, TOOL_CALL, Record, TaskRecord
from ..definitions.extension import Replay
from ..definitions.model import Call
from ..definitions.registry import AgentCode
from ..ledger.draft import Draft


class Requesting(Record):
    """How a request to the model has fared so far."""

    failures: int = 0
    deferred: Sequence[Json] = ()
    """The agent's model when a reply was deferred, and the handle to poll."""
    deferred_by: str | None = None
    """The model that has the job, which a hook may have chosen."""
    passed_over: int = 0
    """The models of the agent's list that have failed since the last wait."""
    may_recover: bool = False
    """One of those failed for a passing reason."""

    def handle_for(self, model: str | None) -> Json:
        return self.deferred[1] if self.deferred and self.deferred[0] == model else None


class Asking(Requesting):
    """The phase of a run in which it asks the model."""

    compacted: bool = False
    overflowed: bool = False


class Calling(Record):
    """The phase of a run in which it waits for the calls of one response."""

    calls: str
    """The response's entry."""
    count: int
    terminating: int = 0
    failing: int = 0
    handoff: Sequence[str] = ()
    """The task of the last call that asked for a new context, and its note."""
    in_order: Sequence[str] = ()
    """The tasks that run one at a time, and have no result yet."""

    def note_result(self, task_id: str, result: Mapping[str, Json]) -> None:
        self.terminating += "terminate" in result
        self.failing += "error" in result
        if "handoff" in result and not (self.handoff and self.handoff[0] > task_id):
            self.handoff = (task_id, result["handoff"])
        self.in_order = self.in_order and tuple(each for each in self.in_order if each != task_id)


class Run(Record):
    inputs: Sequence[str]
    """The submissions that it will settle."""
    turns: int = 0
    corrections: int = 0
    """Answers that did not fit the output type."""
    answered_by: int = 0
    """The place in the agent's list of the model that gave the last response. The run stays with it."""
    halvings: int = 0
    """How often a refusal has halved the images and files that are sent."""
    last_calls: str = ""
    """A digest of the calls in the last response."""
    repeats: int = 0
    """The responses in a row that made those very calls, which all failed."""
    phase: Asking | Calling = field(default_factory=Asking)

    @classmethod
    def of(cls, task: TaskRecord) -> "Run":
        own = dict(task.state)
        kind = Calling if "calls" in own else Asking
        phase = kind(**{name: own.pop(name) for name in kind.__struct_fields__ if name in own})
        return cls(**own, phase=phase)

    def save(self, task: TaskRecord) -> None:
        task.state = state = self.as_data()
        state |= state.pop("phase")


class CallState(Record):
    """A call's task has the phases "check" and then "execute", or only "refused". Its input holds the call."""

    passed: Sequence[str] = ()
    """In "check": the `before_tool` hooks that have let it through."""
    parked: str | None = None
    """In "check": the hook that it sleeps for."""
    replay: Replay | None = None
    """In "execute": the tool's policy. With the final arguments, this is the call's intent."""
    queued: bool = False
    """In "execute": it has surely not started."""
    interrupted: bool = False
    """A crash cut it off before an abort reached it."""
    error: str = ""
    """In "refused": the result's code, and its `message`."""
    message: str = ""
    reviewed: Mapping[str, Json] | None = None
    """After an abort: the result, as the `after_tool` hooks left it."""

    @classmethod
    def of(cls, task: TaskRecord) -> "CallState":
        return cls(**task.state or {})

    def save(self, task: TaskRecord) -> None:
        task.state = self.as_data()


class Summarizing(Requesting):
    """A compaction's input has its `reason`, the `window` that the context must fit, and any `instructions`."""

    through: str = ""
    """The last entry that the summary will stand for."""
    shortened: int = 0
    """Its requests that overflowed."""
    cut_off: int = 0
    """Its summaries that were too long."""

    @classmethod
    def of(cls, task: TaskRecord) -> "Summarizing":
        return cls(**task.state or {})

    def save(self, task: TaskRecord) -> None:
        task.state = self.as_data()


def new_call(tx: Draft, owner: TaskRecord, call: Call) -> TaskRecord:
    """The task of a call that a run makes, or that another call makes with `ctx.call`. It is not yet in the tree."""
    task = TaskRecord(tx.new_id("t", owner.conversation), TOOL_CALL, "pending", "check", owner=owner.id)
    task.input = {"id": call.id or task.id, "name": call.name, "arguments": call.arguments}
    task.key, task.metadata = secrets.token_hex(16), owner.metadata
    nested = owner.kind == TOOL_CALL
    if any(depth := [tx.conversation(owner.conversation).depth, depth_of(owner)[1] + 1 if nested else 0]):
        task.input["depth"] = depth
    if nested:
        task.input |= {"nested": True, "run": run_of(owner)}
    return task


def inputs_of(run: TaskRecord) -> Sequence[str]:
    inputs: Sequence[str] = run.state["inputs"]
    return inputs


def call_in(task: TaskRecord) -> Call:
    return Call(task.input["name"], task.input["arguments"], task.input["id"])


def is_nested(call: TaskRecord) -> bool:
    return "nested" in call.input


def depth_of(call: TaskRecord) -> tuple[int, ...]:
    """The number of conversations above it, and of calls above it in its own."""
    return tuple(call.input.get("depth", (0, 0)))


def run_of(task: TaskRecord) -> str:
    """The run that a call counts under. Any other task counts by itself."""
    return str(task.input.get("run", task.owner) if task.kind == TOOL_CALL else task.id)


def new_compaction(
    tx: Draft, conversation_id: str, code: AgentCode, reason: str, window: int | None, instructions: str | None = None
) -> TaskRecord:
    task = TaskRecord(tx.new_id("t", conversation_id), COMPACTION, "pending", background=reason == "background")
    task.input = {"reason": reason, "window": window, "instructions": instructions, "extensions": code.extensions}
    return task
