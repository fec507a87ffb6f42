"""Handles of submissions and tasks."""

from dataclasses import dataclass
from typing import TypeVar

from ...storage import Json, keys
from ...storage.values import freeze_exact
from ..conversations.inbox import stalled_topic
from ..definitions.checks import checked_name, checked_request_id
from ..definitions.documents import Document
from ..errors import InboxStalled, SelfWait
from ..ledger.draft import Draft
from ..tasks import waits
from ..views.document import DocumentView
from ..views.frames import Frame
from ..views.infos import Answer, TaskInfo, answer_of, task_info
from ..views.watch import Watch, frames_of
from .origin import Handle, calling_attempt, commit_from
from .protocols import SubmissionLike, TaskLike

Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class Submission(Handle, SubmissionLike):
    """An admitted input or write."""

    async def info(self) -> Answer:
        """Where it stands now."""

        def read(tx: Draft) -> Answer:
            tx.conversation(self.conversation_id)  # A deleted one's rows may not be swept yet.
            return answer_of(tx, tx.submission(self.id))

        return await self._engine.ledger.read(read)

    async def wait(self, timeout: float | None = None) -> Answer:
        """Waits until it is done or unanswered. A timeout or a cancellation ends the wait, never the work."""
        conversation_id = self.conversation_id

        def settled(tx: Draft) -> Answer | None:
            submission = tx.submission(self.id)
            if waits.is_stalled(tx, submission):
                raise InboxStalled(
                    f"Submission {self.id} is queued behind a run that failed or was aborted, and is kept. Call "
                    "retry() on its conversation or submit again, withdraw it, or set continue_after_failure=True."
                )
            return answer_of(tx, submission) if submission.settled else None

        def refuse_cycle(tx: Draft, task_id: str) -> None:
            waits.refuse_self_wait(tx, task_id, conversation_id)
            if attempt is not None:
                attempt.engine.inline_waits.refuse_circle(tx, task_id, conversation_id)

        topics = (self.id, stalled_topic(conversation_id))
        attempt = calling_attempt(self._engine) if timeout is None else None
        if attempt is None:
            return await self._wait(conversation_id, topics, settled, timeout, refuse_cycle)
        with attempt.engine.inline_waits.recorded(attempt.task.id, self.id):
            return await self._wait(conversation_id, topics, settled, timeout, refuse_cycle)

    async def withdraw(self) -> bool:
        """Takes it back, unless it has been placed. Its request id stays taken."""
        inbox = self._engine.inbox
        withdraw = self._once(lambda tx: inbox.withdraw(tx, self.id), f"withdraw {self.id}")
        return await commit_from(self._origin, withdraw, conversation=self.conversation_id)


@dataclass(frozen=True, slots=True)
class TaskHandle(Handle, TaskLike):
    async def info(self) -> TaskInfo:
        engine = self._engine

        def read(tx: Draft) -> TaskInfo:
            tx.conversation(self.conversation_id)  # A deleted one's rows may not be swept yet.
            return task_info(engine, tx.task(self.id))

        return await engine.ledger.read(read)

    async def wait(self, timeout: float | None = None) -> TaskInfo:
        """Waits until it has ended, whatever the outcome."""
        engine = self._engine

        def ended(tx: Draft) -> TaskInfo | None:
            task = tx.task(self.id)
            return task_info(engine, task) if task.status == "terminal" else None

        def refuse_cycle(tx: Draft, task_id: str) -> None:
            if self.id in waits.holders(tx, task_id, tx.conversation(self.conversation_id).depth):
                raise SelfWait(f"Task {task_id} would wait for {self.id}, which cannot end before it does.")

        return await self._wait(self.conversation_id, (self.id,), ended, timeout, refuse_cycle)

    async def abort(self) -> None:
        """Marks it, and all foreground work below it. `wait()` returns once their handlers have run."""
        tree = self._engine.tree
        await commit_from(self._origin, lambda tx: tree.abort(tx, [self.id]), needs=[keys.task(self.id)])

    async def signal(self, name: str, value: Json = None, *, request_id: str | None = None) -> waits.SignalResult:
        """Wakes it if it sleeps on `name` ("delivered"), or keeps the signal until it does ("stored").

        A `request_id` that it has seen gives "duplicate". After its end, abort or deadline, a signal is "late".
        """
        tree, request_id = self._engine.tree, checked_request_id(request_id)
        name, value = checked_name(name, "A signal's name"), freeze_exact(value, "The signal's value")
        needs = [keys.task(self.id), keys.conversation(self.conversation_id)]

        def send(tx: Draft) -> waits.SignalResult:
            return waits.signal(tree, tx, self.id, name, value, request_id)

        return await commit_from(
            self._origin, send if request_id else self._once(send, f"signal {name} to {self.id}", [value]), needs=needs
        )

    def watch_document(self, document: Document[Value] | str) -> Watch[Frame]:
        """A document's value as JSON data, and then each change."""
        return frames_of(DocumentView(self._engine, document, self.conversation_id, self.id))

    async def document(self, document: Document[Value]) -> Value:
        ledger = self._engine.ledger
        return await ledger.read(lambda tx: document._read(tx, document._owner(tx, self.conversation_id, self.id)))
