"""Wherever a conversation is asked for, its handle, its id and its name all do."""

from ...storage import keys
from ...storage.records import ConversationRecord
from ..definitions.checks import HasId, checked_id, checked_name
from ..errors import NotFound
from ..ledger.draft import Draft


def named(tx: Draft, name: str) -> ConversationRecord | None:
    """The conversation with this name, or this id."""
    if keys.is_id(name, "c"):
        return tx.conversation(name)
    found = tx.get(keys.name(name))
    return None if found is None else tx.conversation(found)


def existing(tx: Draft, name: str) -> ConversationRecord:
    if (record := named(tx, name)) is None:
        raise NotFound(f"There is no conversation named {name!r}.")
    return record


def resolve(tx: Draft, conversation: HasId | str) -> str:
    """Its id."""
    if isinstance(conversation, str):
        return existing(tx, checked_name(conversation, "A conversation's name")).id
    return checked_id(conversation, "c")
