"""What a store holds. A record's body is a msgpack map of its fields, which may leave out those at their defaults.

A committed record is never changed: a commit edits a copy. Field values are JSON data, and are replaced, never mutated.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, Literal

from msgspec import Struct, msgpack, to_builtins
from msgspec.structs import replace

from . import keys
from .errors import StorageCorrupt
from .values import EMPTY, FrozenDict, FrozenList, Json, pack, plain_scalar, unpack

TaskStatus = Literal["pending", "running", "waiting", "sleeping", "completing", "terminal"]
Outcome = Literal["completed", "failed", "aborted", "faulted", "orphaned"]
SubmissionStatus = Literal["queued", "placed", "done", "unanswered"]
Lane = Literal["follow_up", "steer", "write"]
ForkPolicy = Literal["as_of", "current", "initial"]


KINDS_WITH_ATTACHMENTS: Final = ("user", "tool_result")
ATTACHMENTS: Final = ("images", "files")
"""The lists in the data of an input or a result. An item has a `media_type`, perhaps a `name`, and its bytes in base64:
as its own `data`, or else in the row of its `blob`, with their `size`."""

LARGE_BYTES: Final = 8192
"""A value that takes more is worth a row of its own."""


def attachments_in(data: Mapping[str, Json]) -> list[Mapping[str, Json]]:
    return [*data.get("images", ()), *data.get("files", ())]


def map_attachments(data: Mapping[str, Json], change: Callable[[Json], Json]) -> Mapping[str, Json]:
    changed = {name: FrozenList(map(change, data[name])) for name in ATTACHMENTS if name in data}
    return FrozenDict(data, **changed) if changed else data


def by_reference(item: Mapping[str, Json], store: Callable[[str], str]) -> Mapping[str, Json]:
    """An attachment without its bytes, if they are large. `store` takes them, and gives the id of their blob."""
    if len(content := item.get("data", "")) <= LARGE_BYTES:
        return item
    described = {name: value for name, value in item.items() if name != "data"}
    return FrozenDict(described, size=len(content) // 4 * 3 - content[-2:].count("="), blob=store(content))


@dataclass(frozen=True, slots=True)
class Entry:
    """One row of a transcript.

    `kind` is "user", "assistant", "tool_result", "system", "reset", "compaction" or the app's own. `data` holds:

    - user: `images`, `files`
    - assistant: `calls` (each `id`, `name`, `arguments`), `thinking`, `model`, `usage`, `native`, `truncated`
    - tool_result: `call` (the call's id), `name`, `details`, `images`, `files`
    - system: `sections` (name to new text, or None for a section that is gone)
    - compaction: `through` (the id of the last entry that the summary stands for)
    """

    id: str
    seq: int
    """The number of the commit that stored it."""
    time: float
    kind: str
    text: str = ""
    error: str | None = None
    data: Mapping[str, Json] = field(default_factory=lambda: EMPTY)

    @property
    def conversation_id(self) -> str:
        """The conversation that wrote it, which for an inherited entry is not the fork that shows it."""
        return keys.conversation_of(self.id)


class Record(Struct, omit_defaults=True, gc=False):
    """Made, copied and encoded in C. It holds only data, so no circle runs through it and the collector can skip it."""

    def as_data(self) -> Json:
        """Its fields that are not at their defaults."""
        return to_builtins(self, enc_hook=plain_scalar)


class ConversationRecord(Record):
    id: str
    created: float
    name: str | None = None
    metadata: Mapping[str, Json] = EMPTY
    own_metadata: Sequence[str] = ()
    """Of a subagent: the keys that its creator set, which no sender's metadata overrides."""
    fork: str | None = None
    """The last inherited entry."""
    source: str | None = None
    """The conversation that it is a fork of, or "" if it is none. Format 1 did not record it."""
    parent: str | None = None
    """The conversation whose task created this one."""
    owner: str | None = None
    """That task, unless this one is in the background."""
    depth: int = 0
    updated: float | None = None
    """When an entry was last added, or one of the app's documents changed."""
    active: float | None = None
    """Its place in the order of activity, if that is no longer `created`. It lags `updated`, to spare writes."""
    last: str | None = None
    """Its own newest entry."""
    floor: str | None = None
    """The model no longer sees entries up to this id, since its own latest reset or compaction."""
    run: str | None = None
    unanswered: Sequence[str] = ()
    """The submissions that `retry()` would answer, since the last run failed or was aborted."""
    stopped: Mapping[str, str] | None = None
    """The `run_id`, `reason` and `detail` of that run, until the next one or a reset."""
    compaction: str | None = None
    """The live compaction that was started automatically."""
    live: int = 0
    """Unfinished foreground tasks that it owns directly."""
    holds_owner: bool = False
    """Whether it counts among its owner's live work."""
    inbox: Mapping[str, Sequence[int]] = EMPTY
    """For each lane in use: its first slot, the slot after its last, and how many of them are filled."""
    resets_from: int = 0
    """The slots of the write lane before this one are known to hold no reset."""
    usage: Mapping[str, float] = EMPTY
    usage_below: Mapping[str, float] = EMPTY
    busy_subagents: Sequence[str] = ()
    """Foreground subagents below it that are busy again after their owner's end. An abort reaches them too."""
    deleted: bool = False
    """Gone for users. Its entries and document history stay while a fork reaches them."""

    def indexes(self) -> list[str]:
        """The index rows that list it. A deleted one has no metadata or parent, and is listed only as a fork."""
        prefixes = [keys.tagged(name, value) for name, value in self.metadata.items()]
        if self.parent:
            prefixes.append(keys.children(self.parent))
        if self.fork:
            prefixes.append(keys.forks(keys.conversation_of(self.fork)))
        return [prefix + self.id for prefix in prefixes] + self.activity_indexes()

    def activity_indexes(self) -> list[str]:
        """Those of its index rows that move with `active`."""
        if self.parent or self.deleted or keys.is_home(self.id):
            return []
        place = f"{keys.millisecond(self.active or self.created)}/{self.id}"
        return [keys.by_activity(*tag) + place for tag in [(), *self.metadata.items()]]


class SubmissionRecord(Record):
    id: str
    status: SubmissionStatus
    lane: Lane = "follow_up"
    content: Mapping[str, Json] | None = None
    """While queued: the `kind`, `text` and `data` of the entry to be."""
    slot: int | None = None
    request_id: str | None = None
    digest: str | None = None
    """Of the content, to tell a retry from a conflict."""
    metadata: Mapping[str, Json] = EMPTY
    entry: str | None = None
    answer: str | None = None
    reason: str | None = None
    detail: str | None = None
    sleepers: Sequence[str] = ()
    """Tasks to wake when it settles."""
    delivery: Mapping[str, Json] | None = None
    """The `kind`, `version`, `phase` and `input` of a task to create when it settles. It stays for a retry."""

    @property
    def settled(self) -> bool:
        return self.status in ("done", "unanswered")


class TaskRecord(Record):
    id: str
    kind: str
    status: TaskStatus
    phase: str | None = None
    version: int = 1
    owner: str | None = None
    """The owning task. With none, its conversation owns it."""
    background: bool = False
    input: Json = None
    state: Json = None
    metadata: Mapping[str, Json] = EMPTY
    """Added to its conversation's."""
    key: str | None = None
    """The idempotency key."""
    attempt: int = 0
    """Counts starts. Only the code that was started as this attempt may commit for the task."""
    checkpoints: int = 0
    """Counts finished phases, and a call's sleeps."""
    interrupted: bool = False
    """The present phase was started before, and cut off."""
    crashes: int = 0
    """Crashes since it last made progress."""
    inline_waits: int = 0
    """Waits for other work that its running code is in."""
    abort: Literal["marked", "handling"] | None = None
    supervises: bool = False
    """An abort stops at it, and its handler ends its children. Only it may start one of them again."""
    live: int = 0
    """Unfinished tasks and busy conversations that it owns."""
    owner_waits: bool = False
    """Its owner's wait includes it."""
    child_wait: Mapping[str, Json] | None = None
    """While waiting: `policy`, and how many tasks are `left`."""
    sleep: Mapping[str, Json] | None = None
    """While sleeping: any of `until`, `signal`, `submission`, `details`; or the task that it comes `after`.

    A function that is parked, or waits for its next try, has `resume`, and any of `until`, `signals` and `awaits`.
    `timed` lists what it awaits with a timeout.
    """
    wake: Mapping[str, Json] | None = None
    early_signals: int = 0
    """The signals in its mailbox, which came before it slept on them."""
    sleepers: Sequence[str] = ()
    """Tasks to wake when it ends."""
    journal: int = 0
    """The rows in the journal of its present phase."""
    numbered_calls: bool = False
    """Its present phase began in format 1, which knew a call with no key by its order, and had no journal."""
    failures: int = 0
    """The tries that raised since it last made progress."""
    pieces: int = 0
    outcome: Outcome | None = None
    result: Json = None
    error: str | None = None
    traceback: str | None = None
    dead_letter: bool = False
    """It is a told message whose handler failed, and that nobody has resent or dropped."""
    started: float | None = None
    """When it was created. Format 1 did not record it."""
    ended: float | None = None
    usage: Mapping[str, float] = EMPTY
    """Of a run or a compaction: that of its own requests."""
    tags: Mapping[str, Json] | None = None
    """Once it has ended and is listed: its metadata over its conversation's. Format 1 did not record it."""
    call: Sequence[str] = ()
    """Of a tool call that has ended: the call's id and the tool's name."""
    apart: Mapping[str, int] = EMPTY
    """The fields that have rows of their own, with the size of each. `decode` alone leaves them None."""
    values_apart: Mapping[str, Json] = EMPTY
    """In memory only: what those rows hold, to tell whether a field has been replaced."""

    @property
    def conversation(self) -> str:
        return keys.conversation_of(self.id)

    def is_stored_apart(self, name: str) -> bool:
        return name in self.apart and getattr(self, name) is self.values_apart.get(name)

    @property
    def ready(self) -> bool:
        """Whether it needs a supervisor's attention after a restart."""
        return self.status in ("pending", "running") or (self.status == "completing" and not self.live)

    @property
    def awaited_signals(self) -> Sequence[str]:
        sleep = self.sleep or EMPTY
        return [sleep["signal"]] if "signal" in sleep else list(sleep.get("signals", ()))

    @property
    def awaited_work(self) -> Sequence[str]:
        """The submissions and tasks whose end wakes it."""
        sleep = self.sleep or EMPTY
        return [sleep["submission"]] if "submission" in sleep else list(sleep.get("awaits", ()))

    @property
    def is_listed(self) -> bool:
        """Whether the history has it. Of calls, messages and the kernel's other tasks, it has those that faulted."""
        return self.kind in (RUN, COMPACTION) or not self.kind.startswith("repertory.") or self.outcome == "faulted"

    @property
    def reason(self) -> str | None:
        """A code for why it did not complete."""
        if self.outcome in (None, "completed"):
            return None
        has_code = (self.kind == RUN or self.outcome == "faulted") and isinstance(self.result, str)
        return self.result if has_code else self.outcome

    @property
    def ending(self) -> Literal["done", "failed", "aborted"]:
        """How the history files its outcome. A reset is somebody's wish, and no failure."""
        return "done" if self.outcome == "completed" else "aborted" if self.reason in ("aborted", "reset") else "failed"

    def _history_rows(self) -> list[str]:
        facets = ["all/"] if (reason := self.reason) is None else ["all/", keys.reason(reason)]
        if self.tags is None or len(self.tags) > MOST_INDEXED_TAGS:
            facets.append("untagged/")
        elif self.tags:
            facets += [keys.tagged(name, value) for name, value in self.tags.items()]
        prefix = keys.ended("run" if self.kind == RUN else "task", self.ending, "")
        place = f"{keys.millisecond(self.ended or 0)}/{self.id}"
        return [prefix + facet + place for facet in facets]

    def indexes(self) -> list[str]:
        """The index rows that list it in its present state."""
        if self.status == "terminal":
            rows = self._history_rows() if self.is_listed else []
            return [*rows, keys.DEAD_LETTERS + self.id] if self.dead_letter else rows
        rows = [keys.live(self.owner or self.conversation) + self.id, *self.status_indexes()]
        if self.kind == RUN:
            rows.append(f"{keys.RUNS}{keys.millisecond(self.started or 0)}/{self.id}")
        return rows

    def status_indexes(self) -> list[str]:
        """Those of its index rows that come and go before it ends."""
        if self.ready:
            return [keys.READY + self.id]
        if not self.sleep:
            return []
        rows = [keys.sleepers(name) + self.id for name in self.awaited_signals]
        return [keys.timer(self.sleep["until"]) + self.id, *rows] if "until" in self.sleep else rows


MOST_INDEXED_TAGS: Final = 16

RUN: Final = "repertory.run"
TOOL_CALL: Final = "repertory.tool"
COMPACTION: Final = "repertory.compaction"
MESSAGE: Final = "repertory.message"
"""The kind of task that a message to an actor is."""
SCHEDULE: Final = "repertory.schedule"
RELAY: Final = "repertory.relay"
"""Carries messages to another partition."""
ASK: Final = "repertory.ask"
"""Waits for a reply from another partition."""


class ActorRecord(Record):
    """One of the users' actors. Its state is a document, and each of its messages is a task."""

    kind: str
    key: str
    since: str
    """Delayed messages with a lower id were sent to an earlier actor of this key, which was deleted."""
    task: str | None = None
    """The message that is being handled."""
    queued: int = 0


class DocumentRecord(Record):
    """A document's value is revision `base`, which is whole, with the changes up to revision `last` applied."""

    owner: str
    name: str
    version: int = 1
    fork: ForkPolicy = "current"
    history: bool = False
    """Whether the revisions before `base`, back to 0, are kept."""
    base: int = 0
    last: int = 0
    base_bytes: int = 0
    change_bytes: int = 0
    value: Json = None
    """In memory only: the value, once it has been put together."""


class RevisionRecord(Record):
    seq: int
    base: int = 0
    version: int = 1
    value: Json = None
    changes: Sequence[Json] | None = None
    """Operations on the revision before. None in a revision that holds the whole `value`."""


class LargeValue(Record):
    """A value that has a row to itself."""

    value: Json


RECORDS: Final[Mapping[str, type[Any]]] = {
    "conversation": ConversationRecord,
    "entry": Entry,
    "submission": SubmissionRecord,
    "task": TaskRecord,
    "actor": ActorRecord,
    "document": DocumentRecord,
    "revision": RevisionRecord,
    "blob": LargeValue,
    "field": LargeValue,
}
INDEXES: Final = frozenset(
    {"live", "run", "ready", "timer", "signal", "dead", "ended", "child", "fork", "tag", "active"}
)

_encode_struct: Final = msgpack.Encoder(enc_hook=plain_scalar).encode
_SHORTER_HEADERS: Final = {bytes([0xDE, 0, size]): bytes([0x80 + size]) for size in range(16)}


def _encode_record(record: object) -> bytes:
    """In msgpack's shortest form, like `pack`, so that a row has the same bytes after a trip through JSON.

    msgspec chooses a map's header before it leaves out the defaults.
    """
    body = _encode_struct(record)
    header = _SHORTER_HEADERS.get(body[:3])
    return header + body[3:] if header else body


def _encode_task(task: TaskRecord) -> bytes:
    if task.apart:
        task = replace(task, values_apart=EMPTY, **dict.fromkeys(filter(task.is_stored_apart, task.apart)))
    return _encode_record(task)


ENCODERS: Final[Mapping[type, Callable[[Any], bytes]]] = dict.fromkeys(RECORDS.values(), _encode_record) | {
    TaskRecord: _encode_task,
    DocumentRecord: lambda document: _encode_record(replace(document, value=None)),
}


def encode(value: object) -> bytes:
    """The body of a row that holds a record or plain data."""
    return ENCODERS.get(type(value), pack)(value)


def decode(key: str, body: bytes) -> Any:
    """The record or plain data in a row."""
    record_type = RECORDS.get(keys.family(key))
    try:
        value = unpack(body)
        return value if record_type is None else record_type(**value)
    except (ValueError, TypeError, AttributeError) as error:
        raise StorageCorrupt(
            f"The stored row {key} cannot be read ({error}). Run `repertory verify`, and restore from a backup.", key
        ) from error
