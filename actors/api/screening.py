"""The `before_input` hooks. They run in the sender's own call, so what they refuse or take out is never stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic

from typing_extensions import TypeVar

from ...storage import Json, RepertoryError, keys
from ...storage.values import FrozenDict
from ..conversations.attachments import files_in, images_in
from ..conversations.records import agent_key
from ..definitions.agents import Agent
from ..definitions.config import Report
from ..definitions.extension import Block, Hook
from ..definitions.model import File, Image, Message
from ..engine import Engine
from ..errors import DefinitionError, InputRefused, describe
from ..ledger.draft import Draft
from ..system.effects import call_user_code
from .inputs import input_content
from .missing_guards import require_guards
from .transaction import on_behalf

Deps = TypeVar("Deps", default=Any)


@dataclass(frozen=True, slots=True)
class InputContext(Generic[Deps]):
    """The context of `before_input`. The input has no task yet, so nothing can be committed through it."""

    deps: Deps
    conversation_id: str
    agent: Agent
    metadata: Mapping[str, Json]
    """The conversation's, under that of the input."""


def has_input_hooks(engine: Engine) -> bool:
    return any(each.hooks["before_input"] for each in engine.config.registry.extensions.values())


def is_screened(content: Mapping[str, Json] | None) -> bool:
    """Of the entries that can be submitted, the model reads a user's and a reset's."""
    return content is not None and (content["kind"] == "user" or (content["kind"] == "reset" and bool(content["text"])))


def message_in(content: Mapping[str, Json]) -> Message:
    data = content.get("data", {})
    return Message("user", content["text"], images_in(data), files=files_in(data))


def parts_of(message: Message) -> list[str | Image | File]:
    return [message.text, *message.images, *message.files]


async def screen(
    engine: Engine, conversation_id: str, message: Message, metadata: Mapping[str, Json], sender: str | None
) -> Message:
    """The message as the hooks leave it."""

    def look(tx: Draft) -> tuple[Mapping[str, Hook], InputContext]:
        tags = {**tx.conversation(conversation_id).metadata, **on_behalf(tx, sender, conversation_id, metadata)}
        require_guards(engine, tx, conversation_id)
        code = engine.code_of(tx, conversation_id)
        ctx = InputContext(engine.config.deps(), conversation_id, code.agent, FrozenDict(tags))
        return code.hooks["before_input"], ctx

    hooks, ctx = await engine.ledger.read(look, [keys.conversation(conversation_id), agent_key(conversation_id)])
    for label, hook in hooks.items():
        match await _ask(engine, label, hook, ctx, message):
            case Block(reason):
                raise InputRefused(reason or "The input was refused.")
            case str(text):
                message = replace(message, text=text)
            case Message() as changed:
                message = replace(message, text=changed.text, images=changed.images, files=changed.files)
    return message


async def screen_entry(
    engine: Engine, conversation_id: str, content: Mapping[str, Json], metadata: Mapping[str, Json], sender: str | None
) -> Mapping[str, Json]:
    """The same for an entry to be."""
    passed = await screen(engine, conversation_id, message_in(content), metadata, sender)
    return FrozenDict(input_content(parts_of(passed)), kind=content["kind"])


async def screen_all(engine: Engine, conversation_id: str, history: Sequence[Message]) -> list[Message]:
    passed = []
    for number, each in enumerate(history, 1):
        try:
            passed.append(await screen(engine, conversation_id, each, {}, None) if each.role == "user" else each)
        except InputRefused as refusal:
            raise InputRefused(f"Message {number} was refused, so nothing was imported. {refusal}") from None
    return passed


async def _ask(engine: Engine, label: str, hook: Hook, ctx: InputContext, message: Message) -> object:
    try:
        answer = await call_user_code(hook, ctx, message)
        if not isinstance(answer, Block | Message | str | None):
            raise DefinitionError(f"It returned {type(answer).__name__}, and may return Block, Message, str or None.")
    except (Exception, SystemExit) as error:
        what, config = f"The hook before_input {label} failed with", engine.config
        config.report(Report("hook", f"Conversation {ctx.conversation_id}: {what} {describe(error)}", None, error))
        raise RepertoryError(f"{what} {config.conceal(error, ctx.conversation_id)}. Nothing was stored.") from None
    return answer
