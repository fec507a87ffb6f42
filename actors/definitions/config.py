"""What all of a harness's supervisors and tasks share."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from thespian.actors import ActorAddress

from ...storage import RepertoryError
from ..errors import describe
from ..ledger.line import Line
from .circles import InlineWaits
from .tree import Tree

log = logging.getLogger("repertory")


@dataclass(frozen=True, slots=True)
class Report:
    """Something went wrong that no caller is there to be told of."""

    kind: Literal[
        "faulted",
        "tool",
        "hook",
        "restarted",
        "interrupted",
        "restart_limit",
        "blocked",
        "abandoned",
        "damaged",
        "poisoned",
    ]
    message: str
    task_id: str | None = None
    error: BaseException | None = None


@dataclass(slots=True)
class Runtime:
    line: Line
    tree: Tree
    restart_limit: int
    on_report: Callable[[Report], object] | None
    shown_errors: tuple[type[BaseException], ...]
    supervisor: ActorAddress = None
    holds: dict[str, str] = field(default_factory=dict)
    """Why each pending task has not started. The root supervisor writes it; `inspect` reads it."""
    blocked: dict[str, str] = field(default_factory=dict)
    """Why each of those that need other code cannot run."""
    code_changes: int = 0
    queued: dict[str, Callable[[], str]] = field(default_factory=dict)
    """Why each call that waits for a worker has none."""
    last_executing: list[str] = field(default_factory=list)
    """The tasks that were running code when the process last died."""
    damage: dict[str, RepertoryError] = field(default_factory=dict)
    """Conversations with a task that cannot be moved on. Their waiters get the error."""
    inline_waits: InlineWaits = field(default_factory=InlineWaits)

    def report(self, report: Report) -> None:
        level = logging.WARNING if report.kind in ("restarted", "blocked") else logging.ERROR
        log.log(level, "%s", report.message, exc_info=report.error)
        if self.on_report is not None:
            try:
                self.on_report(report)
            except Exception:
                log.exception("The report callback raised")

    def conceal(self, error: BaseException, task_id: str) -> str:
        """An error as a model, a store or a caller may see it. Its text may hold a key, and is for reports alone."""
        if isinstance(error, (RepertoryError, *self.shown_errors)):
            return describe(error)
        return f"{type(error).__name__} (reference {task_id})"

    def give_up(self, conversation_id: str, task_id: str, error: BaseException) -> None:
        """Even the commit that would have ended the task failed, which takes a damaged row."""
        message = f"Task {task_id} cannot go on: {error}"
        self.damage[conversation_id] = error if isinstance(error, RepertoryError) else RepertoryError(message)
        self.report(Report("damaged", message, task_id, error))
        self.line.feed.announce_all()
