"""OpenTelemetry spans for runs, model requests and tool calls, by the GenAI semantic conventions."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Final, TypeVar
from urllib.parse import urlsplit

from ..actors import (
    ERROR_CODES,
    Call,
    Context,
    Deferred,
    Entry,
    Event,
    Extension,
    File,
    Harness,
    Image,
    Json,
    Message,
    ModelError,
    RepertoryError,
    Request,
    Response,
    RunEnded,
    RunStarted,
    Sleep,
    ToolContext,
    ToolError,
    ToolResult,
)

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider

Outcome = TypeVar("Outcome")

_CONVERSATION: Final = "gen_ai.conversation.id"
_OPERATION: Final = "gen_ai.operation.name"


@dataclass(slots=True)
class _Run:
    id: str
    conversation_id: str
    started: int
    """In nanoseconds since the epoch."""
    resumed: bool
    span: Span | None = None
    """Made at the run's first request or call, when its parent can be looked up."""
    tasks: dict[str | None, str] = field(default_factory=dict)
    """The task of each call that has a span, until its result is stored. Under None, the task that asks the model."""


class Telemetry(Extension):
    """Traces the conversations whose agent selects it, which by default is all of them.

    Args:
        tracer_provider: By default, the global one.
        content: Whether spans hold prompts, answers, arguments, results and error messages.
        max_open_runs: Past this, the least active run's span is ended early, so that parked runs hold no memory.
    """

    def __init__(
        self, tracer_provider: TracerProvider | None = None, *, content: bool = False, max_open_runs: int = 10_000
    ) -> None:
        try:
            from opentelemetry import trace
        except ImportError as error:
            raise RepertoryError("Telemetry needs OpenTelemetry. Install Repertory with its `otel` extra.") from error
        super().__init__("telemetry", wrap_request=self._trace_request, wrap_tool={"*": self._trace_tool})
        self._trace = trace
        self._tracer = trace.get_tracer("repertory", tracer_provider=tracer_provider)
        self._content = content
        self._max_open_runs = max_open_runs
        self._runs: dict[str, _Run] = {}
        """By conversation, the least active first."""
        self._executing: dict[str, Span] = {}
        """The spans of tool calls, by task."""
        self._parked: dict[str, Span] = {}
        """The spans of sleeping calls and of requests between two polls, by task, the oldest first."""
        self._unsubscribe: Callable[[], None] = lambda: None

    async def open(self, harness: Harness[Any]) -> None:
        self._unsubscribe = harness.subscribe(self._observe)

    async def close(self) -> None:
        self._unsubscribe()
        while self._runs:
            self._end_run(next(iter(self._runs)), "unfinished")
        while self._parked:
            self._parked.popitem()[1].end()

    def _observe(self, event: Event) -> None:
        match event:
            case RunStarted(conversation_id, run_id):
                self._remember(_Run(run_id, conversation_id, time.time_ns(), resumed=False))
            case RunEnded(conversation_id, _, reason) if conversation_id in self._runs:
                self._end_run(conversation_id, reason or "done")
            case Entry(kind="tool_result") if run := self._runs.get(event.conversation_id):
                if task_id := run.tasks.pop(event.data["call"], None):
                    self._end_parked(task_id, event.error)
                else:
                    self._trace_refusal(run, event)

    def _remember(self, run: _Run) -> None:
        self._runs.pop(run.conversation_id, None)
        self._runs[run.conversation_id] = run
        if len(self._runs) > max(1, self._max_open_runs):
            self._end_run(next(iter(self._runs)), "unfinished")

    def _end_run(self, conversation_id: str, outcome: str) -> None:
        run = self._runs.pop(conversation_id)
        if run.span is None and outcome == "unfinished":
            return
        span, error = self._run_span(run), None if outcome in ("done", "unfinished") else outcome
        for task_id in run.tasks.values():
            self._end_parked(task_id, error)
        span.set_attribute("repertory.run.outcome", outcome)
        if error:
            self._fail(span, error)
        span.end()

    def _end_parked(self, task_id: str, error: str | None) -> None:
        if span := self._parked.pop(task_id, None):
            if error:
                self._fail(span, error)
            span.end()

    def _run_span(self, run: _Run, parent: Span | None = None) -> Span:
        if run.span is None:
            attributes: dict[str, Any] = {_OPERATION: "invoke_agent", _CONVERSATION: run.conversation_id}
            attributes |= {"repertory.run.id": run.id, "repertory.run.resumed": run.resumed}
            run.span = self._start("invoke_agent", parent, attributes, start_time=run.started)
        return run.span

    async def _run_of(self, ctx: Context[Any]) -> _Run | None:
        """None outside a run, as for a compaction of an idle conversation."""
        if ctx.run_id is None:
            return None
        run = self._runs.get(ctx.conversation_id)
        if run is None or run.span is None:
            conversation = await ctx.chat.info()
            if conversation.run_id != ctx.run_id:
                return None
            run = self._runs.get(conversation.id) or _Run(ctx.run_id, conversation.id, time.time_ns(), resumed=True)
            owner = conversation.owner_id or ""
            self._run_span(run, self._executing.get(owner) or self._parked.get(owner))
        self._remember(run)
        return run

    def _start(self, name: str, parent: Span | None, attributes: Mapping[str, Any], **options: Any) -> Span:
        # The parent is always explicit: whatever span is current on the commit line belongs to someone else.
        context = self._trace.set_span_in_context(parent or self._trace.INVALID_SPAN)
        given = {key: value for key, value in attributes.items() if value is not None}
        return self._tracer.start_span(name, context, attributes=given, **options)

    def _fail(self, span: Span, kind: str, message: str | None = None) -> None:
        span.set_attribute("error.type", kind)
        span.set_status(self._trace.StatusCode.ERROR, message if self._content else None)

    async def _within(self, span: Span, work: Awaitable[Outcome]) -> Outcome:
        """The span stays open, for its caller to end or park, unless the work raises."""
        # An exception's message may quote content, so the SDK must not record it.
        with self._trace.use_span(span, record_exception=False, set_status_on_exception=False):
            try:
                return await work
            except BaseException as error:
                self._fail(span, _error_type(error), str(error))
                span.end()
                raise

    def _park(self, task_id: str, span: Span) -> None:
        self._parked[task_id] = span
        if len(self._parked) > max(1, self._max_open_runs):
            self._end_parked(next(iter(self._parked)), None)

    async def _trace_request(
        self, ctx: Context[Any], request: Request, proceed: Callable[[Request], Awaitable[Response | Deferred]]
    ) -> Response | Deferred:
        run = await self._run_of(ctx)
        if run and not ctx.summarizing:
            run.tasks[None] = ctx.task_id
        if request.deferred is None:
            self._end_parked(ctx.task_id, "cancelled")
        span = self._parked.pop(ctx.task_id, None) or self._request_span(run, ctx, request)
        reply = await self._within(span, proceed(request))
        if isinstance(reply, Deferred):
            self._park(ctx.task_id, span)
            return reply
        if isinstance(reply, Response):
            self._describe_response(span, reply)
        span.end()
        return reply

    def _request_span(self, run: _Run | None, ctx: Context[Any], request: Request) -> Span:
        model = {"gen_ai.provider.name": request.provider, "gen_ai.request.model": request.model}
        if run and run.span and not ctx.summarizing:
            run.span.set_attributes(model)
        server = urlsplit(ctx.describe(request).address or "")
        attributes = {
            _OPERATION: "chat",
            _CONVERSATION: ctx.conversation_id,
            **model,
            "gen_ai.request.max_tokens": request.max_tokens,
            "gen_ai.request.temperature": request.temperature,
            "gen_ai.request.reasoning.level": request.thinking,
            "gen_ai.output.type": "json" if request.output_schema else None,
            "server.address": server.hostname,
            "server.port": server.port or {"http": 80, "https": 443}.get(server.scheme),
        }
        span = self._start(
            f"chat {request.model}", run.span if run else None, attributes, kind=self._trace.SpanKind.CLIENT
        )
        if self._content and span.is_recording():
            span.set_attribute("gen_ai.system_instructions", _json(_parts(Message("user", request.system))))
            messages = [{"role": each.role, "parts": _parts(each)} for each in request.messages]
            span.set_attribute("gen_ai.input.messages", _json(messages))
        return span

    def _describe_response(self, span: Span, response: Response) -> None:
        reason = "length" if response.truncated else "tool_call" if response.calls else "stop"
        span.set_attributes(
            {
                "gen_ai.response.finish_reasons": [reason],
                "gen_ai.usage.input_tokens": response.usage.input_tokens,
                "gen_ai.usage.output_tokens": response.usage.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": response.usage.cache_read_tokens,
                "gen_ai.usage.cache_write.input_tokens": response.usage.cache_write_tokens,
                "repertory.usage.cost": response.usage.cost,
            }
        )
        for key, value in (("gen_ai.response.id", response.id), ("gen_ai.response.model", response.model)):
            if value:
                span.set_attribute(key, value)
        if self._content:
            parts = _parts(Message("assistant", response.text, calls=response.calls, thinking=response.thinking))
            message = {"role": "assistant", "parts": parts, "finish_reason": reason}
            span.set_attribute("gen_ai.output.messages", _json([message]))

    def _tool_span(self, parent: Span | None, conversation_id: str, name: str, call_id: str) -> Span:
        attributes = {_OPERATION: "execute_tool", _CONVERSATION: conversation_id, "gen_ai.tool.type": "function"}
        attributes |= {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id}
        return self._start(f"execute_tool {name}", parent, attributes)

    async def _trace_tool(self, ctx: ToolContext[Any], call: Call, proceed: Callable[[Call], Awaitable[Any]]) -> Any:
        run = await self._run_of(ctx)
        if run:
            run.tasks[call.id] = ctx.task_id
        woken = self._parked.pop(ctx.task_id, None)
        span = woken or self._tool_span(run.span if run else None, ctx.conversation_id, call.name, call.id)
        self._executing[ctx.task_id] = span
        if self._content:
            span.set_attribute("gen_ai.tool.call.arguments", _json(call.arguments))
        try:
            result = await self._within(span, proceed(call))
        finally:
            self._executing.pop(ctx.task_id, None)
        if isinstance(result, Sleep):
            span.set_attribute("repertory.tool.sleeps", True)
            self._park(ctx.task_id, span)
        else:
            self._describe_result(span, result)
            span.end()
        return result

    def _describe_result(self, span: Span, result: object) -> None:
        if isinstance(result, ToolResult):
            message = result.message
            if result.error in ERROR_CODES:
                self._fail(span, str(result.error), message)
            elif result.error:  # The kernel takes it for a message, and so it may hold content.
                self._fail(span, "tool_error", message := message or result.error)
            result = "\n".join(str(part) for part in (result.text, message) if part) or None
        if self._content and result is not None:
            span.set_attribute("gen_ai.tool.call.result", result if isinstance(result, str) else _json(result))

    def _trace_refusal(self, run: _Run, result: Entry) -> None:
        """A call that ended without executing in this process: invalid, blocked, interrupted and the like."""
        if result.error:
            span = self._tool_span(self._run_span(run), run.conversation_id, result.data["name"], result.data["call"])
            self._fail(span, result.error, result.text)
            span.end()


def _error_type(error: BaseException) -> str:
    if isinstance(error, ModelError) and error.status:
        return str(error.status)
    for kind, name in ((asyncio.CancelledError, "cancelled"), (TimeoutError, "timeout"), (ToolError, "tool_error")):
        if isinstance(error, kind):
            return name
    return type(error).__qualname__


def _parts(message: Message) -> list[Json]:
    if message.role == "tool":
        return [{"type": "tool_call_response", "id": message.call_id, "response": message.text}]
    texts = (("reasoning", message.thinking), ("text", message.text))
    return [
        *({"type": kind, "content": text} for kind, text in texts if text),
        *({"type": "tool_call", "id": c.id or None, "name": c.name, "arguments": c.arguments} for c in message.calls),
    ]


def _json(value: object) -> str:
    """Tracing must not fail a call whose result is not JSON."""
    try:
        return json.dumps(value, ensure_ascii=False, default=_stand_in)
    except Exception:
        return json.dumps(f"[{type(value).__name__}]")


def _stand_in(value: object) -> str:
    return f"[{value.media_type}]" if isinstance(value, Image | File) else str(value)
