"""A conversation's own rows: creating, forking and finding it, its entries, its agent and its usage."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Final

from ...storage import Entry, Json, keys
from ...storage.records import KINDS_WITH_ATTACHMENTS, ConversationRecord, DocumentRecord
from ...storage.values import EMPTY, FrozenDict
from ..definitions.checks import HasId, checked_id, checked_metadata, checked_name
from ..definitions.model import Usage
from ..errors import InvalidInput, NotFound
from ..ledger.documents import document_value, fork_documents, write_document
from ..ledger.draft import Draft
from .attachments import hold_attachments
from .events import ConversationCreated

AGENT: Final = "repertory.agent"
"""The document that holds a conversation's agent."""

_INPUT_LAG, _ACTIVITY_LAG = 1, 60
"""The seconds by which the order of activity may be behind an input, and any other entry."""

_USAGE_FIELDS: Final = tuple((each.name, float if each.name == "cost" else int) for each in fields(Usage))
"""With the type that each is stored as, since price lists give a `Decimal`."""


def agent_key(conversation_id: str) -> str:
    return keys.documents(conversation_id) + AGENT  # The name needs no quoting.


def create_conversation(
    tx: Draft,
    name: str | None,
    agent: Mapping[str, Json],
    metadata: Mapping[str, Json],
    *,
    fork: tuple[str, str | None] | None = None,
    parent: str | None = None,
    owner: str | None = None,
) -> ConversationRecord:
    """`fork` is a conversation, and the last entry to inherit from it; by default, its newest."""
    source = tx.conversation(fork[0]) if fork else None
    last = _fork_point(tx, source, fork[1]) if fork and source else None
    record = ConversationRecord(keys.conversation_id(tx.partition or 0, next(tx.numbers)), tx.now, name, metadata)
    record.fork, record.parent, record.owner = last.id if last else None, parent, owner
    record.source = source.id if source else ""
    if parent is not None:
        record.depth = tx.conversation(parent).depth + 1
    tx.assume_absent(agent_key(record.id))
    if source is not None:
        record.metadata = checked_metadata({**source.metadata, **metadata})
        author, seq = (last.conversation_id, last.seq) if last and fork and fork[1] else (source.id, tx.seq)
        fork_documents(tx, record.id, source.id, author, seq)
    tx.put(keys.conversation(record.id), record)
    for key in record.indexes():
        tx.put(key, True)
    if name is not None:
        tx.put(keys.name(name), record.id)
    tx.events.append(ConversationCreated(record.id, record.fork))
    if agent:
        store_agent(tx, record.id, {**stored_agent(tx, record.id), **agent})
    return record


def _fork_point(tx: Draft, source: ConversationRecord, entry_id: str | None) -> Entry | None:
    if entry_id is None:
        newest = source.last or source.fork
        return tx.entry(newest) if newest else None
    if not in_transcript(tx, source, entry_id):
        raise InvalidInput(
            f"{entry_id} is not in the transcript of {source.name or source.id}. Use one of its entries."
        )
    return tx.entry(entry_id)


def in_transcript(tx: Draft, conversation: ConversationRecord, entry_id: str) -> bool:
    wrote = keys.conversation_of(entry_id)
    return any(author == wrote and entry_id <= last for author, last in lineage(tx, conversation))


def lineage(tx: Draft, conversation: ConversationRecord) -> Iterator[tuple[str, str]]:
    """The stretches of a transcript, newest first: who wrote each, and its last entry."""
    if conversation.last:
        yield conversation.id, conversation.last
    while (last := conversation.fork) is not None:
        conversation = tx.get(keys.conversation(keys.conversation_of(last)))  # It may be deleted, and still be needed.
        yield conversation.id, last


def append_entry(
    tx: Draft, conversation_id: str, kind: str, text: str, error: str | None = None, data: Mapping[str, Json] = EMPTY
) -> Entry:
    """`text` must be clean, and `data` frozen."""
    conversation = tx.edit_conversation(conversation_id)
    entry_id = tx.new_id("e", conversation_id)
    if data and kind in KINDS_WITH_ATTACHMENTS:
        data = hold_attachments(tx, entry_id, data)
    entry = Entry(entry_id, tx.seq, tx.now, kind, text, error, data)
    conversation.last, conversation.updated = entry.id, tx.now
    if tx.now - (conversation.active or conversation.created) >= (_INPUT_LAG if kind == "user" else _ACTIVITY_LAG):
        _note_activity(tx, conversation)
    if kind == "reset":
        conversation.floor, conversation.stopped = entry.id, None
    elif kind == "compaction":
        conversation.floor = data["through"]
    tx.put(keys.entry(entry.id), entry)
    tx.events.append(entry)
    return entry


def _note_activity(tx: Draft, conversation: ConversationRecord) -> None:
    for key in conversation.activity_indexes():
        tx.delete(key)
    conversation.active = tx.now
    for key in conversation.activity_indexes():
        tx.put(key, True)


def stored_agent(tx: Draft, conversation_id: str) -> Mapping[str, Json]:
    document = tx.get(agent_key(conversation_id))
    return EMPTY if document is None else document_value(tx, document)


def store_agent(tx: Draft, conversation_id: str, data: Mapping[str, Json]) -> None:
    write_document(tx, DocumentRecord(conversation_id, AGENT, fork="as_of", history=True, value=FrozenDict(data)))
    tx.topics.append(AGENT)


def ancestors(tx: Draft, conversation: ConversationRecord) -> list[ConversationRecord]:
    """The conversations above a subagent's, nearest first."""
    above: list[ConversationRecord] = []
    while conversation.parent is not None:
        above.append(conversation := tx.conversation(conversation.parent))
    return above


def usage_data(usage: Usage, **counted: int) -> Mapping[str, float]:
    return FrozenDict({name: kind(value) for name, kind in _USAGE_FIELDS if (value := getattr(usage, name))}, **counted)


def sum_usage(first: Mapping[str, float], second: Mapping[str, float]) -> Mapping[str, float]:
    total = dict(first)
    for name, value in second.items():
        total[name] = total.get(name, 0) + value
    return total


def add_usage(tx: Draft, conversation_id: str, usage: Mapping[str, float]) -> None:
    conversation = tx.edit_conversation(conversation_id)
    conversation.usage = sum_usage(conversation.usage, usage)
    for each in ancestors(tx, conversation):
        tx.edit_conversation(each.id).usage_below = sum_usage(each.usage_below, usage)


def named(tx: Draft, name: str) -> ConversationRecord | None:
    """The conversation with this name, or this id."""
    if keys.is_id(name, "c"):
        if keys.is_home(name):
            raise NotFound(f"{name} is no conversation. It stands for none, in the tasks of actors and schedules.")
        return tx.conversation(name)
    found = tx.get(keys.name(name))
    return None if found is None else tx.conversation(found)


def existing(tx: Draft, name: str) -> ConversationRecord:
    if (record := named(tx, name)) is None:
        raise NotFound(f"There is no conversation named {name!r}.")
    return record


def resolve(tx: Draft, conversation: HasId | str) -> str:
    """Its id. Wherever a conversation is asked for, its handle, its id and its name all do."""
    if isinstance(conversation, str):
        return existing(tx, checked_name(conversation, "A conversation's name")).id
    return checked_id(conversation, "c")
