"""The actor of one conversation that has work: its mailbox, and the supervisor of its running tasks."""

from thespian.actors import ActorAddress, ActorExitRequest

from ...storage.records import TaskRecord
from ..ledger.messages import Commit, Settled
from ..system.base import Actor, ChildActorFailed
from ..system.parent import Children, Idle
from .recovery import restart
from .runtime import Runtime
from .task_actor import TaskActor


class ConversationActor(Actor):
    def __init__(self, runtime: Runtime, conversation_id: str) -> None:
        self._runtime = runtime
        self._id = conversation_id
        self._parent: ActorAddress = None
        self._received = 0
        self._children = Children()
        self._running: dict[str, TaskRecord] = {}
        self._unsettled_new_work = 0

    def receiveMessage(self, message: object, sender: ActorAddress) -> None:
        match message:
            case TaskRecord():
                self._parent = sender
                self._received += 1
                if message.status == "running":
                    self._running[message.id] = message
                else:
                    self._running.pop(message.id, None)
                self._children.send(self, message.id, message, self._task_actor)
                return
            case Idle():
                self._children.retire(self, message)
            case Commit():
                self._parent = sender
                self._received += 1
                self._forward(message)
            case Settled() if message.commit.confirm:
                self._unsettled_new_work -= 1
            case ActorExitRequest():
                return
            case Settled(error=BaseException() as error):
                self._runtime.give_up(self._id, message.commit.about, error)
            case ChildActorFailed():
                if task := self._running.get(self._children.forget(message) or ""):
                    self.send(self._runtime.line.ledger, restart(self._runtime, task, message.error))
            case _:
                return
        if not self._children and not self._unsettled_new_work:
            self.send(self._parent, Idle(self._id, self._received))

    def _forward(self, commit: Commit) -> None:
        # An abort may overtake other conversations' submissions, but never its own, which it has to withdraw.
        if commit.new_work or self._unsettled_new_work:
            commit.new_work = commit.confirm = True
            self._unsettled_new_work += 1
        self.send(self._runtime.line.ledger, commit)

    def _task_actor(self, task_id: str) -> TaskActor:
        return TaskActor(self._runtime, task_id)
