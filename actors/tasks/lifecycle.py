"""The states of a task, and every move between them."""

from collections.abc import Mapping
from typing import Final, Literal

from ...storage.records import TaskRecord, TaskStatus

Event = Literal["start", "advance", "interrupt", "wait", "sleep", "wake", "abort", "decide", "finish"]

LIFECYCLE: Final[Mapping[TaskStatus, Mapping[Event, TaskStatus]]] = {
    "pending": {"start": "running", "abort": "waiting", "decide": "completing"},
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
    "terminal": {},
}


def move(task: TaskRecord, event: Event) -> None:
    try:
        task.status = LIFECYCLE[task.status][event]
    except KeyError:
        raise RuntimeError(f"Task {task.id} is {task.status}, and cannot {event}.") from None
