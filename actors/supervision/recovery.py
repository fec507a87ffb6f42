"""Putting interrupted work back on its feet, and ending work that keeps killing its process.

A crash counts against every task that was running code, since nobody knows which one caused it. But only a task that
crashed with no other suspect beside it is ever ended. So that one does, tasks that are a crash away from the limit
take turns (see `Probation`).
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Final, TypeVar

from ...storage import StorageCorrupt, keys
from ...storage.protocol import pages
from ...storage.records import TaskRecord
from ..errors import describe
from ..ledger.draft import Draft
from ..ledger.messages import Commit
from .runtime import Report, Runtime

Result = TypeVar("Result")

RESTART_LIMIT: Final = "restart_limit"
PROBATION_SECONDS: Final = 30.0


async def reconcile(runtime: Runtime) -> list[TaskRecord]:
    """Turns the tasks that were running into pending ones. Returns all that now need a supervisor."""
    line = runtime.line
    ids = [keys.last_part(key) async for page in pages(line.storage, keys.READY) for key, _ in page]
    reads = [line.commit(partial(Draft.task, task_id=each), needs=[keys.task(each)]) for each in ids]
    tasks = {task.id: task for task in await _undamaged(runtime, ids, reads)}
    running = [task for task in tasks.values() if task.status == "running"]
    executing = [task for task in running if not task.awaiting]
    suspects = [task for task in executing if task.crashes] or executing
    culprit = suspects[0].id if len(suspects) == 1 else None

    def recover(tx: Draft, task_id: str) -> Sequence[TaskRecord]:
        if tx.task(task_id).status != "running":  # A rejection let the culprit go first, and its end aborted this one.
            return ()
        task = tx.edit_task(task_id)
        _count_crash(runtime, tx, task, "its process died", counts=not task.awaiting, certain=task_id == culprit)
        return list(tx.tasks.values())

    ids = [task.id for task in running]
    # The culprit goes last: ending it may abort others, which must be pending by then.
    ids.sort(key=lambda task_id: task_id == culprit)
    commits = [line.commit(partial(recover, task_id=each), needs=[keys.task(each)], kernel=True) for each in ids]
    for changed in await _undamaged(runtime, ids, commits):
        tasks.update((task.id, task) for task in changed)
    if culprit is not None and tasks[culprit].result == RESTART_LIMIT:
        runtime.report(Report("restart_limit", f"Task {culprit}: {tasks[culprit].error}", culprit))
    return [task for task in tasks.values() if task.ready]


def restart(runtime: Runtime, task: TaskRecord, cause: BaseException) -> Commit:
    """The commit that restarts a task whose actor or worker failed while the process lived on."""

    def change(tx: Draft) -> None:
        now = tx.task(task.id)
        if now.status == "running" and now.turn == task.turn:
            _count_crash(runtime, tx, tx.edit_task(task.id), describe(cause), counts=True, certain=True)

    last = task.crashes + 1 >= runtime.restart_limit
    fate = "has reached the restart limit" if last else "is restarted from its last commit"
    notice = f"Task {task.id} ({task.kind}) crashed, and {fate}: {describe(cause)}"
    runtime.report(Report("restart_limit" if last else "restarted", notice, task.id, cause))
    return Commit(change, kernel=True, about=task.id)


def _count_crash(runtime: Runtime, tx: Draft, task: TaskRecord, cause: str, *, counts: bool, certain: bool) -> None:
    runtime.tree.interrupt(task)
    task.crashes += counts
    if certain and task.crashes >= runtime.restart_limit:
        error = f"It crashed {task.crashes} times without progress, and was given up. The last time, {cause}."
        runtime.tree.fault(tx, task, error, RESTART_LIMIT)


async def _undamaged(runtime: Runtime, ids: Sequence[str], work: Sequence["asyncio.Future[Result]"]) -> list[Result]:
    results = []
    for task_id, result in zip(ids, await asyncio.gather(*work, return_exceptions=True), strict=True):
        if isinstance(result, StorageCorrupt):
            runtime.give_up(keys.conversation_of(task_id), task_id, result)
        elif isinstance(result, BaseException):
            raise result
        else:
            results.append(result)
    return results


class Probation:
    """Runs the tasks that are near the restart limit one at a time, and holds back the other suspects meanwhile.

    A task's turn ends when it makes progress or awaits other work, or after a time that doubles with each further
    crash, so that one which is merely long holds nobody up for good.
    """

    def __init__(self, tasks: Sequence[TaskRecord], restart_limit: int) -> None:
        self._last_chance = max(1, restart_limit - 1)
        suspects = [task for task in tasks if task.status == "pending" and task.crashes]
        self._queue = deque(task for task in suspects if task.crashes >= self._last_chance)
        self.held = {task.id for task in suspects} if self._queue else set()
        self.current: str | None = None

    def next(self) -> tuple[list[str], float | None]:
        """The tasks to let go now, and how long to wait at most before asking again."""
        while self._queue:
            task = self._queue.popleft()
            if task.id in self.held:
                self.held.remove(task.id)
                self.current = task.id
                return [task.id], PROBATION_SECONDS * 2 ** (task.crashes - self._last_chance)
        rest, self.held, self.current = sorted(self.held), set(), None
        return rest, None
