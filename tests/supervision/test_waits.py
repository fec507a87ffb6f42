"""Sleep and signals, alike for a task, a tool and a before-tool hook."""

import asyncio
import gc
from datetime import timedelta

import pytest

from repertory.actors import Block, Extension, LimitExceeded, NotFound, Sleep, ToolContext, task, tool
from repertory.extensions.testing import FakeClock
from support.agents import Gate, make_harness, transcript
from support.internals import ConversationActor, TaskActor, engine_of
from support.watching import at_rest, in_status, sleepers

DAY = 86_400


class Sleeper:
    """The same code as a task, a tool or a hook: it passes a gate, and sleeps `times` times on a signal or a day."""

    def __init__(self, kind, store, times=1):
        self.kind, self.times = kind, times
        self.gate, self.clock, self.wakes = Gate(), FakeClock(), []

        @tool(replay="safe")
        async def work(ctx: ToolContext) -> str | Sleep:
            """Work."""
            return (kind == "tool" and await self.code(ctx)) or "worked"

        async def hook(ctx, call):
            return await self.code(ctx)

        hooks = Extension("hooks", before_tool=hook if kind == "hook" else ())
        self.harness = make_harness(
            store, tools=[work], tasks=[task(self.code, name="job")], extensions=[hooks], clock=self.clock
        )

    async def code(self, ctx):
        self.id = ctx.task_id
        await self.gate.wait()
        if ctx.wake is not None:
            self.wakes.append((ctx.wake.reason, ctx.wake.value))
        return Sleep(timedelta(days=1), signal="go") if len(self.wakes) < self.times else None

    async def start(self, *, parked=True):
        chat = await self.harness.root()
        await (chat.start("job") if self.kind == "task" else chat.submit("work"))
        await self.gate.reached.wait()
        if parked:
            self.gate.open()
            await sleepers(self.harness, "go")
        return await self.harness.task(self.id)


@pytest.fixture(params=["task", "tool", "hook"])
def sleeper(request, tmp_path):
    return Sleeper(request.param, tmp_path / "a.db")


async def test_early_signals_survive_a_restart_and_are_each_received_once_in_order(sleeper):
    sleeper.times = 2
    async with sleeper.harness as harness:
        handle = await sleeper.start(parked=False)
        sent = [("other", 0, None), ("go", 1, "r"), ("go", 1, "r"), ("go", 2, None)]
        results = [await handle.signal(name, value, request_id=key) for name, value, key in sent]
        assert results == ["stored", "stored", "duplicate", "stored"]
    sleeper.gate.open()
    async with harness:
        await at_rest(harness)
    assert sleeper.wakes == [("signal", 1), ("signal", 2)]


async def test_a_signal_wakes_a_sleeper_once_and_after_its_end_is_late(sleeper):
    async with sleeper.harness as harness:
        handle = await sleeper.start()
    async with harness:
        assert await handle.signal("go", {"n": 1}, request_id="r") == "delivered"
        await at_rest(harness)
        assert await handle.signal("go", {"n": 1}, request_id="r") == "duplicate"
        assert await handle.signal("go", 2) == "late"
    assert sleeper.wakes == [("signal", {"n": 1})]


async def test_a_deadline_wakes_it_on_time_and_a_signal_after_that_is_late(sleeper):
    async with sleeper.harness as harness:
        handle = await sleeper.start()
        sleeper.clock.advance(DAY - 1)
    async with harness:
        assert (await harness.inspect())[-1].activity == "sleeping until signal go or 2027-01-16 08:00:00 UTC"
        sleeper.clock.advance(1)
        await at_rest(harness)
        assert await handle.signal("go") == "late"
    assert sleeper.wakes == [("deadline", None)]


async def test_the_wake_survives_a_rerun(sleeper):
    async with sleeper.harness as harness:
        handle = await sleeper.start()
        sleeper.gate = Gate()
        await handle.signal("go", "yes")
        await sleeper.gate.reached.wait()
    sleeper.gate.open()
    async with harness:
        await at_rest(harness)
    assert sleeper.wakes == [("signal", "yes")]


async def test_an_aborted_sleeper_is_woken_by_nothing(sleeper):
    async with sleeper.harness as harness:
        handle = await sleeper.start()
        await (await harness.root()).abort()
        assert await handle.signal("go") == "late"
        sleeper.clock.advance(2 * DAY)
        await (await harness.root()).ask("hi")
    assert sleeper.wakes == []


async def test_parked_work_holds_no_actor(sleeper):
    def actors():
        gc.collect()
        return [each for each in gc.get_objects() if type(each) in (TaskActor, ConversationActor) and is_ours(each)]

    def is_ours(actor):
        return actor._engine is engine_of(harness)

    async with sleeper.harness as harness:
        await sleeper.start(parked=False)
        assert len(actors()) == 2
        sleeper.gate.open()
        await sleepers(harness, "go")
        await harness.commit(lambda tx: None)
        assert actors() == []


async def test_many_timers_each_ring_at_their_own_time():
    @task
    async def nap(ctx, seconds: int):
        return ctx.now() - start if ctx.wake else Sleep(deadline=start + seconds)

    clock = FakeClock()
    start = clock.now()
    async with make_harness(tasks=[nap], clock=clock) as harness:
        chat, naps = await harness.root(), {}
        for seconds, count in ((30, 1), (20, 450), (10, 1)):
            naps[seconds] = await asyncio.gather(*(chat.start(nap, seconds) for _ in range(count)))
            await in_status(harness, naps[seconds][-1], "sleeping")
        for seconds in sorted(naps):
            clock.advance(10)
            assert {(await each.wait()).result for each in naps[seconds]} == {seconds}


async def test_the_system_clock_wakes_a_sleeper():
    nap = task(lambda ctx: ctx.wake.reason if ctx.wake else Sleep(0.02), name="nap")
    async with make_harness(tasks=[nap]) as harness:
        assert (await (await (await harness.root()).start(nap)).wait()).result == "deadline"


async def test_signals_that_nobody_takes_are_bounded_and_a_wrong_id_is_named():
    async with Sleeper("task", "memory:").harness as harness:
        handle = await (await harness.root()).start("job")
        await harness.commit(lambda tx: [tx.signal(handle, "typo") for _ in range(1000)])
        with pytest.raises(LimitExceeded, match="Check the signal's name"):
            await handle.signal("typo")
        with pytest.raises(NotFound):
            await harness.signal("call_1", "go")


async def test_an_unsafe_tool_may_not_sleep_and_a_safe_one_may_not_spin():
    @tool
    async def unsafe() -> Sleep:
        """Sleep."""
        return Sleep(1)

    @tool(replay="safe")
    async def spin() -> Sleep:
        """Never look at the wake."""
        return Sleep(deadline=1e9)

    async with make_harness(tools=[unsafe, spin]) as harness:
        chat = await harness.root()
        assert 'needs @tool(replay="safe")' in (await chat.ask("unsafe")).text
        assert "Look at ctx.wake" in (await chat.ask("spin")).text


async def test_two_hooks_and_the_tool_each_get_only_their_own_wake():
    seen = []

    def sleeps_once(name):
        async def code(ctx, call):
            seen.append((name, ctx.wake and ctx.wake.value))
            return Sleep(signal=name) if ctx.wake is None else None if ctx.wake.value else Block()

        return code

    @tool(replay="safe")
    async def work(ctx: ToolContext) -> str | Sleep:
        """Work."""
        return await sleeps_once("tool")(ctx, None) or "worked"

    hooks = Extension("hooks", before_tool={name: sleeps_once(name) for name in ("first", "second")})
    async with make_harness(tools=[work], extensions=[hooks]) as harness:
        chat = await harness.root()
        await chat.submit("work")
        for number, name in enumerate(("first", "second", "tool"), 1):
            await harness.signal((await sleepers(harness, name))[0].id, name, number)
        await chat.idle()
        assert (await transcript(chat))[-1] == ("assistant", "got: worked")
    assert seen == [("first", None), ("first", 1), ("second", None), ("second", 2), ("tool", None), ("tool", 3)]
