import asyncio
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, field_validator

from repertory.actors import (
    Agent,
    Budget,
    Call,
    CompactionPolicy,
    DefinitionError,
    InvalidInput,
    ModelError,
    Response,
    RetryPolicy,
    Streamed,
    ToolContext,
    UnknownModel,
    Usage,
    tool,
)
from repertory.extensions.testing import FakeClock, FaultyStorage
from repertory.storage import MemoryStorage
from support.agents import Gate, calls_named_tools, transcript
from support.conversations import Model, RecordingStorage, in_skipped_time, in_turn
from support.watching import until


@tool
async def ping() -> str:
    return "pong"


async def outcome(chat, text="hello"):
    return await (await chat.submit(text)).wait()


async def typing(request):
    """A thousand pieces over ten seconds."""
    for _ in range(1000):
        yield "word "
        await asyncio.sleep(0.01)


@pytest.mark.parametrize(("commit_seconds", "fewest", "most"), [(0, 90, 101), (0.9, 9, 11)])
@in_skipped_time
async def test_partial_text_is_committed_in_pieces_at_most_every_100_ms(commit_seconds, fewest, most):
    store, shown = RecordingStorage(), []
    async with Model(typing).harness(store) as harness:
        harness.subscribe(lambda event: isinstance(event, Streamed) and shown.append(event.text))
        chat = await harness.root()
        store.delay = lambda: asyncio.sleep(commit_seconds / 2)
        assert (await chat.ask("hello")).text == "word " * 1000
    with_pieces = [batch for batch in store.batches if any(k.startswith("piece/") and batch[k] for k in batch)]
    assert fewest <= len(with_pieces) <= most
    assert 4000 < len("".join(shown)) <= 5000


@pytest.mark.parametrize("crash", [True, False])
async def test_what_was_shown_of_a_cut_off_answer_stays_marked_aborted(crash):
    async def halting(request):
        yield "Once upon"
        await Gate().wait()

    store, shown, model = FaultyStorage(), [], Model(in_turn(halting, "The end."))
    async with model.harness(store) as harness:
        harness.subscribe(lambda event: isinstance(event, Streamed) and shown.append(event))
        chat = await harness.root()
        await chat.submit("story")
        await until(harness, lambda: shown)
        if crash:
            store.kill()
        else:
            await chat.abort()
            await chat.retry()
    async with model.harness(store) as harness:
        await (chat := await harness.root()).idle()
        assert (await transcript(chat))[1:] == [("assistant", "Once upon", "aborted"), ("assistant", "The end.")]
        assert model.saw() == ["story"]


async def test_backoff_doubles_honours_the_server_and_survives_a_restart():
    clock, store, times = FakeClock(0), MemoryStorage(), []

    def overloaded(request):
        times.append(clock.now())
        raise ModelError("Overloaded.", retryable=True, retry_after={3: 7, 4: float("nan")}.get(len(times)))

    policy = RetryPolicy(retries=4, delay=10, max_delay=50, jitter=0)
    for _ in range(5):
        async with Model(overloaded).harness(store, clock=clock, retry=policy) as harness:
            chat, before = await harness.root(), len(times)
            submission = await chat.submit("hello", request_id="1")
            while len(times) == before:
                await asyncio.sleep(0)
                clock.jump() if before else None
            await until(harness, lambda chat=chat: has_entries(chat, len(times) + 1))
            answer = await submission.info()
    assert times == pytest.approx([0, 10, 30, 37, 87], abs=0.01)
    assert (answer.reason, answer.detail) == ("model_error", "Overloaded.")


async def has_entries(chat, count):
    return len(await transcript(chat)) == count


@pytest.mark.parametrize(
    ("failure", "reason"),
    [(ModelError("Bad key."), "model_error"), (KeyError("bug"), "model_error"), (UnknownModel("Gone."), "no_model")],
)
async def test_a_lasting_failure_is_not_retried_and_the_next_input_is_served(failure, reason):
    async with (model := Model(in_turn(failure, "ok"))).harness() as harness:
        chat = await harness.root()
        assert (await outcome(chat, "one")).reason == reason
        assert ((await chat.ask("two")).text, model.saw()) == ("ok", ["one", "two"])


async def test_a_run_whose_provider_is_retired_ends_no_model_and_names_the_remedy():
    async with Model().harness(retired=["retired"]) as harness:
        chat = await harness.conversation(agent=Agent(model="retired/model"))
        answer = await outcome(chat)
        assert (answer.reason, "retired/model is retired. Configure another" in answer.detail) == ("no_model", True)
        await chat.configure(model=None)
        assert (await (await chat.retry()).wait()).text == "re: hello"


async def test_the_stored_agent_shapes_each_request_and_holds_only_names():
    @tool
    async def where(ctx: ToolContext) -> str:
        return ctx.agent.directory

    store, model = MemoryStorage(), Model()
    agent = Agent("test/org/big", "Be brief.", "high", ["test"], [where], "/srv", max_turns=3, max_tokens=99)
    async with model.harness(store, tools=[ping, where]) as harness:
        await harness.conversation("chat", agent=agent)
    async with model.harness(store, tools=[ping, where]) as harness:
        chat = await harness.conversation("chat", agent=Agent(instructions="Counts only at creation."))
        assert (await chat.agent(), agent.tools) == (agent, ("where",))
        assert (await chat.ask("where")).text == "got: /srv"
        sent = model.requests[-1]
        assert (sent.model, sent.system, sent.thinking, sent.max_tokens) == ("org/big", "Be brief.", "high", 99)
        assert [each.name for each in sent.tools] == ["where"]


async def test_a_run_stops_at_the_turn_limit_and_can_be_let_go_on():
    model = Model(in_turn(*[Call("ping")] * 3, "done"))
    async with model.harness(tools=[ping], agent=Agent("test/model", max_turns=2)) as harness:
        chat = await harness.root()
        assert ((await outcome(chat)).reason, len(model.requests)) == ("turn_limit", 2)
        assert (await (await chat.retry()).wait()).text == "done"


@pytest.mark.parametrize("budget", [Budget(tokens=440), Budget(cost=1.0), Budget(turns=4)])
async def test_a_budget_counts_subagents_and_survives_a_restart(budget):
    @tool(replay="safe")
    async def delegate(ctx: ToolContext) -> str:
        return (await (await ctx.conversation()).ask("job")).text

    def priced(request):
        reply, usage = calls_named_tools(request), Usage(100, 10, cost=0.25)
        return Response(reply, usage=usage) if isinstance(reply, str) else Response(calls=reply, usage=usage)

    store, model = MemoryStorage(), Model(priced)
    async with model.harness(store, tools=[delegate]) as harness:
        chat = await harness.conversation("chat", agent=Agent(budget=budget))
        await chat.ask("delegate")
        info = await chat.info()
        assert (info.usage, info.tree_usage) == (Usage(200, 20, cost=0.5, turns=2), Usage(300, 30, cost=0.75, turns=3))
    async with model.harness(store, tools=[delegate]) as harness:
        chat = await harness.conversation("chat")
        assert ((await outcome(chat, "delegate")).reason, len(model.requests)) == ("budget_exceeded", 4)
        await chat.configure(budget=None)
        assert (await (await chat.retry()).wait()).status == "done"


class Forecast(BaseModel):
    degrees: int

    @field_validator("degrees")
    @classmethod
    def plausible(cls, degrees):
        if degrees > 60:
            raise ValueError("too hot for Earth")
        return degrees


async def test_a_typed_answer_is_corrected_until_it_fits():
    model = Model(in_turn("Mild.", '{"degrees": "warm"}', '{"degrees": 99}', '{"degrees": 17}'))
    async with model.harness() as harness:
        answer = await (await harness.conversation(agent=Agent(output=Forecast))).ask("Weather?")
    assert answer.parse(Forecast) == Forecast(degrees=17)
    assert '"degrees"' in model.requests[0].system
    told = model.saw()[2::2]
    assert ["JSON" in told[0], "degrees: Input should be" in told[1], "too hot" in told[2]] == [True] * 3


@dataclass
class Count:
    n: int


@pytest.mark.parametrize("text", ['```json\r\n{"n": 1}\r\n```\n', '```JSON {"n": 1}```', '```\n{"n": 1}```'])
async def test_a_fenced_typed_answer_is_taken(text):
    async with Model(in_turn(text)).harness(agent=Agent("test/model", output=Count)) as harness:
        assert (await (await harness.root()).ask("How many?")).parse(Count) == Count(1)


async def test_a_model_that_never_fits_the_schema_is_given_up():
    model = Model(lambda request: '"seven"')
    async with model.harness(agent=Agent("test/model", output={"type": "integer"})) as harness:
        answer = await outcome(await harness.root())
    assert (answer.reason, 'not of type "integer"' in answer.detail, len(model.requests)) == ("invalid_output", True, 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Agent(model="smollm2"), "provider/model"),
        (lambda: Agent(tools="ping"), r"tools=\['ping'\]"),
        (lambda: Agent(tools=ping), r"tools=\['ping'\]"),
        (lambda: Agent(thinking=True), "minimal"),
        (lambda: Agent(max_turns=0), "at least 1"),
        (lambda: Agent(output=Forecast(degrees=1)), "the class"),
        (lambda: Agent(output=Gate), "the class"),
        (lambda: Agent(budget=100), r"Budget\("),
        (lambda: RetryPolicy(jitter=25), "share"),
        (lambda: CompactionPolicy(background_at=70), "0.7 for 70%"),
    ],
)
def test_a_wrong_setting_names_the_fix(make, message):
    with pytest.raises((InvalidInput, DefinitionError), match=message):
        make()


async def test_twice_the_turns_write_twice_the_bytes_and_read_nothing_more():
    store, reads = RecordingStorage(), []
    async with Model().harness(store, tools=[ping], agent=Agent("test/model", "Be brief.")) as harness:
        chat, halves = await harness.root(), []
        for _ in range(2):
            mark = len(store.batches)
            for _ in range(200):
                await chat.ask("ping")
            halves.append((store.bytes_since(mark), sum(map(len, store.batches[mark:]))))
            inner, store.inner = store.inner, CountingReads(store.inner, reads)
        store.inner = inner
    assert halves[1] == pytest.approx(halves[0], rel=0.05)
    assert reads == []


class CountingReads:
    def __init__(self, inner, reads):
        self.inner, self.reads = inner, reads

    def __getattr__(self, name):
        if name in ("get", "scan"):
            self.reads.append(name)
        return getattr(self.inner, name)
