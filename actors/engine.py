"""One start of a task's code, and its right to commit."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from ..storage import keys
from ..storage.records import TaskRecord
from .errors import Superseded
from .ledger.draft import Draft
from .supervision.runtime import Runtime

Result = TypeVar("Result")


@dataclass(slots=True)
class Reclaim:
    """A task that gave up its places while it awaited other work wants them back."""

    task: TaskRecord
    granted: asyncio.Event


class Turn:
    __slots__ = ("over", "revoked", "runtime", "task")

    def __init__(self, runtime: Runtime, task: TaskRecord) -> None:
        self.runtime = runtime
        self.task = task
        """As committed when the turn began."""
        self.over = False
        self.revoked = False
        """It was cut off, by an abort, a timeout or a close, and its code may still be running."""

    def part(self) -> "Turn":
        """A right to commit that can be revoked by itself, for code that has a timeout."""
        return Turn(self.runtime, self.task)

    def is_current(self, tx: Draft) -> bool:
        task: TaskRecord | None = tx.get(keys.task(self.task.id))
        return task is not None and task.status == "running" and task.turn == self.task.turn

    def check(self, tx: Draft) -> None:
        if self.revoked or not self.is_current(tx):
            raise Superseded(
                f"This step of task {self.task.id} was aborted, timed out or has finished, so its context can no "
                "longer commit. Let the cancellation through, and start work that outlives a step as a task."
            )

    def commit(
        self, change: Callable[[Draft], Result], *, needs: Sequence[str] = (), kernel: bool = False
    ) -> "asyncio.Future[Result]":
        def fenced(tx: Draft) -> Result:
            self.check(tx)
            return change(tx)

        return self.runtime.line.commit(fenced, needs=(keys.task(self.task.id), *needs), kernel=kernel)

    @contextlib.asynccontextmanager
    async def awaiting(self, check: Callable[[Draft], None]) -> AsyncIterator[None]:
        """Records that the code only waits for other work, so it is not blamed for a crash and holds no run's place."""

        def begin(tx: Draft) -> None:
            check(tx)
            tx.edit_task(self.task.id).awaiting += 1
            counted.append(tx.seq)

        def end(tx: Draft) -> None:
            if counted and self.is_current(tx) and tx.task(self.task.id).awaiting:
                tx.edit_task(self.task.id).awaiting -= 1

        counted: list[int] = []
        line = self.runtime.line
        try:
            await self.commit(begin, kernel=True)
            yield
        finally:
            if not self.revoked and line.error is None:
                await line.commit(end, kernel=True)
                if self.runtime.tree.kinds[self.task.kind].claims(self.task):
                    reclaim = Reclaim(self.task, asyncio.Event())
                    line.system.tell(self.runtime.supervisor, reclaim)
                    await reclaim.granted.wait()


current_turn: ContextVar[Turn | None] = ContextVar("repertory_turn", default=None)
