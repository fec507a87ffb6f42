"""The actor of one running task. It mirrors committed state: each turn that the store shows is run once."""

import asyncio
from functools import partial
from typing import Final

from thespian.actors import ActorAddress, ActorExitRequest, WakeupMessage

from ...storage import keys
from ...storage.records import TaskRecord
from ..errors import describe
from ..ledger.draft import Draft
from ..ledger.messages import Commit, Settled
from ..system.base import Actor
from ..system.effects import Effect, EffectEnded
from ..system.parent import Idle
from .kinds import Blocked, Decision, EffectLost
from .recovery import restart
from .runtime import Report, Runtime
from .turn import Turn, current_turn

CANCEL_GRACE: Final = 5.0
"""Seconds that cancelled code gets for its `finally` blocks before the task goes on without it."""


class TaskActor(Actor):
    def __init__(self, runtime: Runtime, task_id: str) -> None:
        self._runtime = runtime
        self._id = task_id
        self._owner: ActorAddress = None
        self._received = 0
        self._task: TaskRecord | None = None
        self._turn: Turn | None = None
        self._effect: Effect | None = None

    def receiveMessage(self, message: object, sender: ActorAddress) -> None:
        match message:
            case TaskRecord():
                self._owner, self._task = sender, message
                self._received += 1
                if self._effect is None:
                    self._follow(message)
                elif not self._effect.cancelled:
                    self._revoke()
                    self.wakeupAfter(CANCEL_GRACE, self._effect)
            case EffectEnded() if message.effect is self._effect:
                self._ended(message)
            case ActorExitRequest():
                self._revoke()
            case Settled(error=BaseException() as error):
                self._commit_failed(message.commit, error)
            case WakeupMessage() if message.payload is self._effect and self._task is not None:
                notice = f"Task {self._id} ignored its cancellation for {CANCEL_GRACE:g} s. It can no longer commit."
                self._runtime.report(Report("abandoned", notice, self._id))
                self._effect = None
                self._follow(self._task)

    def _follow(self, task: TaskRecord) -> None:
        if task.status == "running":
            turn = self._turn = Turn(self._runtime, task)
            self._effect = Effect(self, partial(_run, turn))
        else:
            self.send(self._owner, Idle(self._id, self._received))

    def _revoke(self) -> None:
        if self._effect is not None and self._turn is not None:
            self._turn.revoked = self._turn.over = True
            self._effect.cancel()

    def _ended(self, ended: EffectEnded) -> None:
        assert self._turn is not None and self._task is not None
        turn, self._effect = self._turn, None
        turn.over = True
        if ended.effect.cancelled:
            self._follow(self._task)
        elif isinstance(ended.error, EffectLost):
            self.send(self._runtime.line.ledger, restart(self._runtime, turn.task, ended.error))
        elif ended.error is not None:
            self._fault(turn, ended.error)
        else:
            self._commit(turn, ended.result, fault=False)

    def _commit(self, turn: Turn, decision: Decision, *, fault: bool) -> None:
        task, change = turn.task, partial(_decide, turn, decision)
        needs = [
            keys.task(task.id),
            keys.conversation(task.conversation),
            *self._runtime.tree.kinds[task.kind].needs(task),
        ]
        if task.owner is not None:
            needs.append(keys.task(task.owner))
        self.send(self._runtime.line.ledger, Commit(change, None, needs, kernel=True, about=None if fault else turn))

    def _commit_failed(self, commit: Commit, error: BaseException) -> None:
        if commit.about is None:
            self._runtime.give_up(keys.conversation_of(self._id), self._id, error)
        else:
            self._fault(commit.about, error)

    def _fault(self, turn: Turn, error: BaseException) -> None:
        if self._runtime.line.error is not None:
            return
        task, tree = turn.task, self._runtime.tree
        reason, whole = self._runtime.conceal(error, task.id), describe(error)
        if isinstance(error, asyncio.CancelledError):
            reason = whole = "Its code raised CancelledError, though nothing aborted the task."
        self._runtime.report(Report("faulted", f"Task {task.id} ({task.kind}) faulted: {whole}", task.id, error))
        self._commit(turn, lambda tx, task: tree.fault(tx, task, reason), fault=True)


def _decide(turn: Turn, decision: Decision, tx: Draft) -> None:
    if turn.is_current(tx):
        decision(tx, tx.edit_task(turn.task.id))


async def _run(turn: Turn) -> Decision:
    current_turn.set(turn)
    tree = turn.runtime.tree
    kind = tree.kinds[turn.task.kind]
    if kind.version != turn.task.version or kind.obstacle(turn.task):  # It was replaced since the start was committed.
        return lambda tx, task: tree.interrupt(task)
    code_changes = turn.runtime.code_changes
    try:
        if turn.task.abort is None:
            return await kind.run(turn)
        await kind.abort(turn)
    except Blocked as blocked:
        if code_changes == turn.runtime.code_changes:
            turn.runtime.blocked[turn.task.id] = str(blocked)
        return lambda tx, task: tree.set_aside(task)
    return lambda tx, task: tree.decide(tx, task, "aborted")
