"""Fits a conversation's history, whichever models wrote it, to the model that is asked now."""

import base64
import hashlib
import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from typing import Final

from ...actors import Image, Json, Message, Request
from .schemas import fitted_tool

NO_IMAGES: Final = "no_images"
NO_REASONING: Final = "no_reasoning"
CUTS: Final = frozenset({NO_IMAGES, NO_REASONING})
"""Workarounds that leave out what a server refused. A reply records them, and they hold for the messages before it."""

_IMAGE_TYPES: Final = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})


def own_native(request: Request, message: Message, protocol: str) -> Json:
    """The message's native data if this very model wrote it. Signatures mean nothing to any other."""
    native = message.native
    if isinstance(native, dict) and native.get("protocol") == protocol:
        return native if message.model == f"{request.provider}/{request.model}" else None
    return None


def fitted(request: Request, protocol: str, workarounds: Set[str]) -> Request:
    """The request without other models' reasoning, and with a note in place of each image that cannot be sent."""
    cuts = set(workarounds & CUTS)
    messages = []
    for message in reversed(request.messages):
        if native := own_native(request, message, protocol):
            if NO_REASONING in cuts:
                message = replace(message, native=None, thinking="")
            cuts.update(CUTS.intersection(native.get("workarounds", ())))
        elif message.native is not None or message.thinking:
            message = replace(message, native=None, thinking="")
        if message.images:
            kept = [] if NO_IMAGES in cuts else [image for image in message.images if image.media_type in _IMAGE_TYPES]
            notes = ["[An image is left out here: this model cannot read it.]"] * (len(message.images) - len(kept))
            message = replace(message, images=kept, text="\n".join(filter(None, [message.text, *notes])))
        messages.append(message)
    claude = protocol == "anthropic" or "claude" in request.model
    tools = [fitted_tool(tool, ascii_names=claude) for tool in request.tools]
    return replace(request, messages=messages[::-1], tools=tools)


def with_system(request: Request, inline: bool) -> tuple[str, Sequence[Message | str]]:
    """The leading system prompt, and the messages with the prompt's later changes, as text, among them if `inline`."""
    if not inline or not request.system_history:
        return request.system, request.messages
    (_, first), *changes = request.system_history
    return first, list(_interleave(request.messages, changes))


def _interleave(messages: Sequence[Message], changes: list[tuple[int, str]]) -> Iterator[Message | str]:
    # A change waits for the next assistant message: Anthropic allows no other place, and results stay by their calls.
    for index, message in enumerate(messages):
        opens_turn = message.role == "assistant" and index > 0 and messages[index - 1].role != "assistant"
        if opens_turn and changes and changes[0][0] <= index:
            yield "\n\n".join(text for at, text in changes if at <= index)
            changes = [(at, text) for at, text in changes if at > index]
        yield message
    if changes:
        yield "\n\n".join(text for _, text in changes)


def laid_out(message: Message, call_type: str, text_type: str) -> Iterator[tuple[Json, Json]]:
    """Pairs each part of a reply, in the order in which it was written, with its text or call.

    Native data keeps reasoning whole, but of a text only its length and of a call only its place.
    """
    parts = (message.native or {}).get("parts", ())
    length = sum(part["length"] for part in parts if part["type"] == text_type)
    if length != len(message.text) or sum(part["type"] == call_type for part in parts) != len(message.calls):
        parts = [
            *(part for part in parts if part["type"] not in (call_type, text_type)),
            {"type": text_type, "length": len(message.text)},
            *[{"type": call_type}] * len(message.calls),
        ]
    calls, start = iter(message.calls), 0
    for part in parts:
        if part["type"] == text_type:
            text = message.text[start : start + part["length"]]
            start += part["length"]
            if text.strip():
                yield part, text
        else:
            yield part, next(calls) if part["type"] == call_type else None


def tool_name(name: str) -> str:
    """A model can invent a name that its own server refuses to take back."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "unnamed"


def result_text(message: Message) -> str:
    if message.text.strip():
        return message.text
    return "(see the image)" if message.images else "(no output)"


def encoded(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{encoded(image)}"


def digest(text: str, length: int) -> str:
    """Letters and digits that stand for `text`, the same in every process."""
    return base64.b64encode(hashlib.sha256(text.encode()).digest(), b"Aa")[:length].decode()
