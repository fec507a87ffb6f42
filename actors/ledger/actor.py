"""The Ledger: the one actor that commits."""

from collections import deque
from typing import Final

from thespian.actors import ActorAddress, ActorExitRequest, WakeupMessage

from ...storage import StorageRejected
from ...storage.records import TaskRecord
from ..system.base import KernelActor
from ..system.effects import Effect, EffectEnded
from .group import LARGE_GROUP, SMALL_GROUP, Group, Verdict, store_group
from .ledger import Ledger
from .messages import Commit, CommitFailed, Drain, Subscribe, TasksChanged

NEW_WORK_SHARE: Final = 8
"""Places in every group that are kept for new work, so that it is never starved."""

RETRY_DELAYS: Final = (0.0, 0.01, 0.05, 0.25, 1.0, 2.0)
"""The waits before each new try of a rejected insistent commit. After the last, the Ledger is poisoned."""


class LedgerActor(KernelActor):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._in_progress: deque[Commit] = deque()
        self._new_work: deque[Commit] = deque()
        self._new_work_of: dict[str, Commit] = {}
        """By conversation, its last commit among the new work."""
        self._one_by_one: deque[Commit] = deque()
        self._backing_off: set[Commit] = set()
        self._group: list[Commit] = []
        self._group_size = SMALL_GROUP
        self._storing: Effect | None = None
        self._supervisor: ActorAddress = None
        self._drain: Drain | None = None

    def receiveMessage(self, message: object, sender: ActorAddress) -> None:
        match message:
            case Commit():
                if self._drain is not None and self._drain.done.is_set():
                    message.refuse(self._ledger.failure())
                    return
                message.sender = sender
                self._enqueue(message)
            case EffectEnded() if message.error is None:
                self._conclude(message.result)
                self._storing, self._group = None, []
            case EffectEnded(error=BaseException() as error):
                self._ledger.poison(error)
            case WakeupMessage():
                self._backing_off.remove(message.payload)
                self._one_by_one.append(message.payload)
            case Subscribe():
                self._supervisor = sender
            case Drain():
                self._drain = message
            case ActorExitRequest():
                self._refuse_all()
                return
        if self._storing is None and not self._ledger.poisoned:
            if self._in_progress or self._new_work or self._one_by_one:
                self._storing = Effect(self, self._store)
            elif self._drain is not None and not self._backing_off:
                self._drain.done.set()

    def _enqueue(self, commit: Commit) -> None:
        if commit.new_work or commit.conversation in self._new_work_of:
            self._new_work.append(commit)
            if commit.conversation is not None:
                self._new_work_of[commit.conversation] = commit
        else:
            self._in_progress.append(commit)

    async def _store(self) -> Group:
        # The group is formed only now, so that it holds all that came in during this turn of the loop.
        group = self._group
        if self._one_by_one:
            group.append(self._one_by_one.popleft())
        elif len(self._in_progress) + len(self._new_work) <= self._group_size:
            group += *self._in_progress, *self._new_work
            self._in_progress.clear()
            self._new_work.clear()
        else:
            room = self._group_size - min(NEW_WORK_SHARE, len(self._new_work))
            group.extend(self._in_progress.popleft() for _ in range(min(room, len(self._in_progress))))
            group.extend(
                self._new_work.popleft() for _ in range(min(self._group_size - len(group), len(self._new_work)))
            )
        for commit in group if self._new_work_of else ():
            if commit.conversation is not None and self._new_work_of.get(commit.conversation) is commit:
                del self._new_work_of[commit.conversation]
        return await store_group(self._ledger, group)

    def _conclude(self, group: Group) -> None:
        if group.rejection is not None:
            self._rejected(group.rejection)
            return
        group.adopt(self._ledger)
        if group.batch and len(group.verdicts) >= SMALL_GROUP:
            self._group_size = LARGE_GROUP if group.waited else SMALL_GROUP
        tasks: dict[str, TaskRecord] = {}
        for verdict in group.verdicts:
            if verdict.draft is not None:
                tasks.update(verdict.draft.tasks)
                self._ledger.feed.publish(verdict.draft)
        if tasks and self._supervisor is not None:
            self.send(self._supervisor, TasksChanged(list(tasks.values())))
        for verdict in group.verdicts:
            self._reply(verdict)
        self._ledger.cache.trim()

    def _rejected(self, rejection: StorageRejected) -> None:
        commit = self._group[0]
        if len(self._group) > 1:
            self._one_by_one.extend(self._group)
        elif not commit.insistent:
            self._reply(Verdict(commit, error=rejection))
        elif commit.rejections < len(RETRY_DELAYS):
            self._backing_off.add(commit)
            self.wakeupAfter(RETRY_DELAYS[commit.rejections], commit)
            commit.rejections += 1
        else:
            self._ledger.poison(rejection)

    def _reply(self, verdict: Verdict) -> None:
        commit = verdict.commit
        if verdict.error is not None:
            commit.refuse(verdict.error)
        elif commit.future is not None and not commit.future.done():
            commit.future.set_result(verdict.result)
        if commit.future is None and verdict.error is not None:
            self.send(commit.sender, CommitFailed(commit, verdict.error))

    def _refuse_all(self) -> None:
        """The Ledger only exits when its store closes, or when its own handler has failed."""
        if self._storing is not None:
            self._storing.cancel()
        unsettled = [*self._group, *self._one_by_one, *self._backing_off, *self._in_progress, *self._new_work]

        def refuse() -> None:
            for commit in unsettled:
                commit.refuse(self._ledger.failure())
            if self._drain is not None:
                self._drain.done.set()

        self._ledger.loop.call_soon(
            refuse
        )  # After a failure, the Ledger learns its error only once this actor is gone.
