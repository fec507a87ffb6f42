"""Reads a stream of Anthropic's Messages protocol."""

from dataclasses import dataclass, field
from typing import Final

from ...actors import Call, Emit, Json, ModelError, Response, Usage
from ...storage import clean_text
from .events import json_or_text
from .reader import Reader, argument_text, name_in, reported_cost, spliced, stop_for, tokens

THINKING_BLOCKS: Final = ("thinking", "redacted_thinking")

_VOID_BEFORE_FALLBACK: Final = (*THINKING_BLOCKS, "tool_use", "connector_text")
"""What a model that then declined had begun. The model that takes over makes its own calls."""


@dataclass(slots=True)
class _Block:
    fields: dict[str, Json]
    pieces: dict[str, list[str]] = field(default_factory=dict)
    incomplete: bool = False

    @property
    def type(self) -> str:
        return str(self.fields.get("type"))

    def whole(self) -> dict[str, Json]:
        return self.fields | {name: clean_text("".join(pieces)) for name, pieces in self.pieces.items()}


class AnthropicReader(Reader):
    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        self._blocks: list[_Block] = []
        self._by_index: dict[int, _Block] = {}
        self._usage: dict[str, Json] = {}
        self._stop = self._explanation = ""
        self._id: str | None = None
        self._model: str | None = None
        self._container: str | None = None

    def feed(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._add(event["index"], event["delta"])
            case "content_block_start":
                self._start(event["index"], event["content_block"])
            case "content_block_stop" if block := self._by_index.get(event.get("index")):
                self.advance()
                block.incomplete = bool(event.get("incomplete"))
            case "message_start" if self._blocks:
                raise spliced()
            case "message_start":
                self._read_message(event["message"])
            case "message_delta":
                self._read_message({**(event.get("delta") or {}), "usage": event.get("usage")})
            case "message" | "message_stop":
                self._read_message(event)
                self.complete = self.ended = True

    def _read_message(self, message: Json) -> None:
        self._id, self._model = name_in(message, "id") or self._id, name_in(message, "model") or self._model
        for index, block in enumerate(message.get("content") or ()):
            self._start(index, block)
        self._container = name_in(message.get("container") or {}, "id") or self._container
        self._stop = message.get("stop_reason") or self._stop
        self._explanation = (message.get("stop_details") or {}).get("explanation") or self._explanation
        self._usage |= {name: count for name, count in (message.get("usage") or {}).items() if count is not None}

    def _start(self, index: int, fields: Json) -> None:
        self.advance()
        block = self._by_index[index] = _Block(dict(fields))
        self._blocks.append(block)
        if block.type in ("text", "thinking"):
            self._add(index, {block.type: fields.get(block.type) or ""})
        elif block.type == "fallback":
            self._model = name_in(fields.get("to") or {}, "model") or self._model

    def _add(self, index: int, delta: Json) -> None:
        block = self._by_index[index]
        for name, piece in delta.items():
            if name == "type" or piece is None:
                continue
            if name == "citation":
                self.advance()
                block.fields["citations"] = [*(block.fields.get("citations") or ()), piece]
            elif name == "signature" or block.type == "compaction" or not isinstance(piece, str):
                block.fields[name] = piece or block.fields.get(name, piece)  # These come whole.
            else:
                block.pieces.setdefault(name, []).append(piece)
                if name == block.type and name in ("text", "thinking"):
                    self.show(name, piece)
                elif piece:
                    self.advance(len(piece))

    def _standing(self) -> list[_Block]:
        """A call that the end of the reply cut off stands, so that the model is told of it."""
        handover = max((at for at, block in enumerate(self._blocks) if block.type == "fallback"), default=0)
        return [
            block
            for at, block in enumerate(self._blocks)
            if not (at < handover and block.type in _VOID_BEFORE_FALLBACK)
            and not (block.incomplete and block.type != "tool_use")
        ]

    def reply(self) -> Response:
        usage, stop = _billed(self._usage), stop_for(self._stop)
        if self._stop == "schema_enforcement_failed":
            raise ModelError("The model stopped with schema_enforcement_failed.", retryable=True, usage=usage)
        texts, thoughts, calls, keep = [], [], [], False
        parts: list[Json] = []
        for block in self._standing():
            whole = block.whole()
            streamed_input = whole.pop("partial_json", "")
            match block.type:
                case "text":
                    texts.append(whole["text"])
                    cited = {"citations": whole["citations"]} if whole.get("citations") else {}
                    parts.append({"type": "text", "length": len(whole["text"]), **cited})
                    keep = keep or bool(cited)
                case "tool_use":
                    calls.append(Call(whole.get("name") or "", streamed_input or argument_text(whole.get("input"))))
                    parts.append({name: whole[name] for name in ("type", "caller", "toolset_name") if whole.get(name)})
                    stop = "length" if block.incomplete and stop in ("end", "pause") else stop
                case "thinking":
                    thoughts.append(whole["thinking"])
                    if whole.get("signature"):
                        parts.append({name: whole[name] for name in ("type", "thinking", "signature")})
                case _:
                    if streamed_input:
                        whole["input"] = json_or_text(streamed_input)
                    if not (streamed_input and isinstance(whole["input"], str)):  # Or else it was cut off.
                        parts.append(whole)
                        keep = keep or block.type not in THINKING_BLOCKS
                        self.looped = self.looped or "tool_use_id" in whole
        passes = [each for each in _iterations(self._usage) if each.get("type") in ("message", "fallback_message")]
        more = {"container": self._container, "searches": tokens(self._usage, "server_tool_use", "web_search_requests")}
        reply = Response(
            text="".join(texts),
            thinking="\n\n".join(filter(None, thoughts)),
            calls=calls,
            usage=usage,
            native={"parts": parts} | {name: value for name, value in more.items() if value},
            keep=keep,
            context_tokens=_counted(passes[-1:]).tokens or None,
            model=self._model,
            id=self._id,
            fell_back=any(each["type"] in ("fallback", "fallback_message") for each in (*parts, *passes)),
        )
        return self.finished(reply, stop, self._explanation)


def _iterations(usage: Json) -> list[Json]:
    listed = usage.get("iterations")
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _billed(usage: Json) -> Usage:
    """The report's own figures leave out compactions, advisors, and what a model wrote before it declined."""
    iterations = _iterations(usage)
    served_by = next((each.get("model") for each in iterations if each.get("type") == "fallback_message"), None)
    declined = [each for each in iterations if served_by and each.get("model") not in (None, served_by)]
    return _counted(
        [
            usage,
            *(each for each in iterations if each.get("type") in ("compaction", "advisor_message")),
            *(each for each in declined if each.get("type") == "message" and tokens(each, "output_tokens")),
        ]
    )


def _counted(reports: list[Json]) -> Usage:
    names = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    fresh, output, read, written = (sum(tokens(each, name) for each in reports) for name in names)
    return Usage(fresh + read + written, output, read, written, sum(map(reported_cost, reports)))
