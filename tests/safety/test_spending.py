"""Nothing is cut, reordered, misrouted or spent in silence."""

import asyncio
from dataclasses import replace

import pytest

from repertory.actors import (
    Agent,
    Budget,
    Call,
    CompactionPolicy,
    Deferred,
    Extension,
    Provider,
    Response,
    ToolContext,
    ToolError,
    tool,
)
from repertory.extensions import Approvals, Scripted, Subagents
from repertory.storage import MemoryStorage, verify
from support.agents import Gate, make_harness, transcript
from support.conversations import Model, in_turn
from support.watching import at_rest, until

KEEP_LITTLE = CompactionPolicy(automatic=False, keep_tokens=0)
CUT = Response("The total is 1", truncated=True)


async def test_a_cut_answer_is_marked_in_the_entry_the_answer_and_a_subagents_result():
    model = Model(in_turn(CUT, Call("delegate", {"job": "add"}), CUT, "ok"))
    async with model.harness(extensions=[Subagents()]) as harness:
        assert (await (chat := await harness.root()).ask("add")).truncated
        assert (await anext(chat.entries(reverse=True))).data["truncated"] is True
        assert not (await chat.ask("again")).truncated
    assert model.saw()[-1].startswith("The total is 1\n[This answer was cut off")


@pytest.mark.parametrize(("cuts", "summary"), [(2, "whole"), (3, None)])
async def test_a_cut_summary_never_replaces_history(cuts, summary):
    model = Model(summarize=in_turn(*[CUT] * cuts, "whole"))
    async with model.harness(compaction=KEEP_LITTLE) as harness:
        await (chat := await harness.root()).ask("hello")
        assert (await (await chat.compact()).wait()).result == summary
        assert [row[1] for row in await transcript(chat) if row[0] == "compaction"] == ([summary] if summary else [])
    assert "Use at most" in model.summaries[1].messages[0].text


async def test_a_summarys_request_holds_all_the_text_that_fits_the_window():
    model = Model(lambda request: "ok", context_window=100_000)
    async with model.harness(compaction=KEEP_LITTLE) as harness:
        texts = [f"{'x' * 17_000} fee {number} {'y' * 17_000}" for number in range(10)]
        for text in texts:
            await (chat := await harness.root()).ask(text)
        await (await chat.compact()).wait()
    (request,) = model.summaries
    assert all(text in request.messages[0].text for text in texts)
    assert request.estimated_tokens + request.max_tokens <= 100_000


@pytest.mark.parametrize("printed", [False, True])
async def test_code_gets_the_whole_result_of_a_call_and_a_model_a_part(printed):
    whole = "".join(f"row {number}\n" for number in range(50_000))

    @tool
    async def rows(ctx: ToolContext) -> str | None:
        return ctx.print(whole) if printed else whole

    @tool
    async def compare(ctx: ToolContext) -> bool:
        return (await ctx.call("rows")).text == whole

    async with make_harness(tools=[rows, compare]) as harness:
        assert (await (chat := await harness.root()).ask("compare")).text == "got: true"
        assert "Output cut" in (await chat.ask("rows")).text


def ordered(name):
    @tool(name=name, in_order=True)
    async def run(ctx: ToolContext) -> None:
        ctx.deps.append(f"{name} began")
        await ctx.memo("yields", True)
        if name == "fails":
            raise ToolError("No.")
        ctx.deps.append(f"{name} ended")

    return run


async def test_calls_run_in_order_through_an_approval_a_failure_and_a_restart():
    @tool
    async def free(ctx: ToolContext) -> None:
        ran_freely.set()

    store, ran_freely, tools = MemoryStorage(), asyncio.Event(), [*map(ordered, ("write", "fails", "bash")), free]
    options = {"tools": tools, "extensions": [Approvals(["write"])], "deps": (log := [])}
    async with make_harness(store, **options) as harness:
        await (await harness.root()).submit("write fails bash free")
        (held,) = await until(harness, lambda: Approvals.pending(harness))
        await ran_freely.wait()
        assert log == [] and str(await harness.inspect()).count("waiting for the calls before it") == 2
        assert await verify(store) == []
    async with make_harness(store, **options) as harness:
        await Approvals.allow(harness, held)
        await (await harness.root()).idle()
    assert log == ["write began", "write ended", "fails began", "bash began", "bash ended"]


@pytest.mark.parametrize("whole_run", [False, True])
async def test_an_abort_lets_no_call_overtake_and_says_which_may_have_run(whole_run):
    gate = Gate()

    @tool(in_order=True)
    async def slow() -> None:
        await gate.wait()

    async with make_harness(tools=[slow, ordered("second"), ordered("third")], deps=[]) as harness:
        await (chat := await harness.root()).submit("slow second third")
        await gate.reached.wait()
        if whole_run:
            await chat.abort()
            warned = {row[1].split()[2] for row in await transcript(chat) if "may still take effect" in row[1]}
            assert warned == {"slow"}
        else:
            await (second := await harness.task((await harness.inspect())[2].task.id)).abort()
            await second.wait()
            assert harness.deps == []
            gate.open()
            await chat.idle()
        assert harness.deps == ([] if whole_run else ["third began", "third ended"])


@pytest.mark.parametrize("hook", ["before_request", "wrap_request"])
async def test_a_request_goes_to_the_provider_that_a_hook_names(hook):
    def reroute(ctx, request, proceed=lambda request: request):
        return proceed(replace(request, provider="local", model="small"))

    local = Scripted(lambda request: f"{request.model} {request.deferred}" if request.deferred else Deferred(7, 0))
    providers = {"test": (cloud := Model()), "local": local}
    async with make_harness(providers=providers, extensions=[Extension("router", **{hook: reroute})]) as harness:
        assert (await (chat := await harness.root()).ask("private")).text == "small 7"
        assert (await anext(chat.entries(reverse=True))).data["model"] == "local/small"
    assert cloud.requests == []


@tool
async def step(number: int) -> str:
    if number < 0:
        raise ToolError("No.")
    return "ok"


@pytest.mark.parametrize(
    ("call", "reason", "requests"),
    [
        (lambda count: Call("step", {"number": 1}), "turn_limit", 500),
        (lambda count: Call("step", {"number": -count}), "turn_limit", 500),
        (lambda count: Call("step", {"number": -1}), "repeated_failure", 10),
        (lambda count: Call("missing"), "repeated_failure", 10),
    ],
)
async def test_a_run_that_never_ends_is_ended_and_can_go_on(call, reason, requests):
    asked = []

    def reply(request):
        asked.append(True)
        return call(len(asked)) if len(asked) <= requests else "done"

    async with make_harness(reply=reply, tools=[step]) as harness:
        answer = await (await (chat := await harness.root()).submit("go")).wait()
        assert (answer.reason, len(asked)) == (reason, requests)
        assert (await (await chat.retry()).wait()).text == "done"


async def test_a_cost_budget_refuses_a_model_with_no_price_in_a_subagent_too():
    class Unpriced(Provider):
        async def generate(self, request, emit):
            asked.append(request)
            return Response("ok")

    @tool
    async def consult(ctx: ToolContext) -> str:
        subagent = await ctx.conversation(agent=Agent(model="free/any"))
        return (await (await subagent.submit("hello")).wait()).reason

    asked, providers = [], {"test": Model(), "free": Unpriced()}
    async with make_harness(providers=providers, tools=[consult]) as harness:
        chat = await harness.conversation(agent=Agent(budget=Budget(cost=1)))
        assert (await chat.ask("consult")).text == "got: no_price"
        await chat.configure(model="free/any")
        assert ((await (await chat.submit("hello")).wait()).reason, asked) == ("no_price", [])
        await chat.configure(budget=Budget(tokens=10_000))
        assert (await (await chat.retry()).wait()).text == "ok"


async def test_a_summary_obeys_the_budget():
    async with (model := Model()).harness(compaction=KEEP_LITTLE) as harness:
        chat = await harness.conversation(agent=Agent(budget=Budget(tokens=1)))
        await chat.ask("hello")
        assert "is used up" in (await (await chat.compact()).wait()).error
    assert model.summaries == []


async def test_summaries_that_are_asked_for_at_once_are_paid_for_once():
    async with (model := Model()).harness(compaction=KEEP_LITTLE) as harness:
        chat = await harness.root()
        await chat.ask("hello")
        for handle in await asyncio.gather(*(chat.compact() for _ in range(20))):
            await handle.wait()
    assert len(model.summaries) == 1


async def test_a_model_cannot_answer_reports_with_more_work_for_ever():
    def reply(request):
        last = request.messages[-1]
        if last.text == "go":
            return Call("spawn_subagent", {"name": "aide", "job": "work"})
        again = last.role == "user" and last.text.startswith("[Report")
        return Call("message_subagent", {"name": "aide", "message": "work"}) if again else "ok"

    async with make_harness(reply=reply, extensions=[Subagents()]) as harness:
        await (chat := await harness.root()).ask("go")
        await at_rest(harness)
        assert "100 reports have come since the user last spoke" in (await transcript(chat))[-2][1]
