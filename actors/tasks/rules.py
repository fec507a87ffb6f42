"""What the supervisors need to know of a kind of task. The kernel's own kinds and users' go through the same shell."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from ...storage import RepertoryError
from ...storage.records import TaskRecord
from ..ledger.draft import Draft

if TYPE_CHECKING:
    from .turn import Turn

Decision: TypeAlias = Callable[[Draft, TaskRecord], None]
"""The outcome of a turn: a change that moves the task on. Like any change, it may run more than once."""


@dataclass(frozen=True, slots=True)
class Claim:
    """A place in a limited pool. Tasks that name the same `holder` share one."""

    pool: str
    size: int
    holder: str
    kept_while_awaiting: bool = False
    depth: tuple[int, ...] = ()
    """Work that a task can await is deeper than it, and may use the place that it keeps meanwhile."""


class Blocked(Exception):
    """The installed code cannot run the task. It stays as it is, until the code or its agent changes."""


class EffectLost(RepertoryError):
    """The process that ran a turn's work died. The task is restarted as after a crash."""


class TaskKind(ABC):
    """The methods that take a `tx` run inside the commit that causes them, and are given the task to edit."""

    name: str
    version: int = 1
    graceful: bool = False
    """Whether a closing harness gives a running turn time to finish."""
    only_asks_model: bool = False
    """Such a task casts no doubt on which of the others crashed the process."""

    @abstractmethod
    async def run(self, turn: "Turn") -> Decision:
        """Does the work of the task's present phase."""

    async def abort(self, turn: "Turn") -> None:  # noqa: B027
        """Cleans up, once all that the task owned has ended."""

    def claims(self, task: TaskRecord) -> Sequence[Claim]:
        return ()

    def needs(self, task: TaskRecord) -> Sequence[str]:
        """The keys, besides the task's own, its owner's and its conversation's, that its decisions read."""
        return ()

    def needs_to_start(self, task: TaskRecord) -> Sequence[str]:
        """The keys that a turn reads first. Loading them with its start spares each a trip of its own."""
        return ()

    def obstacle(self, task: TaskRecord) -> str | None:
        """Why it cannot run a task of its own version."""
        return None

    def migrate(self, task: TaskRecord) -> None:  # noqa: B027
        """Brings a task of another version to this one. Raising leaves it blocked."""

    def woke(self, tx: Draft, task: TaskRecord) -> None:  # noqa: B027
        """Its wait or sleep is over. It is pending, and may be decided at once."""

    def marked(self, tx: Draft, task: TaskRecord) -> None:  # noqa: B027
        """It was marked for abort."""

    def decided(self, tx: Draft, task: TaskRecord) -> None:  # noqa: B027
        """It has an outcome, whichever and from whomever."""
