"""A transcript to and from plain messages, for histories that were kept elsewhere."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...storage import Json, keys
from ...storage.values import freeze
from ..conversations.attachments import attachments_data
from ..conversations.context import ModelContext
from ..conversations.records import append_entry
from ..conversations.transcripts import read_entries, with_attachments
from ..definitions.model import Message
from ..errors import InvalidInput, RequestConflict
from ..ledger.draft import Draft
from ..ledger.ledger import Ledger
from .once import digest


async def messages_in(ledger: Ledger, conversation_id: str) -> list[Message]:
    """What a model would see if nothing had ever been summarized or reset."""
    context = ModelContext()
    async for entry in read_entries(ledger, conversation_id):
        if entry.kind != "compaction":
            context.add(replace(entry, kind="user") if entry.kind == "reset" else await with_attachments(ledger, entry))
    return list(context.messages())


def checked_history(messages: Sequence[Message]) -> list[Mapping[str, Json]]:
    """The `kind`, `text`, `error` and `data` of an entry for each message. Calls keep their own ids for now."""
    if not isinstance(messages, Sequence) or not all(isinstance(each, Message) for each in messages):
        raise InvalidInput("A history is a list of Messages. To read OpenAI's or Anthropic's, use History.parse().")
    entries = []
    unanswered: dict[str | None, tuple[int, str]] = {}
    for number, message in enumerate(messages, 1):
        data: dict[str, Json] = dict(attachments_data([*message.images, *message.files]))
        if message.role == "tool":
            if message.call_id not in unanswered:
                raise InvalidInput(f"Message {number} is the result of {message.call_id!r:.80}, which no call awaits.")
            data |= {"call": message.call_id, "name": unanswered.pop(message.call_id)[1]}
        elif unanswered:
            break
        elif message.role == "assistant":
            unanswered = {each.id: (number, each.name) for each in message.calls}
            if data or len(unanswered) < len(message.calls) or any(isinstance(c.arguments, str) for c in message.calls):
                raise InvalidInput(
                    f"Message {number} is the assistant's, so it holds no files, and each of its calls needs an id of "
                    "its own and a dict of arguments."
                )
            calls = [{"id": each.id, "name": each.name, "arguments": each.arguments} for each in message.calls]
            data = {name: value for name, value in (("calls", calls), ("thinking", message.thinking)) if value}
        elif message.role != "user":
            raise InvalidInput(f"Message {number} has the role {message.role!r:.80}. Use user, assistant or tool.")
        kind, error = ("tool_result", message.error) if message.role == "tool" else (message.role, None)
        entries.append(freeze({"kind": kind, "text": message.text, "error": error, "data": data}, f"Message {number}"))
    for call_id, (number, name) in unanswered.items():
        raise InvalidInput(f"In message {number}, the call {call_id!r:.80} of {name} has no result right after it.")
    return entries


def begin_with(tx: Draft, conversation_id: str, entries: Sequence[Mapping[str, Json]]) -> None:
    conversation, receipt = tx.conversation(conversation_id), keys.memo(conversation_id, "import", digest(entries))
    if not entries or tx.get(receipt) is not None:
        return
    if conversation.last or conversation.fork or conversation.run:
        raise RequestConflict(
            f"The conversation {conversation.name or conversation.id} has another history already. "
            "Import into a new one."
        )
    tx.put(receipt, {"value": None})
    ids: dict[str, str] = {}  # Providers differ in the ids that they accept, and all accept ours.
    for entry in entries:
        data = dict(entry["data"])
        if "calls" in data:
            ids = {each["id"]: "call_" + tx.new_id("e", conversation_id)[1:] for each in data["calls"]}
            data["calls"] = [{**each, "id": ids[each["id"]]} for each in data["calls"]]
        elif "call" in data:
            data["call"] = ids[data["call"]]
        append_entry(tx, conversation_id, entry["kind"], entry["text"], entry["error"], freeze(data))
