"""What the Ledger receives and sends."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from thespian.actors import ActorAddress

from ...storage.records import TaskRecord
from .draft import Draft


class Commit(Struct, eq=False):
    """Run `change` in the Ledger, and store what it writes."""

    change: Callable[[Draft], Any]
    future: "asyncio.Future[Any] | None" = None
    """Gets the outcome. With none, the sender gets a `CommitFailed` if the change fails."""
    needs: Sequence[str] = ()
    """Keys that the change will read. A group's are loaded in one trip."""
    insistent: bool = False
    """It holds an outcome that cannot be had again, so a rejection is retried."""
    new_work: bool = False
    """It yields to work in progress, so that a burst of submissions holds up no abort."""
    conversation: str | None = None
    """It never overtakes this conversation's new work, which an abort has to withdraw."""
    about: Any = None
    """For the sender's own use."""
    sender: ActorAddress = None
    rejections: int = 0

    def refuse(self, error: BaseException) -> None:
        if self.future is not None and not self.future.done():
            self.future.set_exception(error)


class CommitFailed(Struct):
    commit: Commit
    error: BaseException


class Subscribe(Struct):
    """The sender wants a `TasksChanged` for every group from now on."""


class TasksChanged(Struct):
    """The tasks that a stored group changed, as they now stand."""

    tasks: Sequence[TaskRecord]


class Drain(Struct):
    """Sets `done` once every admitted commit has settled."""

    done: asyncio.Event
