"""Anthropic's Messages protocol."""

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Final

from ...actors import Call, Emit, File, Image, Json, Message, Request, ToolSpec
from .anthropic_reader import THINKING_BLOCKS, AnthropicReader
from .attachments import file_name
from .base import HttpProvider
from .failures import Rejection
from .history import NO_REASONING, Turn, laid_out, result_text, tool_name, with_changes
from .reader import Reader
from .schemas import closed_schema
from .settings import NO_NATIVE_OUTPUT, NO_TEMPERATURE, merged
from .tool_changes import ToolChange, ToolOffer, offer_tools
from .wire import Base64, Encoded, tool_list

DROP_STALE_THINKING: Final = "drop_stale_thinking"
OFF_IS_BETWEEN_TOOLS: Final = "off_is_between_tools"
ALWAYS_THINKS: Final = "always_thinks"
ONE_SYSTEM_PROMPT: Final = "one_system_prompt"

_BINDING_BETA: Final = "thinking-binding-controls-2026-08-01"
_INLINE_TOOLS_BETA: Final = "inline-tools-2026-09-15"
_BUDGETS: Final = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384}
# Written as "every Claude but the old ones", so that a new model gets the new behaviour.
_ADAPTIVE: Final = re.compile(r"claude-(?!3|\w+-4(-[015])?(-\d{8}|-latest|@|$))")
_FIXED_SAMPLING: Final = re.compile(r"claude-(?!3|\w+-4(-[0156])?(-\d{8}|-latest|@|$))")
_NATIVE_OUTPUT: Final = re.compile(r"claude-(?!3|\w+-4(-[01])?(-\d{8}|-latest|@|$))")
_TOOL_MODES: Final = {"auto": "auto", "none": "none", "required": "any"}
_TAKES_SYSTEM_UPDATES: Final = re.compile(r"claude-(fable|mythos|opus-(4-8|[5-9]))")


class Anthropic(HttpProvider):
    """Claude, or any server that speaks the Messages protocol. `base_url` has no `/v1`, as for Anthropic's SDK."""

    _protocol = "anthropic"
    _path = "/v1/messages"
    _vendor = "ANTHROPIC"
    _vendor_url = "https://api.anthropic.com"
    _file_types = re.compile("application/pdf")
    _resumes_turns = True

    def _reader(self, emit: Emit) -> Reader:
        return AnthropicReader(emit)

    def _protocol_headers(self, body: Json) -> dict[str, str]:
        headers = {"anthropic-version": "2023-06-01"}
        if self._endpoint.key:
            headers["x-api-key"] = self._endpoint.key
        told = (block for turn in body["messages"] if turn["role"] == "system" for block in turn["content"])
        betas = {
            _BINDING_BETA: "block_binding" in body.get("thinking", ()),
            _INLINE_TOOLS_BETA: any(block["type"] != "text" for block in told),
        }
        if needed := ",".join(name for name, is_needed in betas.items() if is_needed):
            headers["anthropic-beta"] = needed
        return headers

    def _takes_updates(self, request: Request, workarounds: Set[str]) -> bool:
        wanted = _TAKES_SYSTEM_UPDATES.search(request.model) if self._system_updates is None else self._system_updates
        return bool(wanted) and ONE_SYSTEM_PROMPT not in workarounds

    def _offer(self, request: Request, workarounds: Set[str]) -> ToolOffer:
        return offer_tools(request, workarounds, additions=self._takes_updates(request, workarounds), removals=True)

    def _body(self, request: Request, offer: ToolOffer, workarounds: Set[str]) -> dict[str, Json]:
        usual_limit = 32_000 if re.search("claude-(?!3)", request.model) else 4096
        body: dict[str, Json] = {
            "model": request.model,
            "stream": True,
            "max_tokens": request.max_tokens or usual_limit,
        }
        if offer.first:
            body["tools"] = tool_list(offer.first, _tool)
        body |= _thinking(request, body["max_tokens"], workarounds)
        body = merged(body, self._extra_body, self._settings(request, workarounds), request.vendor_fields)
        if container := _open_container(request.messages):
            given = body.get("container")
            body["container"] = {"id": container, **given} if isinstance(given, Mapping) else given or container
        keep_thinking = True
        if DROP_STALE_THINKING in workarounds:
            # The server can drop stale blocks for us only with adaptive thinking.
            thinking = body.get("thinking", {"type": "adaptive"})
            if keep_thinking := thinking["type"] == "adaptive":
                body["thinking"] = {**thinking, "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        if _FIXED_SAMPLING.search(request.model) or body.get("thinking", {}).get("type") in ("enabled", "adaptive"):
            for setting in ("temperature", "top_p", "top_k"):
                body.pop(setting, None)

        system, history = with_changes(request, self._takes_updates(request, workarounds), offer.changes)
        if system.strip():
            body["system"] = [_text(system)]
        body["messages"] = _turns(history, keep_thinking)
        # Cache the prefix that conversations share, this request's, and the last one's: a hit is looked for only
        # twenty blocks back from a mark, and a round of parallel calls can be longer.
        user_turns = [turn["content"] for turn in body["messages"] if turn["role"] == "user"]
        for blocks in filter(None, [body.get("system") or body.get("tools"), *user_turns[-2:]]):
            blocks[-1] = {**blocks[-1], "cache_control": {"type": "ephemeral"}}
        return body

    def _settings(self, request: Request, workarounds: Set[str]) -> dict[str, Json]:
        settings: dict[str, Json] = {}
        if request.temperature is not None and NO_TEMPERATURE not in workarounds:
            settings["temperature"] = request.temperature
        if self._has_tools(request) and (request.tool_choice or request.parallel_calls is not None):
            mode = _TOOL_MODES.get(request.tool_choice or "auto")
            settings["tool_choice"] = {"type": mode} if mode else {"type": "tool", "name": request.tool_choice}
            if request.parallel_calls is False and mode != "none":
                settings["tool_choice"]["disable_parallel_tool_use"] = True
        native = request.output_schema and NO_NATIVE_OUTPUT not in workarounds and _NATIVE_OUTPUT.search(request.model)
        if native and (schema := closed_schema(request.output_schema or {}, all_required=False)):
            settings["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        return settings

    def _remedies(self, request: Request, rejection: Rejection) -> Iterator[str]:
        said = rejection.evidence
        if "bound to a different conversation" in said:
            yield DROP_STALE_THINKING
        if re.search(r"bound to a different|signature|thinking` blocks?", said):
            yield NO_REASONING
        if request.thinking == "off" and re.search("thinking.*(disabled|between_tools)", said):
            if "between_tools" in said:
                yield OFF_IS_BETWEEN_TOOLS
            yield ALWAYS_THINKS
        if re.search(r"role .system", said):
            yield ONE_SYSTEM_PROMPT


def _thinking(request: Request, max_tokens: int, workarounds: Set[str]) -> dict[str, Json]:
    level = request.thinking
    if level is None:
        return {}
    if _ADAPTIVE.search(request.model):
        if level == "off" and ALWAYS_THINKS not in workarounds:
            return {"thinking": {"type": "between_tools" if OFF_IS_BETWEEN_TOOLS in workarounds else "disabled"}}
        effort = "low" if level in ("off", "minimal") else level
        return {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": effort}}
    forced = request.tool_choice not in (None, "auto", "none")  # Refused together with thinking on a budget.
    if level == "off" or forced or max_tokens <= _BUDGETS["minimal"] or _in_unsigned_turn(request.messages):
        return {}
    budget = max(_BUDGETS["minimal"], min(_BUDGETS[level], max_tokens * 3 // 4))
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def _in_unsigned_turn(messages: Sequence[Message]) -> bool:
    """Thinking on a budget cannot be turned on in a round of calls that began without it, as after a switch."""
    opening = None
    for message in reversed(messages):
        if message.role == "assistant":
            if not message.calls:
                break
            opening = message
    parts = (opening.native or {}).get("parts", ()) if opening else ()
    return opening is not None and not any(part["type"] in THINKING_BLOCKS for part in parts)


def _open_container(messages: Sequence[Message]) -> Json:
    """Where the server's code waits for our results, or for a paused turn to go on. Later it may have expired."""
    for message in reversed(messages):
        if message.role == "user" or (message.native and "container" in message.native):
            return (message.native or {}).get("container")
    return None


def _turns(history: Sequence[Turn], keep_thinking: bool) -> list[Json]:
    turns: list[Json] = []
    unpaired = _unpaired_server_calls([each for each in history if isinstance(each, Message)])
    for message in history:
        if not isinstance(message, Message):
            role, blocks = "system", [_text(message)] if isinstance(message, str) else _change_blocks(message)
        elif message.role == "assistant":
            role, blocks = "assistant", message.form(_reply_blocks, keep_thinking, unpaired)
        else:
            role, blocks = "user", message.form(_user_blocks)
        if blocks and turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": list(blocks)})
    for turn in turns:
        if turn["role"] == "user" and len(turn["content"]) > 1:
            turn["content"].sort(key=lambda block: block["type"] != "tool_result")
    if turns and turns[-1]["role"] == "assistant" and "text" in (last := turns[-1]["content"][-1]):
        turns[-1]["content"][-1] = {**last, "text": last["text"].rstrip()}  # A paused turn must not end on a space.
    return turns


def _server_call_id(part: Json) -> Json:
    """Of a call of one of the server's own tools, or of its result."""
    return part.get("id") if part["type"].endswith("_tool_use") else part.get("tool_use_id")


def _unpaired_server_calls(messages: Sequence[Message]) -> Set[Json]:
    """An abort, a fallback or a compaction can part a call from its result, and either alone is refused."""
    answered, paired, seen = set(), set(), set()
    still_open = True
    for message in reversed(messages):
        still_open = still_open and message.role != "user"
        for part in reversed(message.native.get("parts", ())) if message.native else ():
            if part["type"] == "fallback":
                still_open = False
            elif (call_id := _server_call_id(part)) is not None:
                seen.add(call_id)
                if "tool_use_id" in part:
                    answered.add(call_id)
                elif still_open or call_id in answered:
                    paired.add(call_id)
    return seen - paired


def _reply_blocks(message: Message, keep_thinking: bool, unpaired: Set[Json]) -> list[Json]:
    """Empty for a reply that only thought, which is refused."""
    blocks = list(_assistant_blocks(message, keep_thinking, unpaired))
    if all(block["type"] in THINKING_BLOCKS for block in blocks):
        blocks = [*blocks, _text(message.text)] if message.text.strip() else []
    return [*map(Encoded, blocks)]


def _user_blocks(message: Message) -> list[Json]:
    if message.role == "tool":
        return [*map(Encoded, _result_blocks(message))]
    return [*map(Encoded, [_text(message.text)] * bool(message.text.strip()) + _attachments(message))]


def _assistant_blocks(message: Message, keep_thinking: bool, unpaired: Set[Json]) -> Iterator[Json]:
    for part, value in laid_out(message, "tool_use", "text"):
        if isinstance(value, Call):
            yield {**part, "id": value.id, "name": tool_name(value.name), "input": value.arguments}
        elif value:
            yield _text(value) | ({"citations": part["citations"]} if "citations" in part else {})
        elif keep_thinking if part["type"] in THINKING_BLOCKS else _server_call_id(part) not in unpaired:
            yield part


def _tool(tool: ToolSpec) -> Json:
    return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}


def _change_blocks(change: ToolChange) -> list[Json]:
    removals = [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": name}} for name in change.removed]
    definitions = [{"type": "tool_definition", "definition": _tool(tool)} for tool in change.added]
    return [*removals, *({"type": "tool_addition", "tool": each} for each in definitions)]


def _result_blocks(message: Message) -> list[Json]:
    result = {"type": "tool_result", "tool_use_id": message.call_id}
    text, attachments = _text(result_text(message)), _attachments(message)
    if message.error:
        # An error result may hold only text.
        return [{**result, "is_error": True, "content": [text]}, *attachments]
    return [{**result, "content": [text, *attachments]}]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _source(attachment: Image | File) -> Json:
    return {"type": "base64", "media_type": attachment.media_type, "data": Base64(attachment)}


def _attachments(message: Message) -> list[Json]:
    documents = [{"type": "document", "source": _source(each), "title": file_name(each)} for each in message.files]
    return [*({"type": "image", "source": _source(each)} for each in message.images), *documents]
