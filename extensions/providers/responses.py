"""OpenAI's Responses protocol."""

import json
import re
from collections.abc import Iterator, Set
from dataclasses import replace
from typing import Final, Unpack
from urllib.parse import quote

from ...actors import Call, Deferred, Emit, Json, Message, ModelError, Request, Response, ToolSpec
from .attachments import file_name
from .base import HttpProvider, Options
from .catalog import is_openai_model
from .effort import effort, effort_remedies
from .endpoint import ApiKey
from .failures import Rejection
from .history import NO_REASONING, Turn, digest, laid_out, result_text, tool_name, with_changes
from .reader import Reader
from .responses_reader import Acknowledgement, ResponsesReader
from .settings import TOOL_MODES, merged, openai_format, openai_settings
from .tool_changes import ToolChange, ToolOffer, offer_tools
from .wire import Encoded, data_url, tool_list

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
_SENT_BACK: Final = ("type", "phase", "namespace", "caller", "id")


class OpenAIResponses(HttpProvider):
    """OpenAI's current models, which need this protocol for tools. `base_url` ends in `/v1`.

    With `background=True` the server keeps working while this process is down, and the reply is polled for.
    """

    _protocol = "responses"
    _path = "/responses"
    _file_types = re.compile(r"application/(pdf|rtf|msword|vnd\.(ms-|openxmlformats-|oasis\.opendocument\.text).*)")

    def __init__(
        self,
        base_url: str | None = None,
        api_key: ApiKey = None,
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
        await (await self._with_key(handle.get("metadata", {})))._cancel(handle)

    async def _cancel(self, handle: Json) -> None:
        # Not through the limiter: an abort waits only briefly, and this request lessens the server's load.
        self._check_credentials()
        try:
            await self._exchange(f"{self._job_path(handle)}/cancel", {}, Acknowledgement(lambda *_: None))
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

    def _takes_updates(self, request: Request) -> bool:
        return is_openai_model(request.model) if self._system_updates is None else self._system_updates

    def _offer(self, request: Request, workarounds: Set[str]) -> ToolOffer:
        additions = self._takes_updates(request) and not self._background  # A poll cannot know what was offered.
        return offer_tools(request, workarounds, additions=additions, removals=False)

    def _body(self, request: Request, offer: ToolOffer, workarounds: Set[str]) -> dict[str, Json]:
        system, history = with_changes(request, self._takes_updates(request), offer.changes)
        items = [item for message in history for item in _items(message)]
        body: dict[str, Json] = {"model": request.model, "input": items}
        body |= {"background": True, "store": True} if self._background else {"stream": True, "store": False}
        if system.strip():
            body["instructions"] = system
        if NO_INCLUDE not in workarounds:
            body["include"] = ["reasoning.encrypted_content"]
        if offer.first:
            body["tools"] = tool_list(offer.first, _tool)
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


def _tool(tool: ToolSpec) -> Json:
    # Strict mode, the default here, would make every optional parameter required.
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", **fields, "strict": False}


def _items(message: Turn) -> list[Json]:
    if isinstance(message, str):
        return [{"role": "developer", "content": [{"type": "input_text", "text": message}]}]
    if isinstance(message, ToolChange):
        return [{"type": "additional_tools", "role": "developer", "tools": [*map(_tool, message.added)]}]
    return message.form(_encoded_items)


def _encoded_items(message: Message) -> list[Json]:
    return [*map(Encoded, _assistant_items(message) if message.role == "assistant" else [_input_item(message)])]


def _input_item(message: Message) -> Json:
    text = result_text(message) if message.role == "tool" else message.text
    content: list[Json] = [{"type": "input_text", "text": text}] if text.strip() else []
    content += [{"type": "input_image", "image_url": data_url(image), "detail": "auto"} for image in message.images]
    content += [
        {"type": "input_file", "filename": file_name(each), "file_data": data_url(each)} for each in message.files
    ]
    if message.role == "user":
        return {"role": "user", "content": content}
    output = content if message.images or message.files else text
    return {"type": "function_call_output", "call_id": message.call_id, "output": output}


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
        item = {key: part[key] for key in _SENT_BACK if key in part and (reasoned or key != "id")}
        if value is None:
            item = part
        elif isinstance(value, Call):
            arguments = json.dumps(value.arguments, ensure_ascii=False)
            item |= {"call_id": value.id, "name": tool_name(value.name), "arguments": arguments}
        else:
            item |= {"role": "assistant", "status": "completed", "content": list(_output_texts(part, value))}
        items += [*reasoning, item]
        reasoning = []
    return items


def _output_texts(part: Json, text: str) -> Iterator[Json]:
    for length, annotations in part.get("annotated") or [(len(text), [])]:
        yield {"type": "output_text", "text": text[:length], "annotations": annotations}
        text = text[length:]
