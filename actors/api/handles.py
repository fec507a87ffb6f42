"""What all handles share, and those of submissions and tasks."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, TypeVar

from ...storage import Json, NotStorable, keys
from ...storage.records import COMPACTION, RUN, TOOL_CALL
from ...storage.values import freeze_exact
from ..conversations.inbox import stalled_topic
from ..definitions.checks import checked_name, checked_request_id, require_number
from ..definitions.documents import Document
from ..engine import Attempt, Engine, current_attempt
from ..errors import InboxStalled, InvalidInput, SelfWait
from ..ledger.draft import Draft
from ..tasks import waits
from ..tasks.circles import InlineWait
from ..views.document import DocumentView
from ..views.frames import Frame
from ..views.infos import Answer, TaskInfo, answer_of, task_info
from ..views.watch import Watch, frames_of
from .failures import forget_if_cut_short
from .journal import Journal, OpenCall, current_journal
from .once import digest, digest_of_function, once_by_content
from .protocols import SubmissionLike, TaskLike
from .steps import call_or_fail, wait_for_work
from .transaction import kept, restored

Value = TypeVar("Value")
Result = TypeVar("Result")

Origin: TypeAlias = Attempt | Callable[[], Engine]
"""A context's handles end with its attempt. A harness's ask it for its engine, and so follow it when it reopens."""


@dataclass(frozen=True, slots=True)
class Handle:
    """It holds only an id, so it is cheap and never stale."""

    _origin: Origin = field(repr=False, compare=False)
    id: str

    @property
    def _engine(self) -> Engine:
        return engine_of(self._origin)

    @property
    def _sender(self) -> str | None:
        return self._origin.task.id if isinstance(self._origin, Attempt) else None

    def _refuse_cycle(self, tx: Draft, task_id: str) -> None:
        """Raises if this cannot end before the task does, which is about to wait for it."""

    async def _wait(
        self,
        conversation_id: str,
        topics: Sequence[str],
        query: Callable[[Draft], Result | None],
        timeout: float | None,
    ) -> Result:
        """Waits until `query` has an answer."""
        require_number("A timeout", timeout, 0, optional=True)
        engine = self._engine
        look, caller = partial(_unless_damaged, engine, conversation_id, self.id, query), calling_attempt(engine)
        if timeout is None and caller is None:
            return await engine.ledger.until(topics, look)
        return await self._wait_with_care(caller, topics, look, timeout)

    async def _wait_with_care(
        self,
        caller: Attempt | None,
        topics: Sequence[str],
        look: Callable[[Draft], Result | None],
        timeout: float | None,
    ) -> Result:
        """A wait that has a timeout, or that a task's code makes."""
        ledger = (engine := self._engine).ledger

        def begin(tx: Draft, task_id: str, wait: InlineWait) -> None:
            if not look(tx):
                self._refuse_cycle(tx, task_id)
                if wait.endless:
                    engine.tree.waits.refuse_circle(tx, task_id, self.id)
                wait.begun = True

        def look_before_parking(tx: Draft) -> Result | None:
            if not wait.begun:
                begin(tx, task_id, wait)
            return look(tx)

        # What was sent through the harness's own handles is not journalled, so a rerun would send it again.
        journal = journal_of(caller) if self._origin is caller else None
        if journal is not None and journal.may_park and self.id[0] != "c":
            task_id, wait = journal.attempt.task.id, InlineWait(self.id, endless=timeout is None)
            with engine.tree.waits.recorded(task_id, wait):
                return await wait_for_work(journal, self.id, topics, look_before_parking, timeout)
        if (answer := await ledger.read(look)) is not None:
            return answer
        try:
            async with asyncio.timeout(timeout) as limit:
                if caller is None:
                    return await ledger.until(topics, look)
                task_id, wait = caller.task.id, InlineWait(self.id, endless=timeout is None)
                with engine.tree.waits.recorded(task_id, wait):
                    async with caller.waiting_inline(lambda tx: begin(tx, task_id, wait)):
                        return await ledger.until(topics, look)
        except TimeoutError:
            if not limit.expired():
                raise
            raise TimeoutError(f"The wait ended after {timeout:g} s. The work goes on; wait again for it.") from None


def _unless_damaged(
    engine: Engine, conversation_id: str, awaited: str, query: Callable[[Draft], Result | None], tx: Draft
) -> Result | None:
    answer = query(tx)
    if answer is None and engine.damage and (damage := engine.damage_to(tx, conversation_id, awaited)):
        raise type(damage)(*damage.args)
    return answer


def engine_of(origin: Origin) -> Engine:
    return origin.engine if isinstance(origin, Attempt) else origin()


def commit_from(
    origin: Origin,
    change: Callable[[Draft], Result],
    *,
    needs: Sequence[str] = (),
    new_work: bool = False,
    conversation: str | None = None,
    refusable: bool = False,
) -> asyncio.Future[Result]:
    if isinstance(origin, Attempt):
        return origin.commit(change, needs=needs, conversation=conversation, refusable=refusable, new_work=new_work)
    return origin().ledger.commit(change, needs=needs, new_work=new_work, conversation=conversation)


async def commit_once(
    origin: Origin,
    change: Callable[[Draft], Result],
    target: str,
    content: Json = None,
    *,
    whatever_content: bool = False,
    **options: Any,
) -> Result:
    """From a context, a commit that a rerun does not repeat. Its result must be JSON data."""
    if not isinstance(origin, Attempt):
        return await commit_from(origin, change, **options)
    if (journal := journal_of(origin)) is None or origin.ended:
        once: Result = await commit_from(origin, once_by_content(origin, target, content, change), **options)
        return once
    results: list[Result] = []

    async def work(call: OpenCall) -> None:
        ordered = journal.is_ordered(call)

        def record(tx: Draft) -> Mapping[str, Json] | None:
            results.append(change(tx))
            return {"value": results[-1]} if tx.writes or (ordered and results[-1] is not None) else None

        await journal.write(call, record, only_sends=True, **options)

    reread = partial(forget_if_cut_short, journal)
    line = await call_or_fail(
        journal, target, digest(content), work, whatever_arguments=whatever_content, reread=reread
    )
    return results[-1] if results else line.data["value"]


async def commit_function_once(
    attempt: Attempt, function: object, change: Callable[[Draft], Result], conversation_id: str
) -> Result:
    """A user's change is known by its function. After a `Sleep` it is made again, so that it can count wakes."""
    results: list[Result] = []

    def remembered(tx: Draft) -> Json:
        results.append(change(tx))
        with suppress(NotStorable):
            return kept(lambda tx: results[-1])(tx)
        return None

    target = f"commit {digest_of_function(function)} to {conversation_id} in pass {attempt.task.checkpoints}"
    stored = await commit_once(attempt, remembered, target, conversation=conversation_id)
    if not results and stored is None:
        raise NotStorable("This commit was made in an earlier run, and its result was not kept. Return JSON data.")
    result: Result = results[-1] if results else await restored(attempt.engine, stored)
    return result


def journal_of(attempt: Attempt | None) -> Journal | None:
    """The journal of the function that is calling, if the attempt is its own."""
    journal = current_journal.get()
    return journal if journal is not None and journal.attempt is attempt else None


def calling_attempt(engine: Engine) -> Attempt | None:
    """The attempt whose code is calling, through whichever handle."""
    attempt = current_attempt.get()
    return None if attempt is None or attempt.ended or attempt.engine is not engine else attempt


@dataclass(frozen=True, slots=True)
class Submission(Handle, SubmissionLike):
    """An input or a write that is safely stored. Use it to wait for the answer, or to take the input back."""

    async def info(self) -> Answer:

        def read(tx: Draft) -> Answer:
            tx.conversation(self.conversation_id)  # A deleted one's rows may not be swept yet.
            return answer_of(tx, tx.submission(self.id))

        return await self._engine.ledger.read(read)

    async def wait(self, timeout: float | None = None) -> Answer:
        conversation_id = self.conversation_id
        return await self._wait(conversation_id, (self.id, stalled_topic(conversation_id)), self._answer, timeout)

    def _answer(self, tx: Draft) -> Answer | None:
        submission = tx.submission(self.id)
        if waits.is_stalled(tx, submission):
            raise InboxStalled(
                f"Submission {self.id} is queued behind a run that failed or was aborted, and is kept. Call "
                "retry() on its conversation or submit again, withdraw it, or set continue_after_failure=True."
            )
        return answer_of(tx, submission) if submission.settled else None

    def _refuse_cycle(self, tx: Draft, task_id: str) -> None:
        waits.refuse_self_wait(tx, task_id, self.conversation_id)

    async def withdraw(self) -> bool:
        inbox = self._engine.inbox
        target = f"withdraw {self.id}"
        return await commit_once(
            self._origin, lambda tx: inbox.withdraw(tx, self.id), target, conversation=self.conversation_id
        )


@dataclass(frozen=True, slots=True)
class TaskHandle(Handle, TaskLike):
    """Lets you wait for a task, signal it, abort it or retry it. Get one from `start` or `Harness.task`."""

    async def info(self) -> TaskInfo:
        engine = self._engine

        def read(tx: Draft) -> TaskInfo:
            task = tx.task(self.id)
            tx.conversation(self.conversation_id)  # A deleted one's rows may not be swept yet.
            return task_info(engine, task)

        return await engine.ledger.read(read)

    async def wait(self, timeout: float | None = None) -> TaskInfo:
        return await self._wait(self.conversation_id, (self.id,), self._ending, timeout)

    def _ending(self, tx: Draft) -> TaskInfo | None:
        task = tx.task(self.id)
        return task_info(self._engine, task) if task.status == "terminal" else None

    def _refuse_cycle(self, tx: Draft, task_id: str) -> None:
        if self.id in waits.holders(tx, task_id, tx.conversation(self.conversation_id).depth):
            raise SelfWait(f"Task {task_id} would wait for {self.id}, which cannot end before it does.")

    async def abort(self) -> None:
        tree = self._engine.tree
        await commit_from(self._origin, lambda tx: tree.abort(tx, [self.id]), needs=[keys.task(self.id)])

    async def signal(self, name: str, value: Json = None, *, request_id: str | None = None) -> waits.SignalResult:
        tree, request_id = self._engine.tree, checked_request_id(request_id)
        name, value = checked_name(name, "A signal's name"), freeze_exact(value, "The signal's value")
        needs = [keys.task(self.id), keys.conversation(self.conversation_id)]

        def send(tx: Draft) -> waits.SignalResult:
            return waits.signal(tree, tx, self.id, name, value, request_id)

        if request_id is not None:
            return await commit_from(self._origin, send, needs=needs)
        return await commit_once(self._origin, send, f"signal {name} to {self.id}", [value], needs=needs)

    async def retry(self) -> None:
        tree = self._engine.tree

        def revive(tx: Draft) -> None:
            task, _ = tx.task(self.id), tx.conversation(self.conversation_id)
            if task.outcome is None:
                return
            if task.kind in (RUN, TOOL_CALL, COMPACTION):
                raise InvalidInput(
                    f"Task {self.id} is part of a conversation's work. Call retry() on the conversation."
                )
            if task.outcome != "faulted" or task.status != "terminal" or task.attempt == 0:
                state = "still ending" if task.status != "terminal" else task.outcome
                raise InvalidInput(f"Task {self.id} is {state}. Only one that has faulted and ended can be retried.")
            tree.retry(tx, tx.edit_task(self.id))

        await commit_once(self._origin, revive, f"retry {self.id}")

    async def traceback(self) -> str | None:
        return await self._engine.ledger.read(lambda tx: tx.task(self.id).traceback)

    def watch_document(self, document: Document[Value] | str) -> Watch[Frame]:
        """A document's value as JSON data, and then each change."""
        return frames_of(DocumentView(self._engine, document, self.conversation_id, self.id))

    async def document(self, document: Document[Value]) -> Value:
        """Returns a private copy of a document's value as this task sees it, such as one of the task's own."""
        ledger = self._engine.ledger
        return await ledger.read(lambda tx: document._read(tx, document._owner(tx, self.conversation_id, self.id)))
