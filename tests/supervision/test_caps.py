import asyncio
import contextlib

import pytest

from repertory.actors import Agent, Extension, Sleep, ToolContext, tool
from support.agents import Gate, calls_named_tools, make_harness
from support.watching import sleepers, until

HOOKED = Extension("hooked", before_tool=lambda ctx, call: None)


class Meter:
    """Counts how many are inside at once, and keeps them there until it is opened."""

    def __init__(self, opened=False):
        self.now = self.most = self.total = 0
        self.opened = asyncio.Event()
        self._changed = asyncio.Condition()
        if opened:
            self.opened.set()

    async def visit(self):
        self.now, self.total = self.now + 1, self.total + 1
        self.most = max(self.most, self.now)
        try:
            async with self._changed:
                self._changed.notify_all()
            await self.opened.wait()
            for _ in range(20):
                await asyncio.sleep(0)
        finally:
            self.now -= 1

    async def holds(self, count):
        async with self._changed:
            await self._changed.wait_for(lambda: self.now >= count)


async def ask_many(harness, text, count):
    return [await (await harness.conversation()).submit(text) for _ in range(count)]


async def answers(submissions):
    return {(await each.wait(timeout=30)).text for each in submissions}


async def test_the_cap_on_runs_holds_during_recovery_and_shows_who_waits(tmp_path):
    async def reply(request):
        await meter.visit()
        return "ok"

    meter = Meter()
    async with make_harness(tmp_path / "a.db", reply) as harness:
        submitted = await ask_many(harness, "hi", 12)
        await meter.holds(12)
    meter = Meter()
    async with make_harness(tmp_path / "a.db", reply, max_active_runs=3) as harness:
        await meter.holds(3)
        activities = [node.activity for node in await harness.inspect()]
        assert activities == ["running"] * 3 + ["pending. It waits for a place under the cap on active runs."] * 9
        meter.opened.set()
        assert await answers([await harness.submission(each.id) for each in submitted]) == {"ok"}
    assert (meter.most, meter.total) == (3, 12)


@pytest.mark.parametrize("replay", ["safe", "unsafe"])
async def test_the_cap_on_a_tool_holds_across_conversations_and_a_restart(tmp_path, replay):
    @tool(replay=replay, max_concurrent=2)
    async def query() -> str:
        """Query."""
        await meter.visit()
        return "rows"

    async def all_called():
        return sum(node.label == "tool query" for node in await harness.inspect()) == 12

    meter = Meter()
    async with make_harness(tmp_path / "a.db", tools=[query]) as harness:
        submitted = await ask_many(harness, "query query query", 4)
        await until(harness, all_called)
        await meter.holds(2)
    assert meter.total == 2
    meter = Meter(opened=True)
    async with harness:
        assert await answers(submitted) == {"got: rows"}
    # A call that only queued has not started, so even an unsafe one runs.
    assert (meter.most, meter.total) == (2, 12 if replay == "safe" else 10)


async def test_a_parked_or_aborted_run_gives_up_its_place():
    gate = Gate()

    @tool(replay="safe", max_concurrent=1)
    async def park() -> Sleep:
        """Park."""
        return Sleep(signal="never")

    @tool
    async def hang() -> str:
        """Hang."""
        await gate.wait()

    async with make_harness(tools=[park, hang], max_active_runs=1) as harness:
        await ask_many(harness, "park", 3)
        await sleepers(harness, "never", 3)
        holder, queued, last = [await harness.conversation() for _ in range(3)]
        await holder.submit("hang")
        await gate.reached.wait()
        await queued.submit("hang")
        waiting = await last.submit("hi")
        await queued.abort()
        assert (await waiting.info()).status == "placed"
        await holder.abort()
        assert await answers([waiting]) == {"re: hi"}


async def test_the_calls_of_one_run_get_its_place_together(tmp_path):
    @tool(replay="safe")
    async def meet(ctx: ToolContext) -> str | Sleep:
        """Ends once both calls of the run are in."""
        if ctx.wake is None:
            return Sleep(signal="go")
        await barriers.setdefault(ctx.conversation_id, asyncio.Barrier(2)).wait()
        return "met"

    barriers = {}
    async with make_harness(tools=[meet], max_active_runs=1) as harness:
        submitted = await ask_many(harness, "meet meet", 3)
        parked = await sleepers(harness, "go", 6)
        await harness.commit(lambda tx: [tx.signal(each.id, "go") for each in parked[::2] + parked[1::2]])
        assert await answers(submitted) == {"got: met"}


@pytest.mark.parametrize("extensions", [[], [HOOKED]], ids=["plain", "with a hook"])
async def test_capped_calls_that_await_subagents_finish_under_a_cap_on_runs(extensions):
    meter = Meter(opened=True)

    @tool(replay="safe", max_concurrent=1)
    async def delegate(ctx: ToolContext) -> str:
        """Delegate."""
        child = await ctx.conversation()
        _, answer = await asyncio.gather(meter.visit(), child.ask("hi", request_id="r"))
        return answer.text

    async with make_harness(tools=[delegate], extensions=extensions, max_active_runs=1) as harness:
        assert await answers(await ask_many(harness, "delegate delegate", 4)) == {"got: re: hi"}
    assert meter.most == 1


async def test_a_call_that_awaits_several_subagents_at_once_finishes_under_a_cap_on_runs():
    @tool
    async def work() -> str:
        """Work."""
        return "done"

    @tool(replay="safe")
    async def fan(ctx: ToolContext) -> str:
        """Fan out."""

        async def branch(number):
            child = await ctx.conversation(key=str(number))
            return [(await child.ask("work", request_id=str(turn))).text for turn in range(number)]

        return str(len([text for texts in await asyncio.gather(*map(branch, range(5))) for text in texts]))

    async with make_harness(tools=[fan, work], max_active_runs=1) as harness:
        assert await answers(await ask_many(harness, "fan", 3)) == {"got: 10"}


async def test_a_capped_tool_can_be_called_again_below_itself():
    meter = Meter(opened=True)

    @tool(replay="safe", max_concurrent=2)
    async def recurse(ctx: ToolContext) -> str:
        """Ask a subagent to do the same, three deep."""
        await meter.visit()
        if (await ctx.chat.info()).depth < 3:
            await (await ctx.conversation()).ask("recurse recurse", request_id="r")
            await meter.visit()
        return "back"

    async with make_harness(tools=[recurse], max_active_runs=3) as harness:
        assert await answers(await ask_many(harness, "recurse", 3)) == {"got: back"}
    assert (meter.most, meter.total) == (2, 3 * (15 + 7))


async def test_two_capped_tools_can_call_each_other():
    both_in = asyncio.Barrier(2)

    def caller(name, other):
        @tool(name=name, replay="safe", max_concurrent=1)
        async def call(ctx: ToolContext, inner: bool = False) -> str:
            """Call the other."""
            if inner:
                return name
            await both_in.wait()
            return (await ctx.call(other, {"inner": True})).text

        return call

    async with make_harness(tools=[caller("a", "b"), caller("b", "a")]) as harness:
        assert await answers(await ask_many(harness, "a b", 1)) == {"got: a"}


async def test_a_call_that_awaits_its_subagent_still_counts_against_its_peers():
    meter = Meter()

    async def reply(request):
        if request.messages[-1].text == "job":
            await meter.visit()
        return calls_named_tools(request)

    @tool(replay="safe", max_concurrent=2)
    async def delegate(ctx: ToolContext) -> str:
        """Delegate."""
        return (await (await ctx.conversation(agent=Agent(tools=[]))).ask("job", request_id="r")).text

    async with make_harness(reply=reply, tools=[delegate]) as harness:
        submitted = await ask_many(harness, "delegate", 6)
        await meter.holds(2)
        with contextlib.suppress(TimeoutError):
            await submitted[0].wait(timeout=0.05)
        meter.opened.set()
        assert await answers(submitted) == {"got: re: job"}
    assert meter.most == 2


async def test_a_call_takes_no_place_back_while_part_of_it_still_awaits_a_subagent():
    first_is_over = asyncio.Event()

    @tool(replay="safe")
    async def park(ctx: ToolContext) -> str | Sleep:
        """Park."""
        return Sleep(signal="go") if ctx.wake is None else "went"

    @tool(replay="safe")
    async def both(ctx: ToolContext) -> str:
        """Await two things."""
        submission = await (await ctx.conversation()).submit("park", request_id="r")
        answer = asyncio.ensure_future(submission.wait())
        await sleepers(harness, "go")
        with contextlib.suppress(TimeoutError):
            await submission.wait(timeout=0.01)
        first_is_over.set()
        return (await answer).text

    async with make_harness(tools=[both, park], max_active_runs=1) as harness:
        submitted = await ask_many(harness, "both", 1)
        await first_is_over.wait()
        await harness.signal((await sleepers(harness, "go"))[0].id, "go")
        assert await answers(submitted) == {"got: got: went"}
