"""The actor of one attempt at a task. It runs the task's code as an effect, and sends the decision to the Ledger."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Final

from msgspec import Struct
from thespian.actors import ActorAddress, ActorExitRequest, WakeupMessage

from ...storage import keys
from ...storage.records import TaskRecord
from ..definitions.config import Report
from ..engine import Attempt, Blocked, Decision, EffectLost, current_attempt
from ..errors import describe
from ..ledger.draft import Draft
from ..ledger.messages import Commit, CommitFailed
from ..system.base import KernelActor
from ..system.effects import Effect, EffectEnded
from ..system.tracebacks import traceback_of
from .recovery import Crashed

CANCEL_GRACE: Final = 5.0
"""Seconds that cancelled code gets for its `finally` blocks before the task goes on without it."""


class Cancel:
    """The store has moved on from this attempt."""


class Stopped(Struct):
    """The answer to `Cancel`: the attempt's code has ended, or was left behind."""

    task_id: str


class TaskActor(KernelActor):
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._engine = attempt.engine
        self._id = attempt.task.id
        self._parent: ActorAddress = None
        self._effect: Effect | None = None

    def receiveMessage(self, message: object, sender: ActorAddress) -> None:
        match message:
            case TaskRecord():
                self._parent, self._effect = sender, Effect(self, partial(_run, self._attempt))
            case EffectEnded() if self._effect is not None:
                self._effect = None
                self._ended(message)
            case ActorExitRequest() if self._effect is not None:
                self._attempt.revoked = self._attempt.ended = True
                self._effect.cancel()
            case Cancel() if self._effect is not None:
                self._effect.cancel()
                self.wakeupAfter(CANCEL_GRACE)
            case WakeupMessage() if self._effect is not None:
                notice = f"Task {self._id} ignored its cancellation for {CANCEL_GRACE:g} s. It can no longer commit."
                self._engine.config.report(Report("abandoned", notice, self._id))
                self._effect = None
                self.send(self._parent, Stopped(self._id))
            case CommitFailed() if message.commit.about == "fault":
                self._engine.give_up(self._id, message.error)
            case CommitFailed():
                self._fault(message.error)

    def _ended(self, ended: EffectEnded) -> None:
        self._attempt.ended = True
        if self._attempt.revoked:
            self.send(self._parent, Stopped(self._id))
        elif isinstance(ended.error, EffectLost):
            self._engine.tell_supervisor(Crashed(self._attempt.task, ended.error))
        elif ended.error is not None:
            self._fault(ended.error)
        else:
            self._commit(ended.result)

    def _commit(self, decision: Decision, about: str | None = None) -> None:
        task, change = self._attempt.task, partial(_decide, self._attempt, decision)
        needs = [keys.task(task.id), keys.conversation(task.conversation), *self._engine.kinds[task.kind].needs(task)]
        if task.owner is not None:
            needs.append(keys.task(task.owner))
        self.send(self._engine.ledger.address, Commit(change, None, needs, insistent=True, about=about))

    def _fault(self, error: BaseException) -> None:
        if self._engine.ledger.error is not None:
            return
        config, tree, kind = self._engine.config, self._engine.tree, self._attempt.task.kind
        shown, whole = config.conceal(error, self._id), describe(error)
        if isinstance(error, asyncio.CancelledError):
            shown = whole = "Its code raised CancelledError, though nothing aborted the task."
        config.report(Report("faulted", f"Task {self._id} ({kind}) faulted: {whole}", self._id, error))
        trace = traceback_of(error)

        def fault(tx: Draft, task: TaskRecord) -> None:
            task.traceback = trace
            tree.fault(tx, task, shown)

        self._commit(fault, about="fault")


def _decide(attempt: Attempt, decision: Decision, tx: Draft) -> None:
    if attempt.is_current(tx):
        task = tx.edit_task(attempt.task.id)
        task.traceback = attempt.traceback or task.traceback
        decision(tx, task)


async def _run(attempt: Attempt) -> Decision:
    current_attempt.set(attempt)
    task, tree, holds = attempt.task, attempt.engine.tree, attempt.engine.holds
    kind, code_changes = attempt.engine.kinds[task.kind], holds.code_changes
    if kind.version != task.version or kind.obstacle(task):  # It was replaced since the start was committed.
        return lambda tx, task: tree.interrupt(task)
    try:
        if task.abort is None:
            return await kind.run(attempt)
        await kind.abort(attempt)
    except Blocked as blocked:
        if code_changes == holds.code_changes:
            holds.blocked[task.id] = str(blocked)
        return lambda tx, task: tree.set_aside(task)
    return lambda tx, task: tree.decide(tx, task, "aborted")
