"""The actor of one conversation that has running tasks. It starts, cancels and restarts their actors."""

from functools import partial

from thespian.actors import ActorAddress

from ...storage.records import TaskRecord
from ..engine import Attempt, Engine
from ..system.base import RETIRE, ChildActorFailed, KernelActor
from ..system.parent import Idle
from .recovery import Crashed
from .task_actor import Cancel, Stopped, TaskActor


class ConversationActor(KernelActor):
    def __init__(self, engine: Engine, conversation_id: str) -> None:
        self._engine = engine
        self._id = conversation_id
        self._parent: ActorAddress = None
        self._received = 0
        self._children: dict[str, tuple[ActorAddress, Attempt]] = {}
        self._due: dict[str, TaskRecord] = {}
        """Running tasks whose attempt has yet to begin, since the one before it has not stopped."""

    def receiveMessage(self, message: object, sender: ActorAddress) -> None:
        match message:
            case TaskRecord():
                self._parent = sender
                self._received += 1
                self._follow(message)
            case Stopped():
                self._replace_child(message.task_id)
            case ChildActorFailed():
                self._restart(message)
            case _:
                return
        if not self._children:
            self.send(self._parent, Idle(self._id, self._received))

    def _follow(self, task: TaskRecord) -> None:
        """The store shows that the task has a new attempt, or none."""
        self._due.pop(task.id, None)
        if task.status == "running":
            self._due[task.id] = task
        address, attempt = self._children.get(task.id, (None, None))
        if attempt is None or (attempt.ended and not attempt.revoked):
            self._replace_child(task.id)
        elif not attempt.revoked:
            attempt.revoked = attempt.ended = True
            self.send(address, Cancel())

    def _replace_child(self, task_id: str) -> None:
        if (child := self._children.pop(task_id, None)) is not None:
            self.send(child[0], RETIRE)
        if (task := self._due.pop(task_id, None)) is not None:
            attempt = Attempt(self._engine, task)
            address = self.createActor(partial(TaskActor, attempt))
            self._children[task_id] = address, attempt
            self.send(address, task)

    def _restart(self, failed: ChildActorFailed) -> None:
        for task_id, (address, attempt) in list(self._children.items()):
            if address == failed.childAddress:
                self._replace_child(task_id)
                if task_id not in self._children:
                    self._engine.tell_supervisor(Crashed(attempt.task, failed.error))
