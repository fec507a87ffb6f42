"""Putting interrupted work back on its feet, and ending work that keeps killing its process.

A crash counts against every task that was running code, since nobody knows which one caused it. But only a task that
crashed with no other suspect beside it is ended, and the others are then forgiven. So that one does, tasks that are a
crash away from the limit take turns (see `Probation`).
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

from msgspec import Struct

from ...storage import StorageCorrupt, keys
from ...storage.records import TaskRecord
from ..definitions.config import Report
from ..engine import Engine
from ..errors import NotFound, describe
from ..ledger.draft import Draft
from ..ledger.messages import Commit
from ..ledger.paging import indexed

RESTART_LIMIT: Final = "restart_limit"
PROBATION_SECONDS: Final = 30.0

_TASKS_PER_COMMIT: Final = 256
_GROUPS: Final = 8
_MOST_DOUBLINGS: Final = 5
_LIMITS_IN_DOUBT: Final = 3
"""A busy process always has new calls, so doubt only puts the end off."""


class Recovered(Struct):
    """To the root supervisor: the store is reconciled, and these tasks wait for the harness to resume."""

    tasks: Sequence[TaskRecord]
    executing: Sequence[str]
    """Those that were running code when the process last died."""


class Crashed(Struct):
    """To the root supervisor: the actor or the worker of this attempt failed, while the process lived on."""

    task: TaskRecord
    cause: BaseException


async def reconcile(engine: Engine) -> Recovered:
    """Turns the tasks that were running into pending ones."""
    ids = [each async for page in indexed(engine.ledger, keys.READY) for each in page if keys.is_id(each, "t")]
    tasks = await _for_each(engine, ids, Draft.task)
    executing = [task for task in tasks.values() if task.status == "running" and not task.inline_waits]
    culprit = _culprit(engine, executing)

    def recover(tx: Draft, task_id: str) -> TaskRecord:
        task = tx.edit_task(task_id)
        if task.status == "running":
            _count_crash(engine, tx, task, "its process died", counts=not task.inline_waits, certain=task_id == culprit)
        if culprit not in (None, task_id):
            task.crashes = 0
        return task

    others = [
        task.id
        for task in tasks.values()
        if task.id != culprit and (task.status == "running" or (culprit and task.crashes))
    ]
    # The culprit goes last: ending it may abort others, which must be pending by then.
    for ids in (others, [culprit] if culprit else []):
        tasks |= await _for_each(engine, ids, recover)
    if culprit is not None and tasks[culprit].outcome is not None:
        engine.config.report(Report("restart_limit", f"Task {culprit}: {tasks[culprit].error}", culprit))
    return Recovered([task for task in tasks.values() if task.ready], [task.id for task in executing])


def _culprit(engine: Engine, executing: Sequence[TaskRecord]) -> str | None:
    """The task to give up for this crash, if any."""
    suspects = [task for task in executing if task.crashes] or executing
    if len(suspects) != 1:
        return None
    # A new call beside it may be the cause: an unsafe tool kills only once, but the model can call it again.
    harmless = {name for name, kind in engine.kinds.items() if kind.only_asks_model}
    doubt = any(task is not suspects[0] and task.kind not in harmless for task in executing)
    limit = engine.config.restart_limit * (_LIMITS_IN_DOUBT if doubt else 1)
    return suspects[0].id if suspects[0].crashes + 1 >= limit else None


def restart(engine: Engine, task: TaskRecord, cause: BaseException) -> Commit:
    """The commit that restarts a task whose actor or worker failed while the process lived on."""

    def change(tx: Draft) -> None:
        now = tx.task(task.id)
        if now.status == "running" and now.attempt == task.attempt:
            shown = engine.config.conceal(cause, task.id)
            _count_crash(engine, tx, tx.edit_task(task.id), shown, counts=True, certain=True)

    last = task.crashes + 1 >= engine.config.restart_limit
    fate = "has reached the restart limit" if last else "is restarted from its last commit"
    notice = f"Task {task.id} ({task.kind}) crashed, and {fate}: {describe(cause)}"
    engine.config.report(Report("restart_limit" if last else "restarted", notice, task.id, cause))
    return Commit(change, insistent=True, about=task.id)


def _count_crash(engine: Engine, tx: Draft, task: TaskRecord, cause: str, *, counts: bool, certain: bool) -> None:
    engine.tree.interrupt(task)
    task.crashes += counts
    if certain and task.crashes >= engine.config.restart_limit:
        error = f"It crashed {task.crashes} times without progress, and was given up. The last time, {cause}."
        engine.tree.fault(tx, task, error, RESTART_LIMIT)


async def _for_each(
    engine: Engine, ids: Sequence[str], change: Callable[[Draft, str], TaskRecord], size: int = _TASKS_PER_COMMIT
) -> dict[str, TaskRecord]:
    """Runs a change for each task, many to a commit. Returns them, and any others that it changed."""

    def several(tx: Draft, part: Sequence[str]) -> dict[str, TaskRecord]:
        return {each: change(tx, each) for each in part} | tx.tasks

    found: dict[str, TaskRecord] = {}
    for start in range(0, len(ids), size):
        part = ids[start : start + size]
        needs = [key for each in part for key in (keys.task(each), keys.conversation(keys.conversation_of(each)))]
        try:
            found |= await engine.ledger.commit(partial(several, part=part), needs=needs, insistent=True)
        except (StorageCorrupt, NotFound) as error:
            if size == 1:
                engine.give_up(part[0], error)
            else:  # So that damage stops only the task that has it.
                found |= await _for_each(engine, part, change, 1)
    return found


class Probation:
    """Tries the tasks that are near the restart limit apart, and holds back the other interrupted ones meanwhile.

    A few are tried singly and a crowd in groups; the group that crashes is split at the next opening. A trial ends when
    each of its tasks has made progress or awaits other work, or after a time that doubles with each further crash, so
    that one which is merely long holds nobody up for good.
    """

    def __init__(self, restart_limit: int, tasks: Sequence[TaskRecord], executing: Sequence[str]) -> None:
        last_chance, latest = max(1, restart_limit - 1), set(executing)
        interrupted = [task for task in tasks if task.status == "pending" and task.interrupted]
        suspects = {task.id: task.crashes for task in interrupted if task.crashes >= last_chance}
        excess = max((suspects[each] for each in latest & suspects.keys()), default=last_chance) - last_chance
        # A long task that outlasts its trial is beside all that follow it, so the order turns round with each crash.
        first = sorted(suspects.keys() & latest, reverse=excess % 2 == 1)
        self._groups = deque([*_in_groups(first), *_in_groups(sorted(suspects.keys() - latest))])
        self._seconds = PROBATION_SECONDS * 2 ** min(excess, _MOST_DOUBLINGS)
        self.held = {task.id for task in interrupted} if suspects else set()
        self.trial: set[str] = set()

    def next(self) -> tuple[list[str], float | None]:
        """The tasks to let go now, and how long to wait at most before asking again."""
        while self._groups:
            if group := self.held.intersection(self._groups.popleft()):
                self.held -= group
                self.trial = group
                return sorted(group), self._seconds
        rest, self.held, self.trial = sorted(self.held), set(), set()
        return rest, None

    def ends_with(self, task_id: str) -> bool:
        """Clears a task. Returns whether it was the last of the present trial."""
        self.held.discard(task_id)
        if task_id not in self.trial:
            return False
        self.trial.remove(task_id)
        return not self.trial


def _in_groups(ids: Sequence[str]) -> list[Sequence[str]]:
    size = math.ceil(len(ids) / _GROUPS) or 1
    return [ids[start : start + size] for start in range(0, len(ids), size)]
