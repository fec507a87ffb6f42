"""Fits a conversation's history, whichever models wrote it, to the model that is asked now."""

import base64
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Final, TypeAlias

from ...actors import Json, Message, Request, ToolSpec
from .attachments import NO_FILES, NO_IMAGES, with_readable_attachments
from .schemas import fitted_tool
from .tool_changes import ToolChange

NO_REASONING: Final = "no_reasoning"
CUTS: Final = frozenset({NO_IMAGES, NO_FILES, NO_REASONING})
"""Workarounds that leave out what a server refused. A reply records them, and they hold for the messages before it."""

Turn: TypeAlias = Message | str | ToolChange
"""A message, or a change of the system prompt or of the tools."""


def own_native(request: Request, message: Message, protocol: str) -> Json:
    """The message's native data if this very model wrote it. Signatures mean nothing to any other."""
    native = message.native
    if isinstance(native, dict) and native.get("protocol") == protocol:
        return native if message.model == f"{request.provider}/{request.model}" else None
    return None


def fitted(
    request: Request, protocol: str, workarounds: Set[str], file_types: re.Pattern[str], *, resumes_turns: bool = False
) -> Request:
    """The request without other models' reasoning, and with a note in place of each attachment that cannot be sent."""
    cuts = set(workarounds & CUTS)
    spared = {NO_FILES}  # The input that a cut's own request answered keeps its files.
    messages = []
    for message in reversed(request.messages):
        if message.images or message.files:
            left_out = frozenset(cuts - spared if message.role == "user" else cuts)
            message = message.form(with_readable_attachments, file_types, left_out)
        spared = set()
        if message.native and (native := own_native(request, message, protocol)):
            if NO_REASONING in cuts:
                message = message.form(_without_reasoning)
            if recorded := CUTS.intersection(native.get("workarounds", ())):
                spared, cuts = {NO_FILES} - cuts, cuts | recorded
        elif message.native is not None or message.thinking:
            message = message.form(_without_reasoning)
        messages.append(message)
    if messages and messages[0].role == "assistant" and not (resumes_turns and messages[0].native):
        messages.insert(0, Message("user", "Go on."))
    claude = protocol == "anthropic" or "claude" in request.model
    tools = request.tools[0].form(_fitted_tools, claude, *request.tools) if request.tools else ()
    return replace(request, messages=messages[::-1], tools=tools)


def _fitted_tools(first: ToolSpec, ascii_names: bool, *tools: ToolSpec) -> tuple[ToolSpec, ...]:
    """A list's form is kept with the `first` of its tools."""
    return tuple(tool.form(fitted_tool, ascii_names) for tool in tools)


def _without_reasoning(message: Message) -> Message:
    return replace(message, native=None, thinking="")


def with_changes(request: Request, inline: bool, tools: Mapping[int, ToolChange]) -> tuple[str, Sequence[Turn]]:
    """The leading prompt, and the messages with changes among them: of tools, and if `inline` of the prompt."""
    (_, first), *changes = (inline and request.system_history) or [(0, request.system)]
    return first, list(_interleave(request.messages, changes, tools)) if changes or tools else request.messages


def _interleave(
    messages: Sequence[Message], changes: list[tuple[int, str]], tools: Mapping[int, ToolChange]
) -> Iterator[Turn]:
    # A change waits for the next assistant message: Anthropic allows no other place, and results stay by their calls.
    for index, message in enumerate(messages):
        opens_turn = message.role == "assistant" and index > 0 and messages[index - 1].role != "assistant"
        if opens_turn and changes and changes[0][0] <= index:
            yield "\n\n".join(text for at, text in changes if at <= index)
            changes = [(at, text) for at, text in changes if at > index]
        if index in tools:
            yield tools[index]
        yield message
    if changes and messages[-1].role != "assistant":
        yield "\n\n".join(text for _, text in changes)
    if len(messages) in tools:
        yield tools[len(messages)]


def laid_out(message: Message, call_type: str, text_type: str) -> Iterator[tuple[Json, Json]]:
    """Pairs each part of a reply, in the order in which it was written, with its text or call.

    Native data keeps other parts whole, but of a text only its length and of a call only its place.
    """
    parts = (message.native or {}).get("parts", ())
    length = sum(part["length"] for part in parts if part["type"] == text_type)
    whole_text = message.text
    if message.native and message.native.get("textless"):  # The kernel's stand-in for no text is not for this model.
        whole_text = " " * length
    if length != len(whole_text) or sum(part["type"] == call_type for part in parts) != len(message.calls):
        parts = [
            *(part for part in parts if part["type"] not in (call_type, text_type)),
            {"type": text_type, "length": len(whole_text)},
            *[{"type": call_type}] * len(message.calls),
        ]
    calls, start = iter(message.calls), 0
    for part in parts:
        if part["type"] == text_type:
            text = whole_text[start : start + part["length"]]
            start += part["length"]
            if text.strip() or ("phase" in part and not text):
                yield part, text
        else:
            yield part, next(calls) if part["type"] == call_type else None


def tool_name(name: str) -> str:
    """A model can invent a name that its own server refuses to take back."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "unnamed"


def result_text(message: Message) -> str:
    if message.text.strip():
        return message.text
    return "(see the attachment)" if message.images or message.files else "(no output)"


def digest(text: str, length: int) -> str:
    """Letters and digits that stand for `text`, the same in every process."""
    return base64.b64encode(hashlib.sha256(text.encode()).digest(), b"Aa")[:length].decode()
