"""Tasks written as plain functions, with steps, sleeps and signals."""

import asyncio
import gc
import itertools
import weakref
from dataclasses import dataclass
from datetime import date
from typing import Annotated

import pytest

from repertory.actors import Goto, InvalidInput, RetryPolicy, Task, task
from repertory.extensions.testing import FakeClock
from support.agents import Gate, make_harness
from support.internals import journal
from support.workflows import parked, run_through, started


@dataclass
class Account:
    name: str
    opened: date


async def test_a_function_goes_on_after_each_reopening_without_repeating_a_step(store):
    calls, clock = [], FakeClock()

    def create_account(user: str) -> Account:
        calls.append(user)
        return Account(user, date(2020, 1, 2))

    @task
    async def child(ctx) -> int:
        calls.append("child")
        return 7

    @task
    async def onboard(ctx, user: str) -> str:
        account = await ctx.step(create_account, user)
        handle = await ctx.start(child)
        await ctx.sleep(86400)
        await ctx.sleep(86400)
        return f"{account.opened.year} {(await handle.wait()).result} {await ctx.receive('reply', timeout=86400)}"

    for opening in range(4):
        async with make_harness(store, tasks=[onboard, child], clock=clock) as harness:
            handle = await started(harness, onboard, "ada", key="once")
            await harness.run_until_idle()
            if opening == 2:
                assert [each.id async for each in harness.sleeping("reply")] == [handle.id]
                assert await handle.signal("reply", "yes") == "delivered"
            if opening >= 2:
                assert (await handle.wait()).result == "2020 7 yes"
        clock.advance(86400 if opening < 2 else 0)
    assert calls == ["ada", "child"]


async def test_each_step_has_its_own_idempotency_key_which_a_rerun_keeps(tmp_path):
    seen, gate = [], Gate()

    @task
    async def pay_thrice(ctx) -> None:
        async def pay(cents: int) -> None:
            seen.append(ctx.idempotency_key)
            if len(seen) == 2:
                await gate.wait()

        for _ in range(3):
            await ctx.step(pay, 5)

    async with make_harness(tmp_path / "s.db", tasks=[pay_thrice]) as harness:
        handle = await started(harness, pay_thrice)
        await gate.reached.wait()
    async with make_harness(tmp_path / "s.db", tasks=[pay_thrice]) as harness:
        assert (await (await harness.task(handle.id)).wait()).outcome == "completed"
    assert (len(seen), len(set(seen)), seen[1]) == (4, 3, seen[2])


@pytest.mark.parametrize("wait", ["sleep", "receive", "child", "answer", "gather", "group"])
async def test_a_parked_function_is_dropped_from_memory(wait):
    class Local:
        pass

    gate, dropped = Gate(), asyncio.Event()

    async def reply(request):
        await gate.wait()

    @task
    async def sleeper(ctx) -> None:
        await ctx.sleep(1000)

    @task
    async def waits(ctx) -> None:
        local = Local()
        weakref.finalize(local, dropped.set)
        if wait == "child":
            await (await ctx.start(sleeper)).wait()
        elif wait == "answer":
            await (await ctx.conversation()).ask("hello")
        elif wait == "gather":
            await asyncio.gather(ctx.sleep(1000), ctx.receive("go"))
        elif wait == "group":
            async with asyncio.TaskGroup() as group:
                group.create_task(ctx.sleep(1000))
                group.create_task(ctx.receive("go"))
        else:
            await (ctx.sleep(1000) if wait == "sleep" else ctx.receive("go"))

    async with make_harness(reply=reply, tasks=[waits, sleeper]) as harness:
        await parked(harness, await started(harness, waits))
        async with asyncio.timeout(30):
            while not dropped.is_set():
                gc.collect()
                await harness.run_until_idle(timeout=0.2)
        assert dropped.is_set()


async def test_parallel_branches_may_end_in_another_order_and_a_deploy_may_add_a_step(tmp_path):
    calls, clock, first_may_end = [], FakeClock(), asyncio.Event()

    async def fetch(name: str) -> str:
        calls.append(name)
        if name == "a":
            await first_may_end.wait()
        elif name == "B2":
            first_may_end.set()
        return name.upper()

    def audit() -> str:
        calls.append("audit")
        return "!"

    def version(added):
        @task
        async def flow(ctx) -> str:
            async def branch(name):
                return await ctx.step(fetch, await ctx.step(fetch, name) + "2")

            mark = await ctx.step(audit) if added else ""
            results = await asyncio.gather(branch("a"), branch("b"))
            await ctx.sleep(100)
            return " ".join(results) + mark

        return flow

    async with make_harness(tmp_path / "s.db", tasks=[version(False)], clock=clock) as harness:
        await parked(harness, handle := await started(harness, "flow"))
    clock.advance(100)
    async with make_harness(tmp_path / "s.db", tasks=[version(True)], clock=clock) as harness:
        assert (await (await harness.task(handle.id)).wait()).result == "A2 B2!"
    assert calls == ["a", "b", "B2", "A2", "audit"]


@pytest.mark.parametrize("shape", ["argument", "closure"])
async def test_a_step_whose_arguments_differ_in_a_rerun_blocks_its_task(shape):
    paid, numbers, clock, reports = [], itertools.count(), FakeClock(), []

    @task
    async def flow(ctx) -> None:
        number = next(numbers)
        await (ctx.step(paid.append, number) if shape == "argument" else ctx.step(lambda: paid.append(number)))
        await ctx.sleep(100)

    async with make_harness(tasks=[flow], clock=clock, on_report=reports.append) as harness:
        await parked(harness, handle := await started(harness, flow))
        clock.advance(100)
        await harness.run_until_idle()
        assert "with other arguments" in (await handle.info()).blocked
    assert (paid, [each.kind for each in reports]) == ([0], ["blocked"])


async def test_a_caught_failure_and_a_timeout_take_the_same_branch_in_a_rerun():
    calls, clock = [], FakeClock()

    def charge() -> None:
        calls.append("charge")
        raise ConnectionRefusedError(111, "declined")

    @task
    async def flow(ctx) -> list[str]:
        path = []
        try:
            await ctx.step(charge)
        except ConnectionError as error:
            path.append(error.args[1])
        try:
            path.append(await ctx.receive("reply", timeout=100))
        except TimeoutError:
            path.append("silence")
        await ctx.receive("go")
        return [*path, await ctx.receive("reply")]

    async with make_harness(tasks=[flow], clock=clock) as harness:
        await parked(harness, handle := await started(harness, flow))
        clock.advance(100)
        await harness.run_until_idle()
        assert [await handle.signal("reply", "late"), await handle.signal("go")] == ["stored", "delivered"]
        assert ((await handle.wait()).result, calls) == (["declined", "silence", "late"], ["charge"])


async def test_signals_are_received_once_each_and_in_order():
    @task
    async def collect(ctx) -> list[int]:
        return [await ctx.receive("n") for _ in range(80)]

    async with make_harness(tasks=[collect]) as harness:
        handle = await started(harness, collect)
        for number in range(80):
            await handle.signal("n", number)
            if number % 9 == 0:
                await harness.run_until_idle()
        assert (await handle.wait()).result == list(range(80))


async def test_a_steps_backoff_is_durable_and_a_try_has_a_time_limit(tmp_path):
    tries, clock = [], FakeClock()

    async def flaky() -> str:
        tries.append(clock.now())
        if len(tries) == 1:
            await asyncio.Event().wait()
        if len(tries) == 2:
            raise ConnectionError
        return "up"

    @task
    async def flow(ctx) -> str:
        return await ctx.step(flaky, retry=RetryPolicy(delay=10, jitter=0, timeout=0.01))

    async with make_harness(tmp_path / "s.db", tasks=[flow], clock=clock) as harness:
        await parked(harness, handle := await started(harness, flow))
    async with make_harness(tmp_path / "s.db", tasks=[flow], clock=clock) as harness:
        assert (await run_through(harness, clock, (await harness.task(handle.id)).wait())).result == "up"
    assert [round(each - tries[0]) for each in tries] == [0, 10, 30]


async def test_a_long_function_is_not_replayed_at_each_sleep():
    starts, clock = [], FakeClock()

    @task
    async def flow(ctx) -> int:
        starts.append(1)
        total = 0
        for number in range(300):
            total += await ctx.step(abs, number)
            await ctx.sleep(10)
        return total

    async with make_harness(tasks=[flow], clock=clock) as harness:
        handle = await started(harness, flow)
        async with harness.watch_tasks() as frames:
            async for _ in frames:
                if (info := await handle.info()).outcome:
                    break
                if info.status == "sleeping":
                    clock.advance(10)
        assert (await handle.info()).result == sum(range(300))
    assert len(starts) < 25


async def test_a_journal_has_a_limit_and_a_new_phase_starts_a_fresh_one(monkeypatch):
    monkeypatch.setattr(journal, "MAX_JOURNAL_LINES", 10)
    rounds = Task("rounds")

    @rounds.phase
    async def go(ctx):
        for number in range(8 if (ctx.state or 0) < 3 else 11):
            await ctx.step(abs, number)
        return Goto(go, (ctx.state or 0) + 1)

    async with make_harness(tasks=[rounds]) as harness:
        ended = await (await started(harness, rounds)).wait()
    assert (ended.outcome, ended.state) == ("faulted", 3)
    assert "10 steps, which is the limit" in ended.error
    assert "Goto or Sleep" in ended.error


async def test_aborting_a_parked_function_runs_its_handler_and_ends_its_children():
    @task
    async def sleeper(ctx) -> None:
        await ctx.sleep(1000)

    @task
    async def flow(ctx) -> None:
        await (await ctx.start(sleeper)).wait()

    undone = []

    @flow.on_abort
    async def undo(ctx):
        await ctx.step(undone.append, "undone")

    async with make_harness(tasks=[flow, sleeper]) as harness:
        await parked(harness, handle := await started(harness, flow))
        await handle.abort()
        assert ((await handle.wait()).outcome, undone, await harness.inspect()) == ("aborted", ["undone"], [])


async def test_misuse_of_steps_names_the_remedy():
    async def work() -> None: ...

    @task
    async def called(ctx) -> None:
        await ctx.step(work())

    @task
    async def nested(ctx) -> None:
        await ctx.step(ctx.sleep, 1)

    async with make_harness(tasks=[called, nested]) as harness:
        assert "ctx.step(f, x)" in (await (await started(harness, called)).wait()).error
        assert "A step cannot take steps" in (await (await started(harness, nested)).wait()).error


async def test_a_steps_return_type_need_not_be_hashable():
    def opened() -> Annotated[date, {"format": "day"}]:
        return date(2020, 1, 2)

    @task
    async def year(ctx) -> int:
        return (await ctx.step(opened)).year

    async with make_harness(tasks=[year]) as harness:
        assert (await (await started(harness, year)).wait()).result == 2020


async def test_an_argument_that_holds_itself_is_refused_until_the_step_has_a_key():
    @dataclass
    class Folder:
        parent: object = None

    top = Folder()
    top.parent = top

    @task
    async def walk(ctx) -> bool:
        with pytest.raises(InvalidInput, match="key="):
            await ctx.step(bool, top)
        return await ctx.step(bool, top, key="top")

    async with make_harness(tasks=[walk]) as harness:
        assert (await (await started(harness, walk)).wait()).result is True
