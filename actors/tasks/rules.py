"""What the ownership tree needs to know of a kind of task."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...storage.records import TaskRecord
from ..ledger.draft import Draft


@dataclass(frozen=True, slots=True)
class Claim:
    """A place in a limited pool. Tasks that name the same `holder` share one."""

    pool: str
    size: int
    holder: str
    kept_while_awaiting: bool = False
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

    def marked(self, tx: Draft, task: TaskRecord) -> None:
        """It was marked for abort."""

    def decided(self, tx: Draft, task: TaskRecord) -> None:
        """It has an outcome, whichever and from whomever."""
