"""A request as the model saw it, put together from the transcript and from what `runs/exchanges.py` kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...storage import Entry, Json, keys
from ...storage.values import EMPTY, freeze
from ..conversations.context import ModelContext, render_prompt
from ..conversations.transcripts import back_to_cut, read_entries, with_attachments
from ..definitions.model import File, Image, Message
from ..ledger.ledger import Ledger


@dataclass(frozen=True, slots=True, kw_only=True)
class SentRequest:
    """What a provider was given, after the hooks. It may hold what the app added for the model alone."""

    model: str
    system: str
    messages: Sequence[Mapping[str, Json]]
    """Each has `role`, `text`, `thinking`, `calls`, `call_id`, `name`, `error`, and the size of its `attachments`."""
    tools: Sequence[Mapping[str, Json]]
    settings: Mapping[str, Json]
    exact: bool
    """If not, it shows the transcript alone: Repertory 1.0 sent it, or the hooks changed too much to keep."""


def changes_key(run_id: str, entry_id: str) -> str:
    return keys.memo(run_id, "changes", entry_id)


def message_data(message: Message) -> dict[str, Json]:
    attached: list[Image | File] = [*message.images, *message.files]
    return {
        **{name: getattr(message, name) for name in ("role", "text", "thinking", "call_id", "name", "error")},
        "calls": [{"id": each.id, "name": each.name, "arguments": each.arguments} for each in message.calls],
        "attachments": [
            {"media_type": each.media_type, "name": getattr(each, "name", None), "size": len(each.data)}
            for each in attached
        ],
    }


async def sent_request(ledger: Ledger, run_id: str, response: Entry) -> SentRequest:
    context = ModelContext()
    earlier = read_entries(ledger, response.conversation_id, before=response.id, reverse=True)
    for entry in reversed(await back_to_cut(earlier)):
        context.add(await with_attachments(ledger, entry))
    wanted = [keys.setup(response.data.get("setup", "")), changes_key(run_id, response.id)]
    setup, memo = await ledger.read(lambda tx: [tx.get_unless_damaged(each) for each in wanted], wanted)
    changes = memo["value"] if memo else EMPTY
    exact = setup is not None and "lost" not in changes
    setup = setup or {"tools": [], "sections": list(context.sections), "settings": {}}

    stored = [message_data(each) for each in context.messages()]
    parts = changes.get("messages", [[0, len(stored)]])
    system = render_prompt({name: context.sections[name] for name in setup["sections"] if name in context.sections})
    shared, added = changes.get("system", [len(system), ""])
    tools = {each["name"]: each for each in setup["tools"]}
    return SentRequest(
        model=response.data.get("asked") or response.data.get("model", ""),
        system=system[:shared] + added,
        messages=freeze([it for part in parts for it in (stored[slice(*part)] if isinstance(part, list) else [part])]),
        tools=freeze([tools[each] if isinstance(each, str) else each for each in changes.get("tools", tools)]),
        settings={
            name: value for name, value in changes.get("settings", setup["settings"]).items() if value is not None
        },
        exact=exact,
    )
