"""The users' side of a commit."""

from __future__ import annotations

import inspect
import secrets
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ...storage import Entry, Json, keys
from ...storage.records import MESSAGE, ConversationRecord, TaskRecord
from ...storage.values import EMPTY, freeze_exact
from ..conversations.records import append_entry, resolve, store_agent, stored_agent
from ..definitions.checks import HasId, checked_id, checked_metadata, checked_name, checked_request_id
from ..definitions.documents import Document
from ..definitions.tasks import Task
from ..engine import Attempt, Decision, Engine
from ..errors import DefinitionError, InvalidInput, ReadAfterWrite, Superseded
from ..ledger.draft import Draft
from ..system.effects import is_async
from ..tasks import waits
from ..tasks.messages import Letter
from ..tasks.tree import is_stopping
from ..views.infos import Answer, ConversationInfo, TaskInfo, answer_of, conversation_info, task_info
from . import inputs
from .inputs import Content, Delivery, WhenBusy
from .missing_guards import require_guards

Value = TypeVar("Value")
Result = TypeVar("Result")

_NOT_ASYNC = (
    "A change must be a plain function, since it holds the Ledger. "
    "Await what it needs first, then pass a `def` that only uses `tx`."
)


class Transaction:
    """What a change gets. All that it writes is stored together, or not at all.

    A change may run more than once, so it must have no effects outside `tx`. Read tables before writing any; documents
    can be read and edited throughout. `conversation` defaults to the one that the commit was made through.
    """

    def __init__(
        self, engine: Engine, draft: Draft, conversation_id: str | None, task_id: str | None, sender: str | None
    ) -> None:
        self._sender = sender
        self._engine = engine
        self._open: Draft | None = draft
        self._conversation_id = conversation_id
        self._task_id = task_id
        self._documents: dict[tuple[str, str], tuple[Document[Any], Any]] = {}
        self._written = False

    def document(self, document: Document[Value], owner: HasId | str | None = None) -> Value:
        """The document's value, to read or to change in place."""
        key = (self._owner_of(document, owner), document.name)
        if key not in self._documents:
            self._documents[key] = (document, document._read(self._draft, key[0]))
        value: Value = self._documents[key][1]
        return value

    def set_document(self, document: Document[Value], value: Value, owner: HasId | str | None = None) -> None:
        """Replaces a document's whole value in this commit. To edit a part of it, change what `document()` returns."""
        key = (self._owner_of(document, owner), document.name)
        if key not in self._documents:
            document._require_readable(self._draft, key[0])
        self._documents[key] = (document, value)

    def conversation(self, conversation: HasId | str | None = None) -> ConversationInfo:
        """Returns a conversation's info with this commit's changes so far. By default, it is the commit's own."""
        return conversation_info(self._reading().conversation(self._target(conversation)))

    def entry(self, entry: HasId | str) -> Entry:
        """Returns an entry of a transcript by its id, or raises `NotFound`."""
        return self._reading().entry(checked_id(entry, "e"))

    def submission(self, submission: HasId | str) -> Answer:
        """Returns where a submission stands with this commit's changes so far, or raises `NotFound`."""
        return answer_of(self._draft, self._reading().submission(checked_id(submission, "s")))

    def task(self, task: HasId | str) -> TaskInfo:
        """Returns a task's info with this commit's changes so far, or raises `NotFound`."""
        return task_info(self._engine, self._reading().task(checked_id(task, "t")))

    def append(
        self,
        text: str = "",
        *,
        kind: str = "note",
        data: Mapping[str, Json] | None = None,
        conversation: HasId | str | None = None,
    ) -> Entry:
        """Adds an entry of the app's own kind, which the model never sees."""
        if kind == "user":
            raise InvalidInput('A user entry has to wait for a turn boundary. Use submit(), or write(kind="user").')
        content = inputs.write_content(text, kind, data)
        target = self._target(conversation)
        return append_entry(self._writing(), target, content["kind"], content["text"], None, content["data"])

    def submit(
        self,
        content: Content,
        *,
        conversation: HasId | str | None = None,
        request_id: str | None = None,
        when_busy: WhenBusy = "follow_up",
        metadata: Mapping[str, Json] | None = None,
        deliver: Delivery | None = None,
        screened: bool = False,
    ) -> str:
        """Admits an input, as `Conversation.submit` does. Returns the submission's id.

        No hook can run in a commit. So an agent with a `before_input` hook takes only content that is `screened`: it
        comes from `Conversation.screen`, or is the app's own words.
        """
        target = self._target(conversation)
        if not screened:
            require_guards(self._engine, self._draft, target)
        if not screened and self._engine.code_of(self._draft, target).hooks["before_input"]:
            raise DefinitionError(
                "This agent has an input guard, which cannot run inside a commit. Nothing was stored. First get "
                "content = await chat.screen(content), then pass screened=True. The app's own words need only the flag."
            )
        return self._engine.inbox.admit(
            self._writing(),
            target,
            inputs.input_content(content),
            inputs.lane_for(when_busy),
            reject=when_busy == "reject",
            request_id=checked_request_id(request_id),
            metadata=on_behalf(self._draft, self._sender, target, checked_metadata(metadata)),
            delivery=inputs.delivery_fields(self._engine, deliver),
        )

    def start(
        self, task: Task | str, input: Any = None, *, background: bool = False, conversation: HasId | str | None = None
    ) -> str:
        """Creates a task, and returns its id.

        From a tool or a task, that one owns it. A background task belongs to the conversation, and outlives an abort.
        """
        target = self._conversation_id if conversation is None and self._task_id else None
        target, fields = target or self._target(conversation), inputs.task_fields(self._engine, task, input)
        tx = self._writing()
        # A task's own code only gets this far if no abort has reached it, or as an abort handler, which may start work.
        parent_id = self._task_id if target == self._conversation_id else None
        if is_stopping(tx, tx.conversation(target).owner) and not (background or parent_id):
            raise Superseded(f"The conversation {target} is being aborted with its owner, so nothing may start in it.")
        record = TaskRecord(tx.new_id("t", target), status="pending", background=bool(background), **fields)
        record.key = secrets.token_hex(16)
        record.metadata = on_behalf(tx, self._sender, target, EMPTY)
        if parent_id is not None:
            record.owner = None if background else parent_id
        return self._engine.tree.create(tx, record).id

    def signal(
        self, task: HasId | str, name: str, value: Json = None, *, request_id: str | None = None
    ) -> waits.SignalResult:
        """Sends a signal, as `Harness.signal` does."""
        name, value = checked_name(name, "A signal's name"), freeze_exact(value, "The signal's value")
        request_id = checked_request_id(request_id)
        return waits.signal(self._engine.tree, self._writing(), checked_id(task, "t"), name, value, request_id)

    def abort(self, task: HasId | str) -> None:
        """Marks a task, and all foreground work below it, for abort."""
        self._engine.tree.abort(self._writing(), [checked_id(task, "t")])

    def configure(self, conversation: HasId | str | None = None, /, **changes: Any) -> None:
        """Changes fields of the stored agent. None hands a field back to the harness's default."""
        data = inputs.agent_changes(changes)
        target = self._draft.conversation(self._target(conversation)).id
        kept = {name: value for name, value in stored_agent(self._draft, target).items() if name not in changes}
        store_agent(self._draft, target, dict(sorted({**kept, **data}.items())))

    @property
    def _draft(self) -> Draft:
        if self._open is None:
            raise DefinitionError("This transaction is over. Use `tx` only inside the change that it was passed to.")
        return self._open

    def _reading(self) -> Draft:
        if self._written:
            raise ReadAfterWrite(
                "The change read a table after it had written one, and nothing was stored. Do all its reads first."
            )
        return self._draft

    def _writing(self) -> Draft:
        self._written = True
        return self._draft

    def _target(self, conversation: HasId | str | None) -> str:
        if conversation is not None:
            return resolve(self._draft, conversation)
        if self._conversation_id is None:
            raise InvalidInput("This commit was not made through a conversation. Pass conversation=.")
        if keys.is_home(self._conversation_id):
            raise InvalidInput("An actor or a schedule runs in no conversation. Pass conversation=.")
        return self._conversation_id

    def _owner_of(self, document: Document[Any], owner: HasId | str | None) -> str:
        if owner is None or document.scope == "harness":
            return document._owner(self._draft, self._conversation_id, self._task_id)
        named = resolve(self._draft, owner) if document.scope == "conversation" else checked_id(owner, "t")
        return document._owner(self._draft, named, named)


def on_behalf(tx: Draft, sender: str | None, target_id: str, given: Mapping[str, Json]) -> Mapping[str, Json]:
    """Work that a task gives its conversation, or a subagent or fork of it, is done for whoever it acts for."""
    if sender is None or not (task := tx.task(sender)).metadata:
        return given
    home, target = tx.conversation(task.conversation), tx.conversation(target_id)
    if home.id not in (target.id, target.parent, target.source) and not _is_parentless_subagent(tx, task, target):
        return given
    # What a subagent or a fork was given at its creation stands.
    fixed = {name for name, value in target.metadata.items() if value != home.metadata.get(name)}
    fixed.update(target.own_metadata if target.id != home.id else ())
    return checked_metadata({name: value for name, value in task.metadata.items() if name not in fixed} | dict(given))


def _is_parentless_subagent(tx: Draft, task: TaskRecord, target: ConversationRecord) -> bool:
    """Actors and schedules run in no conversation, so those that they make have no parent to be known by."""
    if not keys.is_home(task.conversation):
        return False
    if target.owner is not None:
        return keys.conversation_of(target.owner) == task.conversation
    maker = Letter(**task.input).actor_id if task.kind == MESSAGE else task.id
    return any(each["value"] == target.id for each in tx.scan(f"{keys.memos(maker)}conversation/").values())


def kept(change: Callable[[Draft], object]) -> Callable[[Draft], Json]:
    """The change with its result in a form that a memo can hold, wrapped so that no data can pass for an entry."""

    def keep(tx: Draft) -> Json:
        result = change(tx)
        if isinstance(result, Entry):
            return {"entry": result.id}
        return {"data": freeze_exact(result, "The result of a keyed commit")}

    return keep


async def restored(engine: Engine, result: Json) -> Any:
    return result["data"] if "data" in result else await engine.ledger.read(lambda tx: tx.entry(result["entry"]))


def as_change(
    engine: Engine,
    change: Callable[[Transaction], Result],
    conversation_id: str | None,
    task_id: str | None = None,
    *,
    sender: str | None = None,
) -> Callable[[Draft], Result]:
    """A user's change as one that the Ledger can run. The task owns what it starts; a mere `sender` does not."""
    if not callable(change) or is_async(change):
        raise DefinitionError(_NOT_ASYNC)

    def run(draft: Draft) -> Result:
        tx = Transaction(engine, draft, conversation_id, task_id, sender or task_id)
        try:
            result = change(tx)
        finally:
            tx._open = None
        if inspect.iscoroutine(result) or inspect.isgenerator(result):
            result.close()
            raise DefinitionError(_NOT_ASYNC)
        for (owner, _), (document, value) in tx._documents.items():
            document._write(draft, owner, value)
        return result

    return run


def after_change(attempt: Attempt, change: Callable[[Transaction], object] | None, decision: Decision) -> Decision:
    """A decision with the writes of its `commit=` before it."""
    if change is None:
        return decision
    writes = as_change(attempt.engine, change, attempt.task.conversation, attempt.task.id)

    def decide(tx: Draft, task: TaskRecord) -> None:
        writes(tx)
        if attempt.is_current(tx):  # The writes may have aborted this very task.
            decision(tx, task)

    return decide
