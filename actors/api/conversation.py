"""The handle of a conversation."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ...storage import Entry, Json, keys, search_entries
from ...storage.records import KINDS_WITH_ATTACHMENTS, ConversationRecord, Lane, TaskRecord
from ...storage.values import freeze
from ..conversations.attachments import files_in, images_in, load_attachments
from ..conversations.inbox import queued
from ..conversations.records import agent_key, create_conversation, existing, in_transcript, named
from ..conversations.states import new_compaction
from ..conversations.transcripts import entry_ranges, read_entries
from ..definitions.agents import Agent
from ..definitions.checks import HasId, checked_id, checked_metadata, checked_name, checked_request_id
from ..definitions.documents import Document
from ..definitions.model import File, Image, Message
from ..definitions.tasks import Task
from ..engine import Attempt
from ..errors import Faulted, InvalidInput, NotFound, RequestConflict, Unanswered
from ..ledger.draft import Draft
from ..tasks.tree import idle_topic
from ..tasks.waits import refuse_self_wait
from ..views.conversation import WINDOW, ConversationView
from ..views.document import DocumentView
from ..views.events import ConversationEvent
from ..views.frames import Frame
from ..views.infos import Answer, ConversationInfo, conversation_info
from ..views.tasks import TasksView
from ..views.watch import Watch, events_of, frames_of, view_of
from . import histories, inputs, removal, rewinding, screening
from .failures import raise_failure, stored_error
from .handles import (
    Handle,
    Origin,
    Submission,
    TaskHandle,
    calling_attempt,
    commit_from,
    commit_function_once,
    commit_once,
    engine_of,
    journal_of,
)
from .inputs import Content, Delivery, WhenBusy
from .journal import OpenCall
from .missing_guards import require_guards
from .once import digest
from .protocols import ConversationLike
from .transaction import Transaction, as_change, on_behalf

Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class Conversation(Handle, ConversationLike):
    """A transcript, with the agent that answers in it and the work that it owns. Get one from `Harness.conversation`.

    The handle holds only an id and a name, so it is cheap and stays valid when the harness is reopened.
    """

    name: str | None = None

    async def submit(
        self,
        content: Content,
        *,
        request_id: str | None = None,
        when_busy: WhenBusy = "follow_up",
        metadata: Mapping[str, Json] | None = None,
        deliver: Delivery | None = None,
    ) -> Submission:
        """Stores an input, and returns once it is safe. The same `request_id` finds the same submission.

        While a run is live, a "follow_up" waits for its answer, a "steer" joins it after the present tool round, and
        "reject" raises `ConversationBusy`. `deliver` is a task, or a task and its input, to create in the very commit
        that settles the submission; its `ctx.wake.value` is the `Answer`.
        """
        return await self._admit(
            inputs.input_content(content),
            inputs.lane_for(when_busy),
            request_id,
            metadata,
            reject=when_busy == "reject",
            delivery=inputs.delivery_fields(self._engine, deliver),
        )

    async def screen(self, content: Content, *, metadata: Mapping[str, Json] | None = None) -> Content:
        """The content as the `before_input` hooks leave it, for `tx.submit`. Raises `InputRefused`. Stores nothing."""
        checked, tags = inputs.input_content(content), checked_metadata(metadata)
        if not screening.has_input_hooks(self._engine):
            await self._read(lambda tx: require_guards(self._engine, tx, self.id))
            return content
        message = screening.message_in(checked)
        return screening.parts_of(await screening.screen(self._engine, self.id, message, tags, self._sender))

    async def write(
        self,
        text: str = "",
        *,
        kind: str = "note",
        data: Mapping[str, Json] | None = None,
        request_id: str | None = None,
        metadata: Mapping[str, Json] | None = None,
    ) -> Submission:
        return await self._admit(inputs.write_content(text, kind, data), "write", request_id, metadata)

    async def reset(
        self, text: str = "", *, request_id: str | None = None, metadata: Mapping[str, Json] | None = None
    ) -> Submission:
        if not isinstance(text, str):
            raise InvalidInput(f"A reset's text is a string, not {text!r:.80}.")
        return await self._admit(
            {"kind": "reset", "text": freeze(text, "The reset's text")}, "write", request_id, metadata
        )

    async def retry(
        self,
        *,
        request_id: str | None = None,
        metadata: Mapping[str, Json] | None = None,
        deliver: Delivery | None = None,
    ) -> Submission:
        """After a failed or aborted run, asks the model again with no new message. Queued inputs then go on.

        The new run has the metadata and the delivery of the unanswered input, unless others are given.
        """
        delivery = inputs.delivery_fields(self._engine, deliver)
        return await self._admit(None, "follow_up", request_id, metadata, reject=True, delivery=delivery)

    async def abort(self, *, wait: bool = True) -> None:
        await self._abort(None, wait)

    async def _abort(self, run_id: str | None, wait: bool) -> None:
        engine = self._engine

        def mark(tx: Draft) -> list[str]:
            if run_id is not None and run_id != tx.conversation(self.id).run:
                return []
            engine.inbox.withdraw_inputs(tx, self.id)
            tops = {self.id, *tx.conversation(self.id).busy_subagents}
            return [each for each in engine.tree.abort(tx, [self.id]) if keys.conversation_of(each) in tops]

        marked = await commit_once(self._origin, mark, f"abort {self.id}", conversation=self.id)
        for task_id in marked if wait else ():
            await TaskHandle(self._origin, task_id).wait()

    async def delete(self, *, erase: bool = False) -> None:
        earlier = await self._read(lambda tx: rewinding.earlier_branches(tx, self.id))
        for each in (*earlier, self.id):
            try:
                await removal.delete(self._origin, each, erase=erase)
            except NotFound:
                if not earlier:  # Otherwise it was pruned, or erased as a fork of the one before.
                    raise

    async def idle(self, timeout: float | None = None) -> None:
        await self._wait(self.id, (idle_topic(self.id),), lambda tx: not tx.conversation(self.id).live or None, timeout)

    def _refuse_cycle(self, tx: Draft, task_id: str) -> None:
        refuse_self_wait(tx, task_id, self.id, any_task=True)

    async def compact(self, instructions: str | None = None) -> TaskHandle:
        if not isinstance(instructions, str | None):
            raise InvalidInput(f"A compaction's instructions are a string, not {instructions!r:.80}.")
        engine, text = self._engine, freeze(instructions, "The instructions")

        def create(tx: Draft) -> str:
            task = new_compaction(tx, self.id, engine.code_of(tx, self.id), "manual", None, text)
            task.metadata = on_behalf(tx, self._sender, self.id, {})
            return engine.tree.create(tx, task).id

        return TaskHandle(
            self._origin, await commit_once(self._origin, create, f"compact {self.id}", conversation=self.id)
        )

    async def fork(
        self,
        name: str | None = None,
        *,
        at: HasId | str | None = None,
        agent: Agent | None = None,
        metadata: Mapping[str, Json] | None = None,
    ) -> Conversation:
        point = (self.id, None if at is None else checked_id(at, "e"))
        return await find_or_create(self._origin, name, agent, metadata, point)

    async def rewind(self, before: HasId | str) -> Conversation:
        entry_id = checked_id(before, "e")
        if not await self._read(lambda tx: in_transcript(tx, tx.conversation(self.id), entry_id)):
            raise InvalidInput(
                f"{entry_id} is not in the transcript of {self.name or self.id}. Use one of its entries."
            )
        async with aclosing(self.entries(before=entry_id, reverse=True)) as earlier:
            last = await anext(earlier, None)
        change = partial(rewinding.rewind, conversation_id=self.id, last_kept=last.id if last else None)
        target = f"rewind {self.id} to {entry_id}"
        return Conversation(self._origin, *await commit_once(self._origin, change, target, conversation=self.id))

    async def import_messages(self, messages: Sequence[Message]) -> None:
        entries = histories.checked_history(messages)
        await self._read(lambda tx: require_guards(self._engine, tx, self.id))
        if screening.has_input_hooks(self._engine):
            entries = histories.checked_history(await screening.screen_all(self._engine, self.id, messages))
        await commit_from(self._origin, lambda tx: histories.begin_with(tx, self.id, entries), conversation=self.id)

    async def messages(self) -> list[Message]:
        return await histories.messages_in(self._engine.ledger, self.id)

    async def configure(self, **changes: Any) -> None:
        target = f"configure {self.id} {digest([sorted(changes), inputs.agent_changes(changes)])}"
        await commit_once(self._origin, self._change(lambda tx: tx.configure(**changes)), target, conversation=self.id)

    async def start(
        self,
        task: Task | str,
        input: Any = None,
        *,
        key: str | None = None,
        background: bool = False,
        retry: bool = False,
    ) -> TaskHandle:
        """Starts a task that the conversation owns. The same `key` finds the same task, whatever the input.

        If that one has faulted, this raises `Faulted`, or with `retry=True` sets it going again.
        """
        if type(retry) is not bool:
            raise InvalidInput("start(retry=) is True or False. A RetryPolicy goes on the task: @task(retry=...).")
        if retry:
            try:
                return await self.start(task, input, key=key, background=background)
            except Faulted as error:
                faulted = TaskHandle(self._origin, error.task_id)
            await faulted.wait()  # What it owned may still be stopping.
            await faulted.retry()
            return faulted
        start = self._change(lambda tx: tx.start(task, input, background=background))
        needs = [keys.conversation(self.id)]
        if key is not None:
            needs.append(keys.memo(self.id, "task", checked_name(key, "A task's key")))
            start = partial(self._start_once, start=start, key=key, kind=getattr(task, "name", task))
        elif self._sender is not None:
            fields = inputs.task_fields(self._engine, task, input)
            target = f"start {fields['kind']} in {self.id}"
            return TaskHandle(
                self._origin, await commit_once(self._origin, start, target, [fields["input"]], conversation=self.id)
            )
        return TaskHandle(self._origin, await commit_from(self._origin, start, needs=needs, conversation=self.id))

    async def commit(self, change: Callable[[Transaction], Value]) -> Value:
        """Runs `change(tx)` as one commit, and returns its result once that is stored."""
        if isinstance(self._origin, Attempt):
            return await commit_function_once(self._origin, change, self._change(change), self.id)
        return await commit_from(
            self._origin, self._change(change), needs=[keys.conversation(self.id)], conversation=self.id
        )

    async def info(self) -> ConversationInfo:
        return await self._read(lambda tx: conversation_info(tx.conversation(self.id)))

    async def agent(self) -> Agent:
        return await self._read(lambda tx: self._engine.code_of(tx, tx.conversation(self.id).id).agent)

    async def document(self, document: Document[Value], *, as_of: HasId | str | None = None) -> Value:
        """A private copy of a document's value: now, or just after the commit of the entry `as_of`."""

        def read(tx: Draft) -> Value:
            owner = document._owner(tx, self.id, None)
            if as_of is None:
                return document._read(tx, owner)
            entry = self._entry(tx, as_of)
            return document._read(tx, entry.conversation_id if owner == self.id else owner, entry.seq)

        return await self._read(read)

    async def inbox(self) -> list[Submission]:
        return [Submission(self._origin, each.id) for each in await self._read(lambda tx: queued(tx, self.id))]

    async def submission(self, request_id: str) -> Submission:
        key = keys.request(self.id, checked_name(request_id, "A request id"))
        _, found = await self._read(lambda tx: (tx.conversation(self.id), tx.get(key)))
        if found is None:
            raise NotFound(
                f"The conversation {self.name or self.id} has no submission with the request id {request_id!r}."
            )
        return Submission(self._origin, found)

    def entries(
        self, *, after: HasId | str | None = None, before: HasId | str | None = None, reverse: bool = False
    ) -> AsyncGenerator[Entry, None]:
        after, before = (None if each is None else checked_id(each, "e") for each in (after, before))
        return read_entries(self._engine.ledger, self.id, after=after, before=before, reverse=reverse)

    async def attachments(self, entry: HasId | str) -> list[Image | File]:
        found = await self._read(lambda tx: self._entry(tx, entry))
        if found.kind not in KINDS_WITH_ATTACHMENTS:
            return []
        data = await load_attachments(self._engine.ledger, found.data)
        return [*images_in(data), *files_in(data)]

    async def search(self, query: str, *, before: HasId | str | None = None) -> AsyncIterator[Entry]:
        ledger = self._engine.ledger
        ranges = await entry_ranges(ledger, self.id)
        if before is not None:
            end = keys.entry(checked_id(before, "e"))
            ranges = [(start, min(stop, end)) for start, stop in ranges if start < end]
        async for entry in search_entries(ledger.reader, query, ranges[::-1], reverse=True):
            yield entry

    async def view(self, *, window: int = WINDOW) -> Json:
        return await view_of(ConversationView(self._engine, self.id, window))

    def watch(self, *, window: int = WINDOW) -> Watch[Frame]:
        return frames_of(ConversationView(self._engine, self.id, window))

    def events(self, *, window: int = WINDOW) -> Watch[ConversationEvent]:
        return events_of(ConversationView(self._engine, self.id, window))

    def watch_document(self, document: Document[Any] | str) -> Watch[Frame]:
        return frames_of(DocumentView(self._engine, document, self.id))

    def watch_tasks(self) -> Watch[Frame]:
        return frames_of(TasksView(self._engine, self.id))

    async def _after_no_answer(self, answer: Answer, error: Unanswered) -> Submission | None:
        """In a function that is being retried because of this very answer, the model is asked again."""
        if (journal := journal_of(calling_attempt(self._engine))) is None:
            raise error

        def go_on(tx: Draft) -> Mapping[str, Json]:
            if answer.submission_id not in tx.conversation(self.id).unanswered:
                return {"value": None}  # The conversation has moved on, so the input is sent anew.
            return {"value": self._engine.inbox.admit(tx, self.id, None, "follow_up", reject=True)}

        async def work(call: OpenCall) -> None:
            is_forgotten = call.line.number is not None
            change = go_on if is_forgotten else lambda tx: stored_error(error)
            await journal.write(call, change, only_sends=True, conversation=self.id)

        line = await journal.call(f"no answer to {answer.submission_id}", "", work)
        raise_failure(journal, line, error)
        return line.data["value"] and Submission(self._origin, line.data["value"])

    async def _refuse_self_wait(self) -> None:
        if (attempt := calling_attempt(self._engine)) is not None:
            await self._engine.ledger.read(lambda tx: refuse_self_wait(tx, attempt.task.id, self.id))

    def _entry(self, tx: Draft, entry: HasId | str) -> Entry:
        if not in_transcript(tx, tx.conversation(self.id), entry_id := checked_id(entry, "e")):
            raise NotFound(f"{entry_id} is not in the transcript of {self.name or self.id}.")
        return tx.entry(entry_id)

    def _start_once(self, tx: Draft, start: Callable[[Draft], str], key: str, kind: object) -> str:
        row = keys.memo(tx.conversation(self.id).id, "task", key)
        if (memo := tx.get(row)) is None:
            tx.put(row, {"value": (task_id := start(tx))})
            return task_id
        found: TaskRecord | None = tx.get(keys.task(memo["value"]))
        if found is None:
            raise NotFound(f"The task with the key {key!r} has ended and was pruned. To start another, use a new key.")
        if found.kind != kind:
            raise RequestConflict(f"The key {key!r} started a {found.kind} task here. Use another key for {kind}.")
        if found.outcome == "faulted":
            raise Faulted(
                f"The key {key!r} started task {found.id}, which has faulted: {found.error}. Its state is intact. "
                "Remove the cause, and start it with retry=True or call retry() on its handle. Or use a new key.",
                found.id,
            )
        return found.id

    def _change(self, change: Callable[[Transaction], Value]) -> Callable[[Draft], Value]:
        return as_change(self._engine, change, self.id, sender=self._sender)

    async def _read(self, query: Callable[[Draft], Value]) -> Value:
        return await self._engine.ledger.read(query, [keys.conversation(self.id)])

    async def _admit(
        self,
        content: Mapping[str, Json] | None,
        lane: Lane,
        request_id: str | None,
        metadata: Mapping[str, Json] | None,
        **options: Any,
    ) -> Submission:
        inbox, request_id = self._engine.inbox, checked_request_id(request_id)
        tags, is_screened = checked_metadata(metadata), screening.is_screened(content)
        if content and is_screened and screening.has_input_hooks(self._engine):
            # What is stored already must not be refused now. Other content may still be the same once it is screened.
            if request_id is not None and await self._read(lambda tx: tx.get(keys.request(self.id, request_id))):
                with suppress(RequestConflict):
                    found = await commit_from(
                        self._origin, lambda tx: inbox.admit(tx, self.id, content, lane, request_id=request_id)
                    )
                    return Submission(self._origin, found)
            content = await screening.screen_entry(self._engine, self.id, content, tags, self._sender)
        needs = [keys.conversation(self.id), agent_key(self.id)]
        if request_id is not None:
            needs.append(keys.request(self.id, request_id))

        def admit(tx: Draft) -> str:
            if is_screened and not (request_id and tx.get(keys.request(self.id, request_id))):
                require_guards(self._engine, tx, self.id)
            sent = on_behalf(tx, self._sender, self.id, tags) if content else tags
            return inbox.admit(tx, self.id, content, lane, request_id=request_id, metadata=sent, **options)

        how: dict[str, Any] = {"needs": needs, "new_work": True, "conversation": self.id}
        if request_id is not None or self._sender is None:
            return Submission(self._origin, await commit_from(self._origin, admit, **how))
        # Only an input sets work going, so a write with other content is simply another write.
        target, same = (f"write {digest(content)}", None) if lane == "write" else ("submit", [content])
        return Submission(self._origin, await commit_once(self._origin, admit, f"{target} to {self.id}", same, **how))


async def find(origin: Origin, name: str) -> Conversation:
    name = checked_name(name, "A conversation's name")
    record = await engine_of(origin).ledger.read(lambda tx: existing(tx, name), [keys.name(name)])
    return Conversation(origin, record.id, record.name)


async def find_or_create(
    origin: Origin,
    name: str | None,
    agent: Agent | None,
    metadata: Mapping[str, Json] | None,
    fork: tuple[str, str | None] | None = None,
) -> Conversation:
    name = None if name is None else checked_name(name, "A conversation's name")
    data, tags = inputs.agent_data(agent), checked_metadata(metadata)

    def change(tx: Draft) -> tuple[str, str | None]:
        if name and keys.is_id(name, "c") and tx.get(keys.conversation(name)) is None:
            raise NotFound(f"No conversation has the id {name}, and none can be named like an id. Add a prefix.")
        if name and (record := named(tx, name)):
            _require_same(tx, record, tags, fork)
        else:
            record = create_conversation(tx, name, data, tags, fork=fork)
        return record.id, record.name

    if name is None and isinstance(origin, Attempt):
        return Conversation(origin, *await commit_once(origin, change, f"fork {fork} {digest([data, tags])}"))
    # A cluster's store rejects a name that another partition has.
    found = await commit_from(
        origin, change, needs=[keys.name(name)] if name else (), new_work=True, refusable=bool(name)
    )
    return Conversation(origin, *found)


def _require_same(
    tx: Draft, found: ConversationRecord, metadata: Mapping[str, Json], fork: tuple[str, str | None] | None
) -> None:
    """A name may come from a user, and must not lead to a conversation that is someone else's."""
    what = f"The conversation {(found.name or found.id)!r} exists"
    if fork is not None and not _is_fork(tx, found, fork[0]):
        raise InvalidInput(f"{what}, and is no fork of this one. Choose another name.")
    for field_name, value in metadata.items():
        if digest(found.metadata.get(field_name, value)) != digest(value):
            raise InvalidInput(
                f"{what} with another value for the metadata {field_name!r}. Choose another name. For what differs "
                "from one input to the next, pass metadata= to submit()."
            )


def _is_fork(tx: Draft, found: ConversationRecord, source_id: str) -> bool:
    if found.source is not None:
        return found.source == source_id
    # Format 1 kept only the last inherited entry.
    source = tx.conversation(source_id)
    inherits = found.fork is None or in_transcript(tx, source, found.fork)
    return (
        inherits
        and found.id != source_id
        and source.metadata.keys() <= found.metadata.keys()
        and keys.number_of(source_id) < keys.number_of(found.id)
    )
