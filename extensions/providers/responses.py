"""OpenAI's Responses protocol."""

import json
import re
from collections.abc import Iterator, Set
from dataclasses import replace
from typing import Final, Unpack
from urllib.parse import quote

from ...actors import Call, Deferred, Emit, Json, Message, ModelError, Request, Response, Usage
from ...storage import clean_text
from .base import HttpProvider, Options
from .catalog import is_openai_model
from .effort import effort, effort_remedies
from .failures import Rejection
from .history import NO_REASONING, data_url, digest, laid_out, result_text, tool_name, with_system
from .reader import Reader, argument_text, reported_cost, response, stop_for, tokens
from .settings import TOOL_MODES, merged, openai_format, openai_settings

NO_INCLUDE: Final = "no_include"
NO_SUMMARY: Final = "no_summary"
NO_CACHE_KEY: Final = "no_cache_key"

_NEEDED_ON_REFUSAL: Final = {
    NO_INCLUDE: re.compile(r"encrypted content is not supported", re.IGNORECASE),
    NO_SUMMARY: re.compile(r"reasoning.summar", re.IGNORECASE),
    NO_CACHE_KEY: re.compile(r"prompt_cache_key"),
    NO_REASONING: re.compile(r"encrypted.content|\brs_|'reasoning'|duplicate item", re.IGNORECASE),
}
_MAX_RESTARTS: Final = 2
_FINAL_EVENTS: Final = ("response.completed", "response.incomplete", "response.failed")


class OpenAIResponses(HttpProvider):
    """OpenAI's current models, which need this protocol for tools. `base_url` ends in `/v1`.

    With `background=True` the server keeps working while this process is down, and the reply is polled for.
    """

    _protocol = "responses"
    _path = "/responses"

    def __init__(
        self,
        base_url: str | None = None,
        api_key: str | None = None,
        *,
        background: bool = False,
        poll_interval: float = 2.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(base_url, api_key, **options)
        self._background = background
        self._poll_interval = poll_interval

    def _reader(self, emit: Emit) -> Reader:
        return ResponsesReader(emit, self._poll_interval)

    async def cancel(self, handle: Json) -> None:
        # Not through the limiter: an abort waits only briefly, and this request lessens the server's load.
        self._check_credentials()
        try:
            await self._exchange(f"{self._job_path(handle)}/cancel", {}, _Acknowledgement(lambda *_: None))
        except ModelError as error:
            if isinstance(error, Rejection) and error.status in (400, 404, 409):
                return  # The job has ended already.
            failure = self._presented(error, None)
        else:
            return
        raise failure

    def _job_path(self, handle: Json) -> str:
        return f"{self._path}/{quote(handle['response_id'], safe='')}"

    async def _answer(self, request: Request, emit: Emit) -> Response | Deferred:
        if not (handle := request.deferred):
            return await super()._answer(request, emit)
        reader = ResponsesReader(emit, self._poll_interval)
        restarts = handle.get("restarts", 0)
        try:
            reply = await self._exchange(self._job_path(handle), None, reader)
            reply = self._stamped(reply, handle.get("workarounds", ()))
        except Rejection as rejection:
            # Polling again helps neither with a job that failed nor with one that the server has forgotten.
            if not (rejection.status == 404 or (reader.failed and rejection.retryable)):
                raise
            if restarts == _MAX_RESTARTS:
                rejection.retryable = False
                raise
            reply, restarts = await super()._answer(request, emit), restarts + 1
        return replace(reply, handle=reply.handle | {"restarts": restarts}) if isinstance(reply, Deferred) else reply

    def _body(self, request: Request, workarounds: Set[str]) -> dict[str, Json]:
        inline = is_openai_model(request.model) if self._system_updates is None else self._system_updates
        system, history = with_system(request, inline)
        items = [item for message in history for item in _items(message)]
        body: dict[str, Json] = {"model": request.model, "input": items}
        body |= {"background": True, "store": True} if self._background else {"stream": True, "store": False}
        if system.strip():
            body["instructions"] = system
        if NO_INCLUDE not in workarounds:
            body["include"] = ["reasoning.encrypted_content"]
        if request.tools:
            # Strict mode, the default here, would make every optional parameter required.
            body["tools"] = [
                {
                    "type": "function",
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.parameters,
                    "strict": False,
                }
                for tool in request.tools
            ]
        if request.max_tokens:
            body["max_output_tokens"] = max(request.max_tokens, 16)  # The least that OpenAI takes.
        if level := effort(request, workarounds):
            summarize = level != "none" and NO_SUMMARY not in workarounds
            body["reasoning"] = {"effort": level, "summary": "auto"} if summarize else {"effort": level}
        if request.conversation_id and NO_CACHE_KEY not in workarounds:
            body["prompt_cache_key"] = digest(request.conversation_id, 32)
        return merged(body, self._extra_body, self._settings(request, workarounds), request.vendor_fields)

    def _settings(self, request: Request, workarounds: Set[str]) -> dict[str, Json]:
        settings = openai_settings(request, workarounds, self._has_tools(request))
        if settings.get("tool_choice", "auto") not in TOOL_MODES:
            settings["tool_choice"] = {"type": "function", "name": request.tool_choice}
        if (not request.tools or is_openai_model(request.model)) and (form := openai_format(request, workarounds)):
            settings["text"] = {"format": {"type": "json_schema", **form}}
        return settings

    def _remedies(self, request: Request, rejection: Rejection) -> Iterator[str]:
        yield from effort_remedies(request, rejection)
        yield from (name for name, sign in _NEEDED_ON_REFUSAL.items() if sign.search(rejection.evidence))


def _items(message: Message | str) -> list[Json]:
    if isinstance(message, str):
        return [{"role": "developer", "content": [{"type": "input_text", "text": message}]}]
    if message.role == "assistant":
        return _assistant_items(message)
    text = result_text(message) if message.role == "tool" else message.text
    content: list[Json] = [{"type": "input_text", "text": text}] if text.strip() else []
    content += [{"type": "input_image", "image_url": data_url(image), "detail": "auto"} for image in message.images]
    if message.role == "user":
        return [{"role": "user", "content": content}]
    return [{"type": "function_call_output", "call_id": message.call_id, "output": content if message.images else text}]


def _assistant_items(message: Message) -> list[Json]:
    items: list[Json] = []
    reasoning: list[Json] = []
    reasoned = False
    for part, value in laid_out(message, "function_call", "message"):
        if part["type"] == "reasoning":
            reasoning.append(part)
            continue
        # Reasoning is refused without the item that followed it, and that item's id is refused without the reasoning.
        if "id" not in part:
            reasoning = []
        reasoned = reasoned or bool(reasoning)
        item = {key: part[key] for key in ("type", "phase", "id") if part.get(key) and (reasoned or key != "id")}
        if isinstance(value, Call):
            arguments = json.dumps(value.arguments, ensure_ascii=False)
            item |= {"call_id": value.id, "name": tool_name(value.name), "arguments": arguments}
        else:
            content = [{"type": "output_text", "text": value, "annotations": []}]
            item |= {"role": "assistant", "status": "completed", "content": content}
        items += [*reasoning, item]
        reasoning = []
    return items


class _Acknowledgement(Reader):
    def feed(self, event: Json) -> None:
        self.complete = self.ended = True

    def reply(self) -> Response:
        return Response()


class ResponsesReader(Reader):
    def __init__(self, emit: Emit, poll_interval: float) -> None:
        super().__init__(emit)
        self._poll_interval = poll_interval
        self._done_items: list[Json] = []
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._final: Json = {}
        self.failed = False

    def feed(self, event: Json) -> None:
        kind = event.get("type") or ""
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            self._text.append(self.show("text", event.get("delta")))
        elif kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
            self._thinking.append(self.show("thinking", event.get("delta")))
        elif kind == "response.reasoning_summary_part.added" and self._thinking:
            self._thinking.append(self.show("thinking", "\n\n"))
        elif kind == "response.output_item.done":
            self.progress += 1
            self._done_items.append(event["item"])
        elif kind == "error":
            raise Rejection(event)
        elif kind in _FINAL_EVENTS or event.get("object") == "response":
            self._final = {"status": kind.removeprefix("response.")} | event.get("response", event)
            if self._final.get("error") or self._final["status"] == "failed":
                self.failed = True
                raise Rejection({"error": self._final.get("error") or "The response failed."})
            self.complete = self.ended = True
        elif event.get("delta") or kind.endswith((".added", ".done")):
            self.progress += 1

    def reply(self) -> Response | Deferred:
        status = self._final["status"]
        if status in ("queued", "in_progress"):
            return Deferred({"response_id": self._final["id"]}, self._poll_interval)
        if status == "cancelled":
            raise ModelError("The response was cancelled on the server.")
        texts, thoughts, calls = [], [], []
        parts: list[Json] = []
        for item in self._output():
            kept = {key: item[key] for key in ("type", "id", "phase") if item.get(key)}
            if item.get("type") == "message":
                pieces = (piece.get("text") or piece.get("refusal") or "" for piece in item.get("content") or ())
                texts.append(clean_text("".join(pieces)))
                self.refused = self.refused or any(piece.get("refusal") for piece in item.get("content") or ())
                parts.append(kept | {"length": len(texts[-1])})
            elif item.get("type") == "function_call":
                calls.append(Call(item.get("name") or "", argument_text(item.get("arguments"))))
                parts.append(kept)
            elif item.get("type") == "reasoning":
                thoughts += [piece.get("text") or "" for piece in item.get("summary") or item.get("content") or ()]
                # With neither, the item is only a reference to something that the server did not keep.
                if carried := {key: item[key] for key in ("encrypted_content", "content") if item.get(key)}:
                    parts.append(kept | carried | {"summary": item.get("summary") or []})
        stop = stop_for((self._final.get("incomplete_details") or {}).get("reason") or "")
        if stop == "end" and "incomplete" in (status, *(item.get("status") for item in self._output())):
            stop = "length"
        self.refused = self.refused or stop == "refusal"
        return response(
            text="".join(texts or self._text),
            thinking="\n\n".join(thoughts) or "".join(self._thinking),
            calls=calls,
            usage=_usage(self._final.get("usage")),
            native={"parts": parts},
            stop=stop,
        )

    def _output(self) -> list[Json]:
        """Azure gives encrypted reasoning only in the last event, and some gateways give items only before it."""
        streamed = {item.get("id"): item for item in self._done_items if item.get("type") == "reasoning"}
        return [
            streamed.get(item.get("id"), item)
            if item.get("type") == "reasoning" and not item.get("encrypted_content")
            else item
            for item in self._final.get("output") or self._done_items
        ]


def _usage(usage: Json) -> Usage:
    return Usage(
        input_tokens=tokens(usage, "input_tokens"),
        output_tokens=tokens(usage, "output_tokens"),
        cache_read_tokens=tokens(usage, "input_tokens_details", "cached_tokens"),
        cache_write_tokens=tokens(usage, "input_tokens_details", "cache_write_tokens"),
        cost=reported_cost(usage),
    )
