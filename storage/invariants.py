"""What must hold among a store's rows after every commit.

Rows are taken in key order. Most rules look at one other row, and come back as a `Need`. The rest are tallies, which
grow with unfinished work and not with the store.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final

from . import keys
from .records import (
    INDEXES,
    KINDS_WITH_ATTACHMENTS,
    ConversationRecord,
    DocumentRecord,
    Entry,
    SubmissionRecord,
    TaskRecord,
    attachments_in,
)
from .values import Json

MALFORMED: Final = (TypeError, ValueError, LookupError, AttributeError)
"""What the rules raise on a value of the wrong shape."""

_LIVE_WORK: Final = "unfinished tasks and conversations below it"


@dataclass(frozen=True, slots=True)
class Need:
    """Another row, which must exist and agree. `role` is what that row is to this one."""

    role: str
    key: str
    agrees: Callable[[Any], object] | None = None


Finding = Need | str
"""A string is a fault of the row itself."""


def _is_live(task: TaskRecord) -> bool:
    return task.status != "terminal"


def _is_undecided(task: TaskRecord) -> bool:
    return task.outcome is None


def _number(any_id: str) -> int:
    return keys.from_ordinal(keys.number_of(any_id))


def _record_key(any_id: str) -> str:
    return {"a": keys.ACTORS, "e": "entry/", "s": "submission/", "t": keys.TASKS}.get(
        any_id[0], keys.CONVERSATIONS
    ) + any_id


def _holders_tally(blob_id: str) -> tuple[str, str]:
    """Blobs whose ids start alike share one, so that the tallies do not grow with the store."""
    return keys.holders(blob_id[:3] + "*"), "holders"


def _holds(holder: str, data: Mapping[str, Json]) -> Iterator[Need]:
    return (Need("hold on a blob", keys.holds(holder) + it["blob"]) for it in attachments_in(data) if "blob" in it)


class Invariants:
    def __init__(self) -> None:
        self._clock = {"seq": 0, "next": 0}
        self._highest = {"seq": 0, "next": 0}
        self._stated: Counter[tuple[str, str]] = Counter()
        self._counted: Counter[tuple[str, str]] = Counter()
        """Both by the key of the record that keeps the count, and what is counted."""
        self._deleted: set[str] = set()
        self._runs: set[str] = set()
        self._placed: set[str] = set()
        self._open_calls: dict[tuple[str, str], str] = {}
        """The key of the entry that made each call, by its conversation and id."""

    def of_row(self, key: str, value: Any) -> Iterator[Finding]:
        family, *parts = key.split("/")
        if isinstance(value, ConversationRecord | Entry | SubmissionRecord | TaskRecord):
            if [value.id] != parts:
                yield f"It holds the record of {value.id}."
                return
            self._highest["next"] = max(self._highest["next"], _number(value.id) + 1)
            if family != "conversation":
                yield Need("conversation", keys.conversation(keys.conversation_of(value.id)))
        match family:
            case "conversation":
                yield from self._conversation(key, value)
            case "entry":
                yield from self._entry(key, value)
            case "submission":
                yield from self._submission(value)
            case "task":
                yield from self._task(key, value)
            case "actor":
                if keys.actor_id(value.kind, value.key) != parts[0] or (value.queued and value.task is None):
                    yield "It is another actor's record, or has queued messages and handles none."
                if value.task is not None:
                    yield Need("message", keys.task(value.task), _is_undecided)
            case "document":
                yield from _document(key, value)
            case "revision":
                number = keys.from_ordinal(parts[2])
                yield Need("document", f"document/{parts[0]}/{parts[1]}", lambda found: number <= found.last)
            case "name":
                yield Need("conversation", keys.conversation(value), lambda found: keys.name(found.name) == key)
            case "request":
                yield Need(
                    "submission", keys.submission(value), lambda it: keys.request(parts[0], it.request_id) == key
                )
            case "inbox":
                self._counted[keys.conversation(parts[0]), f"submissions in the lane {parts[1]}"] += 1
                yield Need("submission", keys.submission(value), lambda found: _slot_of(found) == key)
            case "memo":
                yield Need("owner", _record_key(parts[0]))
            case "piece":
                yield Need("task", keys.task(parts[0]), lambda found: keys.from_ordinal(parts[1]) < found.pieces)
            case "field":
                if keys.conversation_of(parts[0]) not in self._deleted:  # There, the task goes first.
                    yield Need("task", keys.task(parts[0]), lambda found: parts[1] in found.apart)
            case "blob":
                yield Need("count of holders", keys.holders(parts[0]))
            case "holders":
                self._stated[_holders_tally(parts[0])] += int(value)
                yield Need("blob", keys.blob(parts[0]))
            case "hold":
                self._counted[_holders_tally(parts[1])] += 1
                yield Need("holder", _record_key(parts[0]))
                yield Need("blob", keys.blob(parts[1]))
            case "usage":
                if not all(min(each.values(), default=0) >= 0 for each in value["models"].values()):
                    yield "It holds a negative usage."
            case "setup":
                if not {"tools", "sections", "settings"} <= value.keys():
                    yield "It is not the setup of a request."
            case "sweep":
                yield Need("conversation", keys.conversation(parts[0]), lambda found: found.deleted)
            case keys.GUARDS:
                if not all(isinstance(each, str) for each in value):
                    yield "It is no list of names."
            case keys.RECLAIM:
                self._highest["seq"] = max(self._highest["seq"], int(value))
            case keys.CLOCK:
                self._clock = {name: int(value[name]) for name in self._clock}
            case _ if family in INDEXES:
                yield Need("record", _record_key(parts[-1]), lambda found: key in _indexes(found))
            case _:
                yield "No such row belongs in a store."

    def of_store(self) -> Iterator[tuple[str, str]]:
        """The key and the fault of each tally that is off, once all rows are in."""
        for key, what in sorted(self._stated | self._counted):
            if (stated := self._stated[key, what]) != (counted := self._counted[key, what]):
                yield key, f"It counts {stated} {what}, and the store has {counted}."
        for (_, call), key in self._open_calls.items():
            yield key, f"Its tool call {call} has no result, and no task that will give one."
        for submission in sorted(self._placed):
            yield keys.submission(submission), "It is placed, but no run will answer it."
        if any(self._clock[name] < highest for name, highest in self._highest.items()):
            yield keys.CLOCK, "It is missing or behind the rows, so new ids would collide with old ones."

    def _conversation(self, key: str, record: ConversationRecord) -> Iterator[Finding]:
        self._state(key, _LIVE_WORK, record.live)
        for lane, (_, _, filled) in record.inbox.items():
            self._state(key, f"submissions in the lane {lane}", filled)
        if record.deleted:
            self._deleted.add(record.id)
        yield from (Need("index row", index) for index in _indexes(record))
        if record.name is not None:
            yield Need("name", keys.name(record.name), lambda found: found == record.id)
        if record.parent:
            yield Need("parent", keys.conversation(record.parent))
        if record.fork:
            yield Need("last inherited entry", keys.entry(record.fork))
        if record.last:
            yield Need("newest entry", keys.entry(record.last))
        if record.run:
            self._runs.add(record.run)
            yield Need("run", keys.task(record.run), _is_undecided)
        if record.compaction:
            yield Need("compaction", keys.task(record.compaction), _is_undecided)
        if record.holds_owner:
            yield from self._owned(record.id, str(record.owner))
            if not record.live:
                yield "It is idle, yet keeps its owner from ending."

    def _entry(self, key: str, entry: Entry) -> Iterator[Finding]:
        self._highest["seq"] = max(self._highest["seq"], entry.seq)
        conversation = entry.conversation_id
        if conversation in self._deleted:  # Only what forks reach is left of it.
            return
        if entry.kind in KINDS_WITH_ATTACHMENTS:
            yield from _holds(entry.id, entry.data)
        if entry.kind == "assistant":
            if "setup" in entry.data:
                yield Need("request's setup", keys.setup(entry.data["setup"]))
            self._open_calls.update({(conversation, call["id"]): key for call in entry.data.get("calls", ())})
        elif entry.kind == "tool_result" and not self._open_calls.pop((conversation, entry.data["call"]), None):
            yield f"It is a result of the call {entry.data['call']}, which was never made or has one already."

    def _submission(self, record: SubmissionRecord) -> Iterator[Finding]:
        if record.status == "queued":
            yield Need("inbox slot", _slot_of(record), lambda found: found == record.id)
            if record.content and record.content["kind"] == "user":
                yield from _holds(record.id, record.content.get("data", {}))
        elif record.status == "placed":
            self._placed.add(record.id)
        if record.request_id is not None:
            request = keys.request(keys.conversation_of(record.id), record.request_id)
            yield Need("request id", request, lambda found: found == record.id)
        if record.entry:
            yield Need("entry", keys.entry(record.entry))
        if record.answer:
            yield Need("answer", keys.entry(record.answer))

    def _task(self, key: str, task: TaskRecord) -> Iterator[Finding]:
        if (task.status in ("completing", "terminal")) == _is_undecided(task):
            yield f"It is {task.status}, with the outcome {task.outcome}."
        self._state(key, _LIVE_WORK, task.live)
        yield from (Need(name, keys.task_fields(task.id) + name) for name in task.apart)
        yield from (Need("index row", index) for index in task.indexes())
        if task.conversation not in self._deleted:  # There, its memos go first.
            yield from (Need("journal", keys.memo(task.id, "step", str(number))) for number in range(task.journal))
        if not _is_live(task):
            return
        yield from (Need("progress", keys.piece(task.id, number)) for number in range(task.pieces))
        if task.owner is not None:
            yield from self._owned(task.id, task.owner)
        elif not task.background:
            self._counted[keys.conversation(task.conversation), _LIVE_WORK] += 1
        if task.status == "waiting" and not task.live:
            yield "It waits for work below it, and has none."
        for awaited in task.awaited_work:
            what, row = ("task", keys.task(awaited)) if awaited[0] == "t" else ("submission", keys.submission(awaited))
            yield Need(f"awaited {what}", row, lambda it: task.id in it.sleepers)
        if task.child_wait:
            self._state(key, "awaited tasks", task.child_wait["left"])
        if task.owner_waits and task.owner and (keys.task(task.owner), "awaited tasks") in self._stated:
            self._counted[keys.task(task.owner), "awaited tasks"] += 1
        if task.id in self._runs:
            self._placed.difference_update(task.state["inputs"])
        if task.owner in self._runs and _is_undecided(task) and isinstance(task.input, dict):
            self._open_calls.pop((task.conversation, str(task.input.get("id"))), None)

    def _owned(self, work: str, owner: str) -> Iterator[Finding]:
        self._counted[keys.task(owner), _LIVE_WORK] += 1
        yield Need("owner", keys.task(owner), _is_live)
        if _number(owner) >= _number(work):  # Which also rules out cycles.
            yield f"It is older than its owner, {owner}."

    def _state(self, key: str, what: str, count: int) -> None:
        if count:
            self._stated[key, what] = int(count)


def _document(key: str, record: DocumentRecord) -> Iterator[Finding]:
    if keys.document(record.owner, record.name) != key:
        yield f"It holds the document {record.name} of {record.owner}."
    if record.owner != "harness":
        yield Need("owner", _record_key(record.owner))
    yield Need("whole revision", keys.revision(record.owner, record.name, record.base), lambda it: it.changes is None)
    for number in range(record.base + 1, record.last + 1):
        yield Need("revision", keys.revision(record.owner, record.name, number), lambda it: it.changes is not None)


def _indexes(record: ConversationRecord | TaskRecord) -> list[str]:
    if isinstance(record, TaskRecord):
        return record.indexes()
    return record.indexes() + ([keys.live(str(record.owner)) + record.id] if record.holds_owner else [])


def _slot_of(record: SubmissionRecord) -> str:
    if record.status != "queued" or record.slot is None:
        raise ValueError("it has no slot in the inbox")
    return keys.inbox_slot(keys.conversation_of(record.id), record.lane, record.slot)
