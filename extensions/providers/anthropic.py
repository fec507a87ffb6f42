"""Anthropic's Messages protocol."""

import re
from collections.abc import Iterator, Sequence, Set
from typing import Final

from ...actors import Call, Emit, Image, Json, Message, ModelError, Request, Response, Usage
from ...storage import clean_text
from .base import HttpProvider
from .failures import Rejection
from .history import NO_REASONING, encoded, laid_out, result_text, tool_name, with_system
from .reader import Reader, argument_text, reported_cost, response, stop_for, tokens
from .schemas import closed_schema
from .settings import NO_NATIVE_OUTPUT, NO_TEMPERATURE, merged

DROP_STALE_THINKING: Final = "drop_stale_thinking"
OFF_IS_BETWEEN_TOOLS: Final = "off_is_between_tools"
ALWAYS_THINKS: Final = "always_thinks"
ONE_SYSTEM_PROMPT: Final = "one_system_prompt"

_BINDING_BETA: Final = "thinking-binding-controls-2026-08-01"
_BUDGETS: Final = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384}
_THINKING_BLOCKS: Final = ("thinking", "redacted_thinking")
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

    def _reader(self, emit: Emit) -> Reader:
        return AnthropicReader(emit)

    def _protocol_headers(self, body: Json) -> dict[str, str]:
        headers = {"anthropic-version": "2023-06-01"}
        if self._endpoint.key:
            headers["x-api-key"] = self._endpoint.key
        if "block_binding" in body.get("thinking", ()):
            headers["anthropic-beta"] = _BINDING_BETA
        return headers

    def _body(self, request: Request, workarounds: Set[str]) -> dict[str, Json]:
        usual_limit = 32_000 if re.search("claude-(?!3)", request.model) else 4096
        body: dict[str, Json] = {
            "model": request.model,
            "stream": True,
            "max_tokens": request.max_tokens or usual_limit,
        }
        if request.tools:
            body["tools"] = [
                {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
                for tool in request.tools
            ]
        body |= _thinking(request, body["max_tokens"], workarounds)
        body = merged(body, self._extra_body, self._settings(request, workarounds), request.vendor_fields)
        keep_thinking = True
        if DROP_STALE_THINKING in workarounds:
            # The server can drop stale blocks for us only with adaptive thinking.
            thinking = body.get("thinking", {"type": "adaptive"})
            if keep_thinking := thinking["type"] == "adaptive":
                body["thinking"] = {**thinking, "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        if _FIXED_SAMPLING.search(request.model) or body.get("thinking", {}).get("type") in ("enabled", "adaptive"):
            for setting in ("temperature", "top_p", "top_k"):
                body.pop(setting, None)

        inline = (
            bool(_TAKES_SYSTEM_UPDATES.search(request.model)) if self._system_updates is None else self._system_updates
        )
        system, history = with_system(request, inline and ONE_SYSTEM_PROMPT not in workarounds)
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
    return opening is not None and not any(part["type"] in _THINKING_BLOCKS for part in parts)


def _turns(history: Sequence[Message | str], keep_thinking: bool) -> list[Json]:
    turns: list[Json] = []
    for message in history:
        if isinstance(message, str):
            role, blocks = "system", [_text(message)]
        elif message.role == "assistant":
            role, blocks = "assistant", list(_assistant_blocks(message, keep_thinking))
        elif message.role == "tool":
            role, blocks = "user", _result_blocks(message)
        else:
            role, blocks = "user", [_text(message.text)] * bool(message.text.strip()) + [*map(_image, message.images)]
        if all(block["type"] in _THINKING_BLOCKS for block in blocks):
            continue
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": role, "content": blocks})
    for turn in turns:
        if turn["role"] == "user":
            turn["content"].sort(key=lambda block: block["type"] != "tool_result")
    return turns


def _assistant_blocks(message: Message, keep_thinking: bool) -> Iterator[Json]:
    for part, value in laid_out(message, "tool_use", "text"):
        if isinstance(value, Call):
            yield {"type": "tool_use", "id": value.id, "name": tool_name(value.name), "input": value.arguments}
        elif value:
            yield _text(value)
        elif keep_thinking:
            yield part


def _result_blocks(message: Message) -> list[Json]:
    result = {"type": "tool_result", "tool_use_id": message.call_id}
    text, images = _text(result_text(message)), [*map(_image, message.images)]
    if message.error:
        # An error result may hold only text.
        return [{**result, "is_error": True, "content": [text]}, *images]
    return [{**result, "content": [text, *images]}]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _image(image: Image) -> Json:
    return {"type": "image", "source": {"type": "base64", "media_type": image.media_type, "data": encoded(image)}}


class AnthropicReader(Reader):
    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}
        self._usage: dict[str, Json] = {}
        self._stop = self._explanation = ""

    def feed(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._add(event["index"], event["delta"])
            case "content_block_start":
                self._start(event["index"], event["content_block"])
            case "message_start":
                self._read_message(event["message"])
            case "message_delta":
                self._read_message({**(event.get("delta") or {}), "usage": event.get("usage")})
            case "message" | "message_stop":
                self._read_message(event)
                self.complete = self.ended = True

    def _read_message(self, message: Json) -> None:
        for index, block in enumerate(message.get("content") or ()):
            self._start(index, block)
        self._stop = message.get("stop_reason") or self._stop
        self._explanation = (message.get("stop_details") or {}).get("explanation") or self._explanation
        self._usage |= {name: count for name, count in (message.get("usage") or {}).items() if count is not None}

    def _start(self, index: int, block: Json) -> None:
        self.progress += 1
        self._blocks[index] = block
        self._add(index, block)

    def _add(self, index: int, delta: Json) -> None:
        if signature := delta.get("signature"):  # It comes whole, so a second one replaces the first.
            self._pieces[index, "signature"] = [signature]
        for field in ("text", "thinking", "partial_json"):
            if piece := delta.get(field):
                self._pieces.setdefault((index, field), []).append(piece)
                self.progress += 1
                if field in ("text", "thinking"):
                    self.show("text" if field == "text" else "thinking", piece)

    def _joined(self, index: int, field: str) -> str:
        return clean_text("".join(self._pieces.get((index, field), ())))

    def reply(self) -> Response:
        if self._stop == "schema_enforcement_failed":
            raise ModelError("The model stopped with schema_enforcement_failed.", retryable=True)
        self.refused = stop_for(self._stop) == "refusal"
        texts, thoughts, calls = [], [], []
        parts: list[Json] = []
        for index, block in self._blocks.items():
            match block.get("type"):
                case "text":
                    texts.append(self._joined(index, "text"))
                    parts.append({"type": "text", "length": len(texts[-1])})
                case "tool_use":
                    arguments = self._joined(index, "partial_json") or argument_text(block.get("input") or None)
                    calls.append(Call(block.get("name") or "", arguments))
                    parts.append({"type": "tool_use"})
                case "thinking":
                    thoughts.append(self._joined(index, "thinking"))
                    if signature := self._joined(index, "signature"):
                        parts.append({"type": "thinking", "thinking": thoughts[-1], "signature": signature})
                case "redacted_thinking":
                    parts.append(block)
        read, written = (tokens(self._usage, f"cache_{kind}_input_tokens") for kind in ("read", "creation"))
        usage = Usage(
            input_tokens=tokens(self._usage, "input_tokens") + read + written,
            output_tokens=tokens(self._usage, "output_tokens"),
            cache_read_tokens=read,
            cache_write_tokens=written,
            cost=reported_cost(self._usage),
        )
        return response(
            text="".join(texts),
            thinking="\n\n".join(filter(None, thoughts)),
            calls=calls,
            usage=usage,
            native={"parts": parts},
            stop=stop_for(self._stop),
            explanation=self._explanation,
        )
