"""OpenAI's Chat Completions protocol, as its many servers speak it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Final

from ...actors import Deferred, Emit, File, Image, Json, Message, ModelError, Request, Response, ToolSpec
from .attachments import file_name
from .base import NO_OUTPUT_LIMIT, HttpProvider
from .catalog import is_openai_model
from .chat_reader import ChatReader
from .effort import effort, effort_remedies
from .failures import EmptyReply, Rejection
from .history import NO_REASONING, Turn, digest, result_text, tool_name, with_changes
from .settings import TOOL_MODES, merged, openai_format, openai_settings
from .tool_changes import ToolOffer
from .wire import Base64, Encoded, data_url, tool_list

ALTERNATE_ROLES: Final = "alternate_roles"
ALWAYS_REASONING_CONTENT: Final = "always_reasoning_content"
COMPLETION_TOKENS: Final = "max_completion_tokens"
NO_STREAM_OPTIONS: Final = "no_stream_options"
SIGN_CALLS: Final = "sign_calls"
TOOLS_WITHOUT_REASONING: Final = "tools_without_reasoning"

_NEEDED_BY_MODEL: Final = {
    ALTERNATE_ROLES: re.compile(r"stral|ixtral", re.IGNORECASE),
    ALWAYS_REASONING_CONTENT: re.compile(r"^deepseek-(?!.*:)"),
    COMPLETION_TOKENS: re.compile(r"^(gpt-\d|o\d)"),
    SIGN_CALLS: re.compile(r"^(models/)?gemini-[3-9]"),
}
_NEEDED_ON_REFUSAL: Final = {
    ALTERNATE_ROLES: re.compile(r"after role .tool|roles must alternate", re.IGNORECASE),
    ALWAYS_REASONING_CONTENT: re.compile(
        r"reasoning_content.*(must|missing)|missing.*reasoning_content", re.IGNORECASE
    ),
    COMPLETION_TOKENS: re.compile(r"use .max_completion_tokens", re.IGNORECASE),
    NO_STREAM_OPTIONS: re.compile(r"stream_options"),
    SIGN_CALLS: re.compile(r"missing a .?thought_signature", re.IGNORECASE),
    NO_REASONING: re.compile(r"signature|encrypted|reasoning(_content|_details)\b|'reasoning'", re.IGNORECASE),
}
_TOOLS_NEED_RESPONSES: Final = re.compile(r"tools with reasoning|/v1/responses", re.IGNORECASE)
_LEAST_LOCAL_WINDOW: Final = 4096
_MOST_CALLS: Final = 128
_AUDIO_FORMATS: Final = {"mpeg": "mp3", "mp4": "m4a", "wave": "wav", "vnd.wave": "wav"}
# Google's documented stand-in for the signature of a call that another model made.
_UNSIGNED: Final = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class OpenAIChat(HttpProvider):
    """Any server that speaks Chat Completions. `base_url` ends in `/v1`, as for OpenAI's SDK."""

    _protocol = "chat"
    _path = "/chat/completions"
    _file_types = re.compile("application/pdf|audio/.*")

    def _reader(self, emit: Emit) -> ChatReader:
        return ChatReader(emit)

    async def _answer(self, request: Request, emit: Emit) -> Response | Deferred:
        try:
            reply = await super()._answer(request, emit)
        except EmptyReply:
            self._suspect_overflow(request, 0)
            raise
        if isinstance(reply, Response) and not (reply.text or reply.thinking or reply.calls):
            self._suspect_overflow(request, reply.usage.input_tokens)
        return reply

    def _suspect_overflow(self, request: Request, counted: int) -> None:
        """LM Studio answers an overlong prompt with a well-formed reply that says nothing."""
        window = self.describe(request.model).context_window or (None if self._listed_as else _LEAST_LOCAL_WINDOW)
        if window and (tokens := counted or request.estimated_tokens) >= window:
            raise ModelError(
                f"The reply to about {tokens:,} tokens was empty, which suggests an overflow.", overflow=True
            )

    def _body(self, request: Request, offer: ToolOffer, workarounds: Set[str]) -> dict[str, Json]:
        needs = {*workarounds, *(name for name, models in _NEEDED_BY_MODEL.items() if models.search(request.model))}
        messages = _messages(request, needs, inline_system=bool(self._system_updates))
        body: dict[str, Json] = {"model": request.model, "messages": messages, "stream": True}
        if NO_STREAM_OPTIONS not in needs:
            body["stream_options"] = {"include_usage": True}
        if request.tools:
            body["tools"] = tool_list(request.tools, _tool)
        if request.max_tokens and NO_OUTPUT_LIMIT not in needs:
            body["max_completion_tokens" if COMPLETION_TOKENS in needs else "max_tokens"] = request.max_tokens

        if request.tools and TOOLS_WITHOUT_REASONING in needs and request.thinking in (None, "off"):
            body["reasoning_effort"] = "none"
        elif level := effort(request, needs):
            body["reasoning_effort"] = level
        if request.model.startswith("anthropic/"):
            _mark_for_caching(messages)
        elif request.conversation_id and is_openai_model(request.model) and self.base_url == self._vendor_url:
            body["prompt_cache_key"] = digest(request.conversation_id, 32)
        return merged(body, self._extra_body, self._settings(request, needs), request.vendor_fields)

    def _settings(self, request: Request, workarounds: Set[str]) -> dict[str, Json]:
        settings = openai_settings(request, workarounds, self._has_tools(request))
        if settings.get("tool_choice", "auto") not in TOOL_MODES:
            settings["tool_choice"] = {"type": "function", "function": {"name": request.tool_choice}}
        # Other servers hold every reply to the format, so that the model can no longer call a tool.
        if (not request.tools or is_openai_model(request.model)) and (form := openai_format(request, workarounds)):
            settings["response_format"] = {"type": "json_schema", "json_schema": form}
        return settings

    def _remedies(self, request: Request, rejection: Rejection) -> Iterator[str]:
        if rejection.overflow:
            # The prompt may fit, with only the room asked for the answer too large. What is left is then the limit.
            if request.max_tokens and re.search(r"[1-9]\d* in the (completion|output)|is too large", str(rejection)):
                yield NO_OUTPUT_LIMIT
        elif _TOOLS_NEED_RESPONSES.search(rejection.evidence):
            if request.thinking is None:
                yield TOOLS_WITHOUT_REASONING
        else:
            yield from (name for name, sign in _NEEDED_ON_REFUSAL.items() if sign.search(rejection.evidence))
            yield from effort_remedies(request, rejection)

    def _advice(self, rejection: Rejection) -> str | None:
        if _TOOLS_NEED_RESPONSES.search(rejection.evidence) or "reasoning_effort" in rejection.evidence:
            return "Use OpenAIResponses for this model."
        return super()._advice(rejection)


def _tool(tool: ToolSpec) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _messages(request: Request, needs: Set[str], inline_system: bool) -> list[Json]:
    system, history = with_changes(request, inline_system, {})
    wire: list[Json] = [{"role": "system", "content": system}] if system.strip() else []
    signed_ids = _signed_ids(request.messages)
    # Neighbouring user messages become one. It also carries what results attach, which a tool message cannot.
    speakers: list[Message] = []
    said: list[str | Image | File] = []

    def end_user_turn() -> None:
        if said:
            if ALTERNATE_ROLES in needs and wire and wire[-1]["role"] == "tool":
                wire.append({"role": "assistant", "content": "I have the tool results."})
            wire.append(speakers[0].form(_user, *said))
            said.clear()
        speakers.clear()

    for message in _in_takeable_rounds(history):
        if not isinstance(message, Message):
            end_user_turn()
            wire.append({"role": "system", "content": message})
        elif message.role == "user":
            speakers.append(message)
            said += [message.text] * bool(message.text.strip())
            said += [*message.images, *message.files]
        elif message.role == "tool":
            wire.append(message.form(_result, signed_ids.get(message.call_id)))
            if message.images or message.files:
                speakers.append(message)
                kind = "Files" if message.files else "Images"
                said += [f"{kind} from the tool {message.name}:", *message.images, *message.files]
        elif message.calls or message.text.strip():
            end_user_turn()
            own_ids = tuple([signed_ids.get(call.id) for call in message.calls]) if message.calls else ()
            turn: Json = message.form(_assistant, own_ids, ALWAYS_REASONING_CONTENT in needs, SIGN_CALLS in needs)
            if wire and wire[-1]["role"] == "assistant":
                turn = {**turn, "content": "\n\n".join(filter(None, [wire.pop()["content"], turn["content"]]))}
            wire.append(turn)
    end_user_turn()
    return wire


def _in_takeable_rounds(history: Sequence[Turn]) -> Iterator[Turn]:
    """A model can make more calls at once than its server takes back in one message."""
    openings: dict[str | None, Message] = {}
    for message in history:
        if isinstance(message, Message) and len(calls := message.calls) > _MOST_CALLS:
            for start in range(_MOST_CALLS, len(calls), _MOST_CALLS):
                openings[calls[start].id] = Message("assistant", calls=calls[start : start + _MOST_CALLS])
            message = replace(message, calls=calls[:_MOST_CALLS])
        elif openings and isinstance(message, Message) and message.call_id in openings:
            yield openings[message.call_id]
        yield message


def _mark_for_caching(messages: list[Json]) -> None:
    """Claude, behind OpenRouter too, caches only what is marked."""
    for at in (0, -1):
        content = messages[at]["content"]
        *parts, last = [{"type": "text", "text": content}] if isinstance(content, str) else content
        messages[at] = {**messages[at], "content": [*parts, {**last, "cache_control": {"type": "ephemeral"}}]}


def _signed_ids(messages: Sequence[Message]) -> Mapping[str | None, str]:
    """OpenRouter finds a call's signature by the id that it gave the call."""
    ours: dict[str, str] = {}
    for message in messages:
        if message.native and (signed := message.native.get("signed_ids")):
            for position, call in enumerate(message.calls):
                if original := signed.get(str(position)):
                    ours.setdefault(original, call.id)
    return {call_id: original for original, call_id in ours.items()}


def _wire_id(call_id: str | None) -> str:
    """Nine letters and digits, which is the only form that Mistral takes and which suits every other server."""
    return digest(call_id or "", 9)


def _result(message: Message, signed_id: str | None) -> Encoded:
    call_id = signed_id or _wire_id(message.call_id)
    return Encoded({"role": "tool", "tool_call_id": call_id, "content": result_text(message)})


def _user(first: Message, *parts: str | Image | File) -> Encoded:
    """A turn's form is kept with the `first` of its messages."""
    texts = [part for part in parts if isinstance(part, str)]
    content = "\n\n".join(texts) if len(texts) == len(parts) else [*map(_user_part, parts)]
    return Encoded({"role": "user", "content": content})


def _user_part(part: str | Image | File) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": data_url(part)}}
    if part.media_type.startswith("audio/"):
        kind = part.media_type.removeprefix("audio/").removeprefix("x-")
        return {"type": "input_audio", "input_audio": {"data": Base64(part), "format": _AUDIO_FORMATS.get(kind, kind)}}
    return {"type": "file", "file": {"filename": file_name(part), "file_data": data_url(part)}}


def _assistant(
    message: Message, signed_ids: Sequence[str | None], needs_reasoning: bool, needs_signature: bool
) -> Encoded:
    native = message.native or {}
    turn: dict[str, Json] = {"role": "assistant", "content": message.text if message.text.strip() else ""}
    if details := native.get("reasoning_details"):
        turn["reasoning_details"] = details
    elif field := native.get("reasoning_field"):
        turn[field] = message.thinking
    if blocks := native.get("thinking_blocks"):
        turn["thinking_blocks"] = blocks
    if signed := native.get("message_content"):
        turn["extra_content"] = signed
    if needs_reasoning and message.calls:
        turn.setdefault("reasoning_content", "")
    extras = native.get("extra_content") or ({"0": _UNSIGNED} if needs_signature else {})
    for position, call in enumerate(message.calls):
        function = {"name": tool_name(call.name), "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        extra = {"extra_content": extras[str(position)]} if str(position) in extras else {}
        call_id = signed_ids[position] or _wire_id(call.id)
        turn.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function} | extra)
    return Encoded(turn)
