"""Going back in a conversation: a fork takes its name, and it stays behind as an earlier branch."""

from collections.abc import Sequence

from ...storage import keys
from ...storage.values import EMPTY
from ..conversations.records import create_conversation, store_agent, stored_agent
from ..errors import ConversationBusy, InvalidInput
from ..ledger.documents import fork_documents
from ..ledger.draft import Draft


def rewind(tx: Draft, conversation_id: str, last_kept: str | None) -> tuple[str, str]:
    """Returns the id and the name of the fork."""
    old = tx.edit_conversation(conversation_id)
    if (name := old.name) is None:
        raise InvalidInput(f"{old.id} has no name to hand on: it never had one, or was rewound already. Use fork().")
    if old.live or old.inbox:
        raise ConversationBusy(f"The conversation {name} has work under way. Abort it, or wait until it is idle.")
    new = create_conversation(tx, name, EMPTY, old.metadata, fork=(old.id, last_kept) if last_kept else None)
    if last_kept is None:
        new.source = old.id
        fork_documents(tx, new.id, old.id, old.id, 0)
    # Going back must neither undo a change of the agent nor refill a budget.
    if (agent := stored_agent(tx, old.id)) != stored_agent(tx, new.id):
        store_agent(tx, new.id, agent)
    new.usage, new.usage_below = old.usage, old.usage_below
    old.name, old.usage, old.usage_below, old.unanswered = None, EMPTY, EMPTY, ()
    tx.put(keys.memo(new.id, "rewind", ""), {"value": [*earlier_branches(tx, old.id), old.id]})
    return new.id, name


def earlier_branches(tx: Draft, conversation_id: str) -> Sequence[str]:
    """The conversations that had its name before it, oldest first. Some may have been deleted since."""
    stored = tx.get(keys.memo(conversation_id, "rewind", ""))
    return stored["value"] if stored else ()
