"""One change's reads and writes, before they are committed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from ...storage import keys
from ...storage.records import ConversationRecord, Entry, SubmissionRecord, TaskRecord
from ..errors import NotFound
from .view import View, WritesInOrder, remember


class Draft:
    """The kernel's side of a transaction. It sees its own writes; users get it behind `Transaction`.

    A record that is read belongs to the Ledger. To change one, take a private copy from an `edit_` method.
    """

    __slots__ = (
        "_added",
        "_in_order",
        "_indexed",
        "events",
        "now",
        "numbers",
        "partition",
        "seq",
        "tasks",
        "topics",
        "view",
        "writes",
    )

    def __init__(self, view: View, seq: int, now: float, partition: int | None, numbers: Iterator[int]) -> None:
        self.view = view
        self.seq = seq
        self.now = now
        self.partition = partition
        self.numbers = numbers
        self.writes: dict[str, Any] = {}
        """None deletes a row."""
        self.tasks: dict[str, TaskRecord] = {}
        """The tasks among the writes, by id."""
        self.events: list[object] = []
        """What subscribers are told."""
        self.topics: list[str] = []
        """Whoever waits on one of these looks again."""
        self._indexed: dict[str, TaskRecord] = {}
        """The tasks as the index rows have them."""
        self._added: list[TaskRecord] = []
        """The tasks that may have begun or ended since the last scan."""
        self._in_order: WritesInOrder | None = None

    def get(self, key: str) -> Any:
        return self.writes[key] if key in self.writes else self.view.get(key)

    def get_unless_damaged(self, key: str) -> Any:
        """For a row that the change can do without. A damaged one is reported, and reads as None."""
        return self.writes[key] if key in self.writes else self.view.get_unless_damaged(key)

    def get_many(self, wanted: Sequence[str]) -> list[Any]:
        self.view.require([key for key in wanted if key not in self.writes])
        return [self.get(key) for key in wanted]

    def scan(self, prefix: str) -> dict[str, Any]:
        """The rows under a prefix, in key order. It always goes to storage, so keep it off the path of a plain run.

        The index of live tasks is up to date. The other indexes of tasks follow only at the end of the change.
        """
        rows = self.view.scan(prefix)
        if self.writes:
            self._index(self._added)
            self._added.clear()
            self._in_order = self._in_order or WritesInOrder(self.writes)
            rows.update(self._in_order.under(prefix))
        return {key: rows[key] for key in sorted(rows) if rows[key] is not None}

    def walk(self, starts: Sequence[str], visit: Callable[["Draft", str], Sequence[str]]) -> list[str]:
        """The ids reached from `starts`, breadth first, each once."""
        reached = list(seen := dict.fromkeys(starts))
        for each in reached:
            new = dict.fromkeys(found for found in visit(self, each) if found not in seen)
            seen |= new
            reached += new
        return reached

    def put(self, key: str, value: Any) -> None:
        self.writes[key] = value

    def delete(self, key: str) -> None:
        self.writes[key] = None

    def assume_absent(self, key: str) -> None:
        """Spares a later read the trip to storage, for a key that holds an id which this draft made."""
        remember(self.view.cache, key, None, 0)

    def new_id(self, kind: keys.IdKind, conversation: str) -> str:
        return keys.member_id(kind, conversation, next(self.numbers))

    def conversation(self, conversation_id: str) -> ConversationRecord:
        record: ConversationRecord | None = self.get(keys.CONVERSATIONS + conversation_id)
        if record is None or record.deleted:
            raise _not_found("conversation", conversation_id)
        return record

    def entry(self, entry_id: str) -> Entry:
        record: Entry | None = self.get(keys.entry(entry_id))
        if record is None:
            raise _not_found("entry", entry_id)
        return record

    def submission(self, submission_id: str) -> SubmissionRecord:
        record: SubmissionRecord | None = self.get(keys.submission(submission_id))
        if record is None:
            raise _not_found("submission", submission_id)
        return record

    def task(self, task_id: str) -> TaskRecord:
        record: TaskRecord | None = self.get(keys.TASKS + task_id)
        if record is None:
            raise _not_found("task", task_id)
        return record

    def edit_conversation(self, conversation_id: str) -> ConversationRecord:
        key = keys.CONVERSATIONS + conversation_id
        record: ConversationRecord | None = self.writes.get(key)
        if record is None or record.deleted:
            record = self.writes[key] = replace(self.conversation(conversation_id))
        return record

    def edit_submission(self, submission_id: str) -> SubmissionRecord:
        key, record = keys.submission(submission_id), self.submission(submission_id)
        if key not in self.writes:
            record = self.writes[key] = replace(record)
        return record

    def edit_task(self, task_id: str) -> TaskRecord:
        task = self.tasks.get(task_id)
        if task is None:
            self._indexed[task_id] = before = self.task(task_id)
            task = self.add_task(replace(before))
        return task

    def add_task(self, task: TaskRecord) -> TaskRecord:
        if (replaced := self.tasks.get(task.id)) is not None:
            task.apart, task.values_apart = replaced.apart, replaced.values_apart
        self.tasks[task.id] = self.writes[keys.TASKS + task.id] = task
        self._added.append(task)
        return task

    def index_tasks(self) -> None:
        """Brings the index rows in line with the tasks as they now stand, so that no other code has to."""
        self._index(self.tasks.values())

    def _index(self, tasks: Iterable[TaskRecord]) -> None:
        for task in tasks:
            if (before := self._indexed.get(task.id)) is None:
                old, new = [], task.indexes()
            elif before.status == "terminal" or task.status == "terminal":
                old, new = before.indexes(), task.indexes()
            else:  # A live task's other rows follow from fields that are set once.
                old, new = before.status_indexes(), task.status_indexes()
            if old != new:
                self._indexed[task.id] = replace(task)
                for key in old:
                    if key not in new:
                        self.writes[key] = None
                for key in new:
                    if key not in old:
                        self.writes[key] = True


def _not_found(what: str, missing_id: str) -> NotFound:
    return NotFound(f"This store has no {what} {missing_id}. The id is wrong, or it was deleted or pruned.")
