"""The root supervisor: it follows committed task states, decides what may start, and routes to conversations."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Final

from msgspec import Struct
from msgspec.structs import replace
from thespian.actors import ActorAddress, WakeupMessage

from ...storage import keys
from ...storage.records import TOOL_CALL, TaskRecord
from ..definitions.config import Report
from ..engine import Engine, GivenUp, Reclaim, keys_to_start
from ..ledger.draft import Draft
from ..ledger.messages import Commit, CommitFailed, Subscribe, TasksChanged
from ..system.base import ChildActorFailed, KernelActor
from ..system.effects import Effect, EffectEnded
from ..system.parent import Children, Idle
from .conversation_actor import ConversationActor
from .recovery import Crashed, Probation, Recovered, restart
from .slots import Slots
from .timers import Deadline, Timers

_LOAN_DELAY: Final = 0.05
"""Seconds between two looks at what the keepers of places await, however many commits come."""


class Resume:
    pass


class Unblocked(Struct):
    """The code has changed, so these tasks may now be able to run."""

    task_ids: Sequence[str]


class Close(Struct):
    """Start nothing more, give graceful tasks this long, and set `done` when no task has an actor."""

    grace: float
    done: asyncio.Event


class RootSupervisor(KernelActor):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._conversations = Children()
        self._running: dict[str, TaskRecord] = {}
        self._pending: dict[str, TaskRecord] = {}
        self._dormant: dict[str, TaskRecord] = {}
        self._slots = Slots()
        self._reclaims: dict[str, list[asyncio.Event]] = {}
        self._next_loan: object = None
        self._given_up: dict[str, int] = {}
        """By task, the attempt that the store will show as running for good."""
        self._probation = Probation(1, (), ())
        self._last_executing: Sequence[str] = ()
        self._timers: ActorAddress = None
        self._resumed = False
        self._closing: Close | None = None

    def receiveMessage(self, message: object, sender: ActorAddress) -> None:
        match message:
            case TasksChanged():
                self._follow(message.tasks)
            case Idle():
                self._conversations.retire(self, message)
            case Reclaim():
                self._reclaim(message)
            case CommitFailed():
                self._commit_failed(message.commit, message.error)
            case GivenUp():
                self._give_up(message.task_id)
            case Crashed():
                self._restart(message.task, message.cause)
            case ChildActorFailed():
                self._child_failed(message)
            case Recovered():
                self._last_executing = message.executing
                self._timers = self.createActor(partial(Timers, self._engine))
                self._dormant = {task.id: task for task in message.tasks}
                self._engine.holds.pending.update(dict.fromkeys(self._dormant, "It waits for harness.resume()."))
                self.send(self._engine.ledger.address, Subscribe())
            case Resume() if not self._resumed:
                self._resume()
            case Unblocked():
                self._consider_all(message.task_ids)
            case Close():
                self._closing = message
                self._engine.tree.starting = False
                self.wakeupAfter(message.grace, message)
                self._wind_down(list(self._running.values()))
            case WakeupMessage() if self._closing is not None and message.payload is self._closing:
                self._closing.grace = 0
                self._wind_down(list(self._running.values()))
            case WakeupMessage() if message.payload is self._probation.trial:
                self._next_on_probation()
            case WakeupMessage() if message.payload is self._next_loan:
                self._next_loan = None
                Effect(
                    self, partial(self._engine.ledger.read, partial(self._awaited, self._slots.keepers_in_the_way()))
                )
            case EffectEnded(error=None):
                for keeper, awaited in message.result.items():
                    self._slots.lend(keeper, awaited)
        if self._closing is not None and not self._running and not self._conversations:
            self._closing.done.set()

    def _resume(self) -> None:
        self._resumed = True
        self.send(self._timers, Deadline(0))
        tasks, self._dormant = list(self._dormant.values()), {}
        self._probation = Probation(self._engine.config.restart_limit, tasks, self._last_executing)
        self._follow(tasks)
        self._next_on_probation()

    def _follow(self, tasks: Sequence[TaskRecord]) -> None:
        if self._given_up:
            tasks = [
                _parked(task) if self._given_up.get(task.id) == task.attempt and task.status == "running" else task
                for task in tasks
            ]
        for task in tasks:
            if self._dormant.pop(task.id, None) is not None and task.status == "pending" and not task.abort:
                self._dormant[task.id] = task
            else:
                self._route(task)
        # Places are given back only now, so that one passes from a run to its tool calls without a gap.
        for task in tasks:
            stopped = task.status not in ("pending", "running")
            if stopped or task.inline_waits:
                self._slots.release(task.id, awaiting=not stopped)
                self._grant_reclaims(task.id)
            if (stopped or task.inline_waits or not task.interrupted) and self._probation.ends_with(task.id):
                self._next_on_probation()
        if self._closing is not None:
            self._wind_down(tasks)
        elif self._next_loan is None and self._slots.keepers_in_the_way():
            self._next_loan = object()
            self.wakeupAfter(_LOAN_DELAY, self._next_loan)

    def _give_up(self, task_id: str) -> None:
        if (task := self._running.get(task_id) or self._pending.get(task_id)) is not None:
            self._given_up[task_id] = task.attempt
            self._follow([_parked(task)])

    def _reclaim(self, reclaim: Reclaim) -> None:
        task = self._running.get(reclaim.task.id)
        # While another of its waits goes on, it takes no place: the work that it waits for may need that one.
        if task is None or task.attempt != reclaim.task.attempt or task.inline_waits:
            reclaim.granted.set()
            return
        self._reclaims.setdefault(task.id, []).append(reclaim.granted)
        claims = self._engine.kinds[task.kind].claims(task)
        self._slots.acquire(task.id, claims, partial(self._grant_reclaims, task.id))

    def _grant_reclaims(self, task_id: str) -> None:
        for granted in self._reclaims.pop(task_id, ()):
            granted.set()

    def _route(self, task: TaskRecord) -> None:
        before = self._running.pop(task.id, None)
        if task.status == "running":
            self._running[task.id] = task
        if (before is None) != (task.status != "running") or (before is not None and before.attempt != task.attempt):
            self._conversations.send(self, task.conversation, task, self._conversation_actor)
        if task.status == "pending":
            self._pending[task.id] = task
            self._consider(task)
            return
        self._pending.pop(task.id, None)
        self._engine.holds.pending.pop(task.id, None)
        self._engine.holds.blocked.pop(task.id, None)
        self._probation.held.discard(task.id)
        if task.status == "completing" and not task.live:
            self._commit(task, self._finish)
        elif task.status == "terminal":
            # A call reports its own errors, and a reset is no failure of the run that it ends.
            if task.outcome == "failed" and task.kind != TOOL_CALL and task.result != "reset":
                notice = f"Task {task.id} ({task.kind}) failed: {task.error}"
                self._engine.config.report(Report("failed", notice, task.id))
        elif task.sleep is not None and "until" in task.sleep:
            self.send(self._timers, Deadline(task.sleep["until"], task.id))

    def _consider_all(self, task_ids: Sequence[str]) -> None:
        for task_id in task_ids:
            if task_id in self._pending:
                self._consider(self._pending[task_id])

    def _consider(self, task: TaskRecord) -> None:
        tree, holds = self._engine.tree, self._engine.holds.pending
        if not tree.starting:
            return
        if obstacle := tree.obstacle(task) or self._engine.holds.blocked.get(task.id):
            self._block(task, obstacle)
        elif task.id in self._probation.held and task.interrupted:
            holds[task.id] = "It ran during a crash, and waits while the suspects of several are tried apart."
        else:
            start = partial(self._commit, task, self._start, keys_to_start(task))
            self._slots.acquire(task.id, tree.kinds[task.kind].claims(task), start)
            if pool := self._slots.waiting_for(task.id):
                holds[task.id] = f"It waits for a place under the cap on {pool}."

    def _block(self, task: TaskRecord, reason: str, error: BaseException | None = None) -> None:
        if task.abort:
            self._commit(task, partial(self._orphan, reason=reason))
            return
        if self._engine.holds.pending.get(task.id) != reason:
            self._engine.config.report(Report("blocked", f"Task {task.id} is blocked. {reason}", task.id, error))
        self._engine.holds.pending[task.id] = reason
        self._engine.holds.blocked[task.id] = reason
        self._slots.release(task.id)
        if self._probation.ends_with(task.id):
            self._next_on_probation()

    def _next_on_probation(self) -> None:
        task_ids, seconds = self._probation.next()
        if seconds is not None:
            self.wakeupAfter(seconds, self._probation.trial)
        self._consider_all(task_ids)

    def _wind_down(self, tasks: Sequence[TaskRecord]) -> None:
        assert self._closing is not None
        for task in tasks:
            if task.status == "running":
                spared = self._closing.grace and self._engine.kinds[task.kind].graceful
                if not spared or (task.inline_waits and not self._has_running_child(task)):
                    self._commit(task, self._interrupt)

    def _has_running_child(self, task: TaskRecord) -> bool:
        return any(each.owner == task.id for each in self._running.values())

    def _child_failed(self, failed: ChildActorFailed) -> None:
        conversation_id = self._conversations.forget(failed)
        if failed.childAddress == self._timers:
            self._engine.ledger.poison(failed.error)
        for task in self._running.values():
            if task.conversation == conversation_id:
                self._restart(task, failed.error)

    def _restart(self, task: TaskRecord, cause: BaseException) -> None:
        if task.id in self._running and self._running[task.id].attempt == task.attempt:
            self.send(self._engine.ledger.address, restart(self._engine, task, cause))

    def _commit(self, task: TaskRecord, change: Callable[[Draft, str], None], more: Sequence[str] = ()) -> None:
        needs = (keys.task(task.id), keys.conversation(task.conversation), *more)
        commit = Commit(lambda tx: change(tx, task.id), None, needs, insistent=True, about=task.id)
        self.send(self._engine.ledger.address, commit)

    def _commit_failed(self, commit: Commit, error: BaseException) -> None:
        task = self._pending.get(commit.about)
        if task is not None and isinstance(error, _MigrationFailed):
            self._block(task, str(error), error.__cause__)
        elif not isinstance(error, _MigrationFailed):
            self._engine.give_up(commit.about, error)

    # These run in the Ledger, where the task may have moved on since the supervisor saw it.

    def _awaited(self, keepers: Sequence[str], tx: Draft) -> dict[str, Iterable[str]]:
        return {each: self._engine.tree.waits.reached(tx, each) for each in keepers}

    def _start(self, tx: Draft, task_id: str) -> None:
        tree = self._engine.tree
        if tree.starting and tx.task(task_id).status == "pending":
            task = tx.edit_task(task_id)
            kind = self._engine.kinds[task.kind]
            if task.version != kind.version:
                try:
                    kind.migrate(task)
                except Exception as error:
                    raise _MigrationFailed(
                        f"The task {task.kind!r} cannot be brought from version {task.version} to {kind.version} "
                        f"({self._engine.config.conceal(error, task_id)}). Its state is intact. "
                        "Install a version whose `migrate` can."
                    ) from error
                task.version = kind.version
            tree.start(task)

    def _finish(self, tx: Draft, task_id: str) -> None:
        task = tx.task(task_id)
        if task.status == "completing" and not task.live:
            self._engine.tree.finish(tx, tx.edit_task(task_id))

    def _orphan(self, tx: Draft, task_id: str, reason: str) -> None:
        if tx.task(task_id).status == "pending":
            error = f"It was aborted while blocked, so no abort handler ran. {reason}"
            self._engine.tree.decide(tx, tx.edit_task(task_id), "orphaned", None, error)

    def _interrupt(self, tx: Draft, task_id: str) -> None:
        if tx.task(task_id).status == "running":
            self._engine.tree.interrupt(tx.edit_task(task_id))

    def _conversation_actor(self, conversation_id: str) -> ConversationActor:
        return ConversationActor(self._engine, conversation_id)


def _parked(task: TaskRecord) -> TaskRecord:
    return replace(task, status="waiting")


class _MigrationFailed(Exception):
    pass
