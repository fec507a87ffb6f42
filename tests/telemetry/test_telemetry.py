import asyncio
import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode

from repertory.actors import (
    Agent,
    Deferred,
    Extension,
    Harness,
    Image,
    ModelError,
    Provider,
    Response,
    RetryPolicy,
    Sleep,
    ToolContext,
    ToolResult,
    tool,
)
from repertory.extensions import Telemetry
from support.fake_models import FakeModels, Reply, error
from support.obedient import call, obedient_harness, order


class Traces:
    def __init__(self):
        self._exporter = InMemorySpanExporter()
        self.provider = TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))

    def named(self, start=""):
        return [span for span in self._exporter.get_finished_spans() if span.name.startswith(start)]

    def tree(self, parent=None):
        below = [span for span in self.named() if (span.parent and span.parent.span_id) == parent]
        below.sort(key=lambda span: span.start_time)
        return [{span.name: inner} if (inner := self.tree(span.context.span_id)) else span.name for span in below]


@pytest.fixture
def traces():
    return Traces()


@tool
def echo(ctx: ToolContext, text: str) -> str:
    """Repeat."""
    with ctx.deps.provider.get_tracer("app").start_as_current_span("inside"):
        return text


@tool
async def fail(text: str) -> str:
    """Raise."""
    raise KeyError(text)


@tool(timeout=0.01)
async def hang() -> str:
    """Never return."""
    await asyncio.Event().wait()


@tool(replay="safe")
async def delegate(ctx: ToolContext) -> str:
    """Ask a subagent."""
    return (await (await ctx.conversation()).ask(order(("echo", {"text": "hi"})))).text


@tool(replay="safe")
async def park(ctx: ToolContext) -> str | Sleep:
    """Wait for a signal."""
    return "Woken." if ctx.wake else Sleep(signal="go")


@tool
async def decline(code: str, message: str | None = None) -> ToolResult:
    """Return an error."""
    return ToolResult("Tried.", error=code, message=message)


@tool
async def draw() -> list:
    """Return an image."""
    return ["A dot", Image(b"pixels", "image/png")]


def traced(traces, telemetry=None, **options):
    tools = Extension("tools", tools=[echo, fail, hang, delegate, park, decline, draw])
    return obedient_harness(Telemetry(traces.provider, **(telemetry or {})), tools, deps=traces, **options)


async def parked(harness, name):
    """Returns the submission and the sleeping task's id."""
    chat = await harness.conversation(name)
    submission = await chat.submit(order(("park", {})))
    async with asyncio.timeout(20):
        while not (sleeping := [task async for task in harness.sleeping("go", below=chat)]):
            await asyncio.sleep(0.005)
    return submission, sleeping[0].id


CHAT = "chat obedient"
ECHO_RUN = {"invoke_agent": [CHAT, {"execute_tool echo": ["inside"]}, CHAT]}


async def test_each_run_is_a_trace_of_its_own_with_subagents_inside(traces):
    async with traced(traces) as harness:
        chats = [await harness.conversation(name) for name in "ab"]
        await asyncio.gather(*(call(chat, "delegate") for chat in chats))
    assert traces.tree() == [{"invoke_agent": [CHAT, {"execute_tool delegate": [ECHO_RUN]}, CHAT]}] * 2
    assert len({span.context.trace_id for span in traces.named()}) == 2


async def test_spans_follow_the_conventions(traces):
    async with traced(traces, {"content": True}) as harness:
        chat = await harness.conversation("chat")
        result = await call(chat, "echo", text="crème")
        usage = (await chat.info()).usage
    first, second = traces.named("chat")
    assert first.kind == SpanKind.CLIENT
    assert first.attributes["gen_ai.provider.name"] == "scripted"
    assert first.attributes["gen_ai.conversation.id"] == chat.id
    assert [span.attributes["gen_ai.response.finish_reasons"] for span in (first, second)] == [
        ("tool_call",),
        ("stop",),
    ]
    assert sum(span.attributes["gen_ai.usage.input_tokens"] for span in (first, second)) == usage.input_tokens > 0
    assert json.loads(second.attributes["gen_ai.input.messages"])[-1] == {
        "role": "tool",
        "parts": [{"type": "tool_call_response", "id": result.data["call"], "response": "crème"}],
    }
    [executed] = traces.named("execute_tool")
    assert executed.attributes["gen_ai.tool.call.id"] == result.data["call"]
    assert executed.attributes["gen_ai.tool.call.arguments"] == '{"text": "crème"}'
    assert executed.attributes["gen_ai.tool.call.result"] == "crème"
    used = {key for span in traces.named() for key in span.attributes if key.startswith("gen_ai.")}
    # The conventions have moved to a repository of their own, and the package lacks the names that came since.
    packaged = {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    assert used - packaged <= {"gen_ai.usage.cache_write.input_tokens"} <= used


async def test_failures_are_marked_and_no_content_leaks(traces):
    async with traced(traces) as harness:
        chat = await harness.conversation("chat")
        secret = {"text": "SECRET"}
        await chat.ask(order(("echo", secret), ("fail", secret), ("hang", {}), ("echo", {"SECRET": 1}), ("gone", {})))
    errors = {(span.name, span.attributes.get("error.type")) for span in traces.named("execute_tool")}
    assert errors == {
        ("execute_tool echo", None),
        ("execute_tool fail", "KeyError"),
        ("execute_tool hang", "timeout"),
        ("execute_tool echo", "invalid_arguments"),
        ("execute_tool gone", "tool_unavailable"),
    }
    assert len(traces.named("execute_tool")) == 5
    assert not [span.name for span in traces.named() if "SECRET" in span.to_json()]


async def test_each_try_of_a_failing_request_is_a_span(traces):
    def down(request):
        raise ModelError("SECRET", retryable=True)

    async with traced(traces, model=down, retry=RetryPolicy(retries=1, delay=0)) as harness:
        await (await (await harness.conversation("chat")).submit("Hello")).wait()
    assert traces.tree() == [{"invoke_agent": [CHAT, CHAT]}]
    assert [span.attributes["error.type"] for span in traces.named()] == ["ModelError", "ModelError", "model_error"]
    assert {(span.status.status_code, span.status.description) for span in traces.named()} == {(StatusCode.ERROR, None)}


def asking(traces, provider):
    options = {"extensions": [Telemetry(traces.provider)], "retry": RetryPolicy(retries=1, delay=0)}
    return Harness("memory:", providers={"p": provider}, agent=Agent("p/m"), **options)


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic"])
async def test_a_span_names_the_server_and_its_status(traces, protocol):
    async with (
        FakeModels(error(503, "Busy."), Reply("Hi.")) as server,
        asking(traces, server.provider(protocol)) as harness,
    ):
        await (await harness.root()).ask("Hello")
    refused, answered = (span.attributes for span in traces.named("chat"))
    assert (refused["error.type"], "error.type" in answered) == ("503", False)
    assert f"http://{refused['server.address']}:{refused['server.port']}" == server.url


class Polled(Provider):
    def __init__(self, polls):
        self.polls, self.asked = polls, asyncio.Event()

    async def generate(self, request, emit):
        count = request.deferred or 0
        if count:
            self.asked.set()
        if count == self.polls:
            return Response("Hi.", id="reply-1", model="m-2030")
        return Deferred(count + 1, 3600 if count and self.polls is None else 0)


async def test_a_polled_request_is_one_span(traces):
    async with asking(traces, Polled(3)) as harness:
        await (await harness.root()).ask("Hello")
    [span] = traces.named("chat")
    assert (span.attributes["gen_ai.response.id"], span.attributes["gen_ai.response.model"]) == ("reply-1", "m-2030")


async def test_an_abort_ends_the_span_of_a_polled_request(traces):
    async with asking(traces, provider := Polled(None)) as harness:
        await (chat := await harness.root()).submit("Hello")
        await provider.asked.wait()
        await chat.abort()
        assert [span.attributes["error.type"] for span in traces.named("chat")] == ["aborted"]


async def test_a_call_that_sleeps_is_one_span(traces):
    async with traced(traces) as harness:
        submission, task = await parked(harness, "woken")
        await harness.signal(task, "go")
        await submission.wait()
        await parked(harness, "aborted")
        await (await harness.conversation("aborted")).abort()
        assert [span.attributes.get("error.type") for span in traces.named("execute_tool")] == [None, "aborted"]


def stretches(traces):
    names = ("repertory.run.id", "repertory.run.resumed", "repertory.run.outcome")
    return [tuple(span.attributes[name] for name in names) for span in traces.named("invoke_agent")]


async def test_a_run_goes_on_in_a_new_span_after_a_restart(traces, tmp_path):
    async with traced(traces, store=str(tmp_path / "agents.db")) as harness:
        submission, task = await parked(harness, "chat")
    async with traced(traces, store=str(tmp_path / "agents.db")) as harness:
        await harness.signal(task, "go")
        await (await harness.submission(submission.id)).wait()
    run = stretches(traces)[0][0]
    assert stretches(traces) == [(run, False, "unfinished"), (run, True, "done")]
    assert traces.tree() == [
        {"invoke_agent": [CHAT, "execute_tool park"]},
        {"invoke_agent": ["execute_tool park", CHAT]},
    ]


async def test_parked_runs_do_not_keep_their_spans_for_ever(traces):
    async with traced(traces, {"max_open_runs": 2}) as harness:
        submission, task = await parked(harness, "oldest")
        await parked(harness, "middle")
        await parked(harness, "newest")
        [(run, _, outcome)] = stretches(traces)
        assert outcome == "unfinished"
        await harness.signal(task, "go")
        await submission.wait()
        assert stretches(traces)[-1] == (run, True, "done")


@pytest.mark.parametrize("content", [False, True])
@pytest.mark.parametrize("arguments", [{"code": "SECRET"}, {"code": "tool_error", "message": "SECRET"}])
async def test_a_results_message_is_content(traces, content, arguments):
    async with traced(traces, {"content": content}) as harness:
        result = await call(await harness.conversation("chat"), "decline", **arguments)
    [span] = traces.named("execute_tool")
    assert span.attributes["error.type"] == result.error == "tool_error"
    assert span.attributes.get("gen_ai.tool.call.result") == (result.text if content else None)
    assert ("SECRET" in span.to_json()) == content


async def test_an_image_stays_out_of_a_span(traces):
    async with traced(traces, {"content": True}) as harness:
        await call(await harness.conversation("chat"), "draw")
    assert traces.named("execute_tool")[0].attributes["gen_ai.tool.call.result"] == '["A dot", "[image/png]"]'
