"""The states of a task, every move between them, and the say that its kind has in those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final, Literal

from ...storage.records import TaskRecord, TaskStatus
from ..ledger.draft import Draft

Event = Literal["start", "advance", "interrupt", "wait", "sleep", "wake", "abort", "decide", "finish", "retry"]

LIFECYCLE: Final[Mapping[TaskStatus, Mapping[Event, TaskStatus]]] = {
    "pending": {"start": "running", "sleep": "sleeping", "abort": "waiting", "decide": "completing"},
    "running": {
        "advance": "pending",
        "interrupt": "pending",  # It resumes from its last commit.
        "wait": "waiting",
        "sleep": "sleeping",
        "abort": "waiting",  # For all that it owns to end, before its own abort handler runs.
        "decide": "completing",
    },
    "waiting": {"wake": "pending", "abort": "waiting"},
    "sleeping": {"wake": "pending", "abort": "waiting"},
    "completing": {"abort": "completing", "finish": "terminal"},
    "terminal": {"retry": "pending"},  # Only after a fault.
}


def move(task: TaskRecord, event: Event) -> None:
    try:
        task.status = LIFECYCLE[task.status][event]
    except KeyError:
        raise RuntimeError(f"Task {task.id} is {task.status}, and cannot {event}.") from None


@dataclass(frozen=True, slots=True)
class Claim:
    """A place in a limited pool. Tasks that name the same `holder` share one."""

    pool: str
    size: int
    holder: str
    kept_while_waiting: bool = False
    depth: tuple[int, ...] = ()
    """Work that a task can await is deeper than it, and may use the place that it keeps meanwhile."""


class TaskRules:
    """The methods that take a `tx` run inside the commit that causes them, and are given the task to edit."""

    name: str
    version: int = 1

    def claims(self, task: TaskRecord) -> Sequence[Claim]:
        return ()

    def obstacle(self, task: TaskRecord) -> str | None:
        """Why it cannot run a task of its own version."""
        return None

    def woke(self, tx: Draft, task: TaskRecord) -> None:
        """Its wait or sleep is over. It is pending, and may be decided at once."""

    def retried(self, tx: Draft, task: TaskRecord) -> None:
        """It had faulted, and is pending again."""

    def marked(self, tx: Draft, task: TaskRecord) -> None:
        """It was marked for abort."""

    def decided(self, tx: Draft, task: TaskRecord) -> None:
        """It has an outcome, whichever and from whomever."""
