"""Reads a Chat Completions stream."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Final

from ...actors import Call, Emit, Json, ModelError, Response
from .events import json_or_text
from .failures import Rejection
from .reader import Reader, Stop, argument_text, name_in, openai_usage, spliced, stop_for

_FAILED: Final = re.compile(r"error|abort|malformed|unexpected_tool_call|insufficient_system_resource", re.IGNORECASE)
_SOURCES: Final = ("citations", "search_results")
"""Beside the choices. Each chunk repeats the whole list."""


@dataclass(slots=True)
class _Draft:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra_content: Json = None
    named_again: bool = False


class ChatReader(Reader):
    closed_by_done = True

    def __init__(self, emit: Emit) -> None:
        super().__init__(emit)
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._reasoning_field: str | None = None
        self._details: list[dict[str, Json]] = []
        self._thinking_blocks: list[dict[str, Json]] = []
        self._calls: list[_Draft] = []
        self._by_index: dict[int, _Draft] = {}
        self._early_signature: Json = None
        self._finish = self._native_finish = ""
        self._usage: Json = {}
        self._annotations: list[Json] = []
        self._server_calls: list[Json] = []
        self._other_content: list[Json] = []
        self._sources: dict[str, Json] = {}
        self._extra_content: Json = None
        self._ids: Counter[str] = Counter()
        self._model: str | None = None

    def feed(self, event: Json) -> None:
        choice = (event.get("choices") or [None])[0] or {}
        if choice.get("error") or event.get("object") == "error":
            raise Rejection(choice.get("error") or event)
        self._usage = (
            event.get("usage") or choice.get("usage") or (event.get("x_groq") or {}).get("usage") or self._usage
        )
        # A whole `message` after pieces only repeats them.
        whole = not (self.progress or choice.get("delta")) and choice.get("message")
        delta = whole or choice.get("delta") or {}
        self.complete = self.complete or bool(whole and event.get("object") != "chat.completion.chunk")
        self._identify(event, delta)
        self._read_reasoning(delta)
        self._read_content(delta.get("content"))
        self._read_content(delta.get("refusal"))
        self.refused = self.refused or bool(delta.get("refusal"))
        for piece in delta.get("tool_calls") or ():
            self._read_call(piece)
        if function := delta.get("function_call"):  # The form from before there were tools.
            self._read_call({"index": 0, "function": function})
        self._annotations += delta.get("annotations") or ()
        self._extra_content = delta.get("extra_content") or self._extra_content
        self._server_calls += delta.get("executed_tools") or ()
        self._sources |= {name: event[name] for name in _SOURCES if event.get(name)}
        if (finish := choice.get("finish_reason")) and finish != "null":
            self.complete = True
            # A second finish reason does not undo a failure or a cut.
            if self._stop() == "end" and not _FAILED.search(self._finish):
                self._finish, self._native_finish = finish, choice.get("native_finish_reason") or self._native_finish

    def _identify(self, event: Json, delta: Json) -> None:
        self._model = self._model or name_in(event, "model")
        if (given := name_in(event, "id")) and len(self._ids) < 2:
            # Some servers give each chunk an id of its own, so only a break in a row of equal ones tells.
            if delta.get("role") and self.progress and given not in self._ids and self._ids.total() > 1:
                raise spliced()
            self._ids[given] += 1

    def _stop(self) -> Stop:
        """The vendor's own word, which a gateway adds, counts only if it is known to be bad."""
        native = stop_for(self._native_finish)
        return stop_for(self._finish) if native in ("end", "unknown") else native

    def _read_content(self, content: Json) -> None:
        if isinstance(content, str):
            self._text.append(self.show("text", content))
            return
        for part in content or ():
            if thinking := part.get("thinking"):
                text = thinking if isinstance(thinking, str) else "".join(piece.get("text", "") for piece in thinking)
                self._thinking.append(self.show("thinking", text))
            elif "text" in part:
                self._text.append(self.show("text", part["text"]))
            elif "thinking" not in part:
                self._other_content.append(part)

    def _read_reasoning(self, delta: Json) -> None:
        name = next((name for name in ("reasoning_content", "reasoning") if delta.get(name)), None)
        if name:
            self._reasoning_field = self._reasoning_field or name
            self._thinking.append(self.show("thinking", delta[name]))
        for block in delta.get("thinking_blocks") or ():
            self._read_thinking_block(block)
        for detail in delta.get("reasoning_details") or ():
            self.advance()
            key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type"))
            if key and not name:
                self._thinking.append(self.show("thinking", detail.get(key)))
            last = self._details[-1] if self._details else {}
            if (
                key
                and not last.get("signature")
                and all(last.get(same) == detail.get(same) for same in ("type", "index"))
            ):
                joined = (last.get(key) or "") + (detail.get(key) or "")
                last.update({name: value for name, value in detail.items() if value} | {key: joined})
            else:
                self._details.append(dict(detail))

    def _read_thinking_block(self, piece: Json) -> None:
        """Claude's own blocks, as LiteLLM passes them on. The piece with the signature may repeat all of the text."""
        self.advance()
        last = self._thinking_blocks[-1] if self._thinking_blocks else {}
        if not (piece.get("type") == last.get("type") == "thinking" and not last.get("signature")):
            self._thinking_blocks.append(dict(piece))
            return
        so_far, text, signature = last.get("thinking") or "", piece.get("thinking") or "", piece.get("signature")
        last.update(thinking=so_far if signature and text == so_far else so_far + text, signature=signature)

    def _read_call(self, piece: Json) -> None:
        function = piece.get("function") or {}
        given_id, index, name = str(piece.get("id") or ""), piece.get("index"), function.get("name") or ""
        arguments = argument_text(function.get("arguments"))
        extra = piece.get("extra_content")
        if index is not None:
            call = self._by_index.get(index)
        else:
            same_id = (call for call in reversed(self._calls) if call.id == given_id)
            call = next(same_id, self._calls[-1] if self._calls else None)
        if call is None and not (name or given_id or arguments):
            # Gemini may send a signature on its own, under a new index.
            if self._calls and not self._calls[-1].extra_content:
                self._calls[-1].extra_content = extra
            else:
                self._early_signature = extra or self._early_signature
            return
        if call is None or _starts_another(call, given_id, name, arguments):
            call = _Draft(given_id, name or (call.name if call else ""), extra_content=self._early_signature)
            self.advance()
            self._early_signature = None
            self._calls.append(call)
        if index is not None:
            self._by_index[index] = call
        call.named_again = bool(name and call.arguments and not arguments)
        call.id, call.name, call.extra_content = call.id or given_id, call.name or name, extra or call.extra_content
        if arguments:
            self.advance(len(arguments))
            call.arguments.append(arguments)

    def reply(self) -> Response:
        text = "".join(self._text)
        empty = not (text or self._calls)
        if _FAILED.search(self._finish) or (empty and _FAILED.search(self._native_finish)):
            raise ModelError(f"The model stopped with {self._native_finish or self._finish}.", retryable=True)
        if empty and self._finish in ("tool_calls", "function_call"):
            raise ModelError("The model stopped to call a tool, and the server sent no call.", retryable=True)
        usage, stop = openai_usage(self._usage), self._stop()
        self.looped = bool(self._server_calls) or "server_tool_use" in str(self._usage)
        if stop == "length" and not (self.progress or usage.output_tokens):
            stop = "window"
        detail_ids = {detail.get("id") for detail in self._details}
        native = {
            "reasoning_field": self._reasoning_field,
            "reasoning_details": self._details,
            "thinking_blocks": [each for each in self._thinking_blocks if each.get("signature") or each.get("data")],
            "annotations": self._annotations,
            "executed_tools": self._server_calls,
            "other_content": self._other_content,
            **self._sources,
            "message_content": self._extra_content,
            "extra_content": {str(at): call.extra_content for at, call in enumerate(self._calls) if call.extra_content},
            "signed_ids": {
                str(at): call.id for at, call in enumerate(self._calls) if call.id and call.id in detail_ids
            },
        }
        reply = Response(
            text=text,
            thinking="".join(self._thinking),
            calls=[Call(call.name, "".join(call.arguments)) for call in self._calls],
            usage=usage,
            native={key: value for key, value in native.items() if value},
            model=self._model,
            id=next(iter(self._ids), None),
        )
        return self.finished(reply, stop)


def _starts_another(call: _Draft, given_id: str, name: str, arguments: str) -> bool:
    """Index and id cannot be trusted: servers repeat both within a call, and also across calls."""
    if name and call.name and (name != call.name or (given_id and call.id and given_id != call.id)):
        return True
    # The same name again is a second call only once a second object opens after a whole first one.
    announced = bool(name) or call.named_again
    return announced and arguments.lstrip().startswith("{") and isinstance(json_or_text("".join(call.arguments)), dict)
