"""One request in Pydantic AI's terms. Importing this file is slow, and needs the `vendors` extra."""

import asyncio
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Final, cast

from pydantic_ai import exceptions
from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from ...actors import Call, Emit, Json, Message, ModelError, Request, Response, UnknownModel, Usage
from .attachments import file_name
from .endpoint import presentable, secrets_in_environment
from .failures import Rejection
from .history import result_text, tool_name
from .reader import Reader, argument_text, context_after, refusal, stop_for
from .schemas import closed_schema
from .settings import TOOL_MODES

_OUR_PARTS: Final = (ai.TextPart, ai.ThinkingPart, ai.ToolCallPart)
_PASSING: Final = (
    exceptions.ModelRateLimitError,
    exceptions.ModelUnavailableError,
    exceptions.ModelServerError,
    exceptions.ModelConnectionError,
    exceptions.UnexpectedModelBehavior,
)


async def exchange(model: Model, request: Request, emit: Emit, stall_timeout: float) -> Response:
    reader, clock = _EventReader(emit), asyncio.get_running_loop().time
    try:
        async with (
            asyncio.timeout(stall_timeout) as deadline,
            model_request_stream(
                model,
                list(_history(request)),
                model_settings=_settings(model, request),
                model_request_parameters=_parameters(model, request),
                instrument=False,
            ) as stream,
        ):
            async for event in stream:
                reader.feed(event)
                deadline.reschedule(clock() + stall_timeout)
            reader.whole = stream.get()
    except TimeoutError:
        failure = ModelError(f"The reply made no progress for {stall_timeout:g} s (stall_timeout).", retryable=True)
    except (exceptions.AgentRunError, exceptions.UserError, NotImplementedError) as error:
        failure = _failure(model, error)
    else:
        reply = reader.reply()
        if reader.refused and request.has_fallback:
            raise refusal(reply.usage)
        return replace(reply, context_tokens=context_after(request, reply)) if reader.looped else reply
    raise failure  # Out here, it has no link to the original, which may hold a key.


def _failure(model: Model, error: Exception) -> ModelError:
    client = getattr(model.provider, "client", None)
    keys = [getattr(each, "api_key", None) for each in (client, getattr(client, "_api_client", None))]
    said = presentable(str(error), [*secrets_in_environment(), *(key for key in keys if isinstance(key, str))])
    status = getattr(error, "status_code", None)
    if isinstance(error, exceptions.ModelNotFoundError):
        return UnknownModel(f"The vendor has no model {model.model_name!r}. It said: {said}", status=status)
    if isinstance(error, exceptions.ContentFilterError):
        return refusal(None, said)
    judged = Rejection(getattr(error, "body", None) or str(error), status or 400, getattr(error, "headers", None))
    overflow = judged.overflow or isinstance(error, exceptions.ModelContextWindowExceededError)
    lasting = overflow or isinstance(error, exceptions.ModelQuotaExceededError)
    garbled = type(error) is exceptions.ModelAPIError and status is None  # As is the error page of a proxy.
    return ModelError(
        said,
        retryable=not lasting and (judged.retryable or garbled or isinstance(error, _PASSING)),
        retry_after=getattr(error, "retry_after", None) or judged.retry_after,
        overflow=overflow,
        status=status,
    )


def _settings(model: Model, request: Request) -> ModelSettings:
    """The vendor's fields are Pydantic AI's settings here, such as `bedrock_guardrail_config`."""
    choice = request.tool_choice if request.tools else None
    settings = {
        # The kernel's retries are stored and visible. Bedrock's client has its own, which no request can turn off.
        "max_retries": None if model.system == "bedrock" else 0,
        "max_tokens": request.max_tokens,
        "temperature": request.temperature,
        "thinking": False if request.thinking == "off" else request.thinking,
        "parallel_tool_calls": request.parallel_calls if request.tools else None,
        "tool_choice": choice if choice is None or choice in TOOL_MODES else [choice],
    }
    given = {name: value for name, value in settings.items() if value is not None}
    return cast(ModelSettings, given | _editable(request.vendor_fields))


def _parameters(model: Model, request: Request) -> ModelRequestParameters:
    tools = [
        ToolDefinition(name=each.name, description=each.description, parameters_json_schema=_editable(each.parameters))
        for each in request.tools
    ]
    native = request.output_schema and not tools and model.profile.get("supports_json_schema_output")
    schema = native and closed_schema(request.output_schema or {}, all_required=False)
    if schema and schema.get("type") == "object":
        return ModelRequestParameters(
            output_mode="native", output_object=OutputObjectDefinition(_editable(schema), "answer")
        )
    return ModelRequestParameters(function_tools=tools)


def _history(request: Request) -> Iterator[ai.ModelMessage]:
    parts: list[ai.ModelRequestPart] = [ai.SystemPromptPart(request.system)] if request.system.strip() else []
    attached: list[ai.ModelRequestPart] = []
    for message in request.messages:
        if message.role == "assistant":
            if parts:
                yield ai.ModelRequest([*parts, *attached])
            parts, attached = [], []
            yield _response(message)
            continue
        files: list[ai.UserContent] = [
            ai.BinaryContent(each.data, media_type=each.media_type) for each in message.images
        ]
        files += [
            ai.BinaryContent(each.data, media_type=each.media_type, identifier=file_name(each))
            for each in message.files
        ]
        if message.role == "user":
            content = [message.text, *files] if message.text.strip() else files
            parts.append(ai.UserPromptPart(content if files else message.text))
        else:
            name, call_id = tool_name(message.name or ""), message.call_id or ""
            parts.append(
                ai.ToolReturnPart(name, result_text(message), call_id, outcome="failed" if message.error else "success")
            )
            if files:  # Not every vendor takes them inside a result.
                attached.append(ai.UserPromptPart([f"Files from the tool {name}:", *files]))
    yield ai.ModelRequest([*parts, *attached])


def _response(message: Message) -> ai.ModelResponse:
    """The reply as it came, with its signatures, unless a hook has changed the message since."""
    calls = [ai.ToolCallPart(tool_name(each.name), _editable(each.arguments), each.id) for each in message.calls]
    if message.native:
        [stored] = ai.ModelMessagesTypeAdapter.validate_python(
            [{**_editable(message.native["reply"]), "kind": "response"}]
        )
        assert isinstance(stored, ai.ModelResponse)
        if len(stored.tool_calls) == len(calls) and (_text(stored) == message.text or not _text(stored).strip()):
            for part, call in zip(stored.tool_calls, calls, strict=True):
                part.tool_name, part.args, part.tool_call_id = call.tool_name, call.args, call.tool_call_id
            return stored
    return ai.ModelResponse([*([ai.TextPart(message.text)] if message.text.strip() else []), *calls])


def _editable(value: Json) -> Json:
    """Stored values are frozen, and Pydantic AI edits what it is given."""
    return json.loads(json.dumps(value))


def _text(response: ai.ModelResponse) -> str:
    return "".join(part.content for part in response.parts if isinstance(part, ai.TextPart))


class _EventReader(Reader):
    whole: ai.ModelResponse

    def feed(self, event: Json) -> None:
        match event.part if isinstance(event, ai.PartStartEvent) else getattr(event, "delta", None):
            case ai.TextPart(content=text) | ai.TextPartDelta(content_delta=text):
                self.show("text", text)
            case ai.ThinkingPart(content=thought) | ai.ThinkingPartDelta(content_delta=thought):
                self.show("thinking", thought)
            case ai.ToolCallPartDelta(args_delta=str(arguments)):
                self.advance(len(arguments))
            case _:
                self.advance()

    def reply(self) -> Response:
        whole, counted = self.whole, self.whole.usage
        usage = Usage(
            counted.input_tokens, counted.output_tokens, counted.cache_read_tokens, counted.cache_write_tokens
        )
        reason = whole.finish_reason or str((whole.provider_details or {}).get("finish_reason") or "")
        unended = whole.provider_name == "bedrock" and not reason  # Pydantic AI tells of the others' by their state.
        if unended or reason == "error" or whole.state in ("incomplete", "interrupted"):
            raise ModelError("The reply was cut off, or the model stopped with an error.", retryable=True, usage=usage)
        self.looped = bool(whole.native_tool_calls)
        kept = {0: {"parts", "model_name", "provider_name", "provider_url", "canonical_system"}}
        reply = Response(
            text=_text(whole),
            thinking=whole.thinking or "",
            calls=[Call(each.tool_name, argument_text(each.args)) for each in whole.tool_calls],
            usage=usage,
            native={"reply": ai.ModelMessagesTypeAdapter.dump_python([whole], mode="json", include=kept)[0]},
            keep=not all(isinstance(part, _OUR_PARTS) for part in whole.parts),
            model=whole.model_name,
            id=whole.provider_response_id,
        )
        return self.finished(reply, "pause" if whole.state == "suspended" else stop_for(reason))
