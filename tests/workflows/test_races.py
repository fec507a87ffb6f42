"""Workflows that use asyncio's own races, timeouts and locks. A rerun takes the path that the first run took."""

import asyncio
from contextlib import nullcontext

import pytest

from repertory.actors import Done, Extension, Goto, Task, task
from repertory.extensions.testing import FakeClock, crash_everywhere, crash_randomly
from support.agents import make_harness
from support.workflows import parked, started

DAY = 86400


def run(flow, *others, meanwhile=None):
    """Crashes it at every commit. Returns each trial's result."""
    results = []

    async def app(harness):
        handle = await started(harness, flow, key="once")
        if meanwhile is not None:
            await meanwhile(handle)
        ended = await handle.wait()
        assert ended.outcome == "completed", await handle.traceback()
        return ended.result

    async def scenario(trial):
        results.append(await trial.run(app, extensions=[Extension("test", tasks=[flow, *others])], deps=[]))

    crash_everywhere(scenario)
    crash_randomly(scenario, seeds=range(6), rate=0.2)
    return results


async def after(seconds: float) -> float:
    await asyncio.sleep(seconds)
    return seconds


async def first_of(**runners):
    tasks = {asyncio.create_task(each): name for name, each in runners.items()}
    done, rest = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for each in rest:
        each.cancel()
    return sorted(f"{tasks[each]} {each.result()}" for each in done)


@pytest.mark.parametrize(("arrival", "path"), [(10, ["reply yes"]), (200, ["timer None", "yes"])])
def test_a_race_keeps_its_winner_and_its_loser_takes_no_signal(arrival, path):
    @task
    async def flow(ctx) -> list[str]:
        won = await first_of(timer=ctx.sleep(100), reply=ctx.receive("reply"))
        await ctx.sleep(DAY)
        return won if "reply yes" in won else [*won, await ctx.receive("reply")]

    async def reply(handle):
        await asyncio.sleep(max(0, arrival - asyncio.get_running_loop().time()))
        await handle.signal("reply", "yes", request_id="r")

    assert all(each == path for each in run(flow, meanwhile=reply))


def test_two_signals_that_are_both_there_are_both_received_by_races_in_a_loop():
    @task
    async def flow(ctx) -> list[str]:
        await ctx.sleep(10)
        return [name for _ in range(3) for name in await first_of(a=ctx.receive("a"), b=ctx.receive("b"))]

    async def send(handle):
        for name, value in (("a", 1), ("b", 2), ("b", 3)):
            await handle.signal(name, value, request_id=str(value))

    assert all(each == ["a 1", "b 2", "b 3"] for each in run(flow, meanwhile=send))


@pytest.mark.parametrize("form", ["wait_for", "timeout", "wait"])
def test_pythons_own_timeout_stays_expired_and_is_not_sat_out_again(form):
    @task
    async def flow(ctx) -> list[str]:
        async def slow_at_first() -> str:
            if "went on" not in ctx.deps:
                await asyncio.sleep(DAY)
            return "in time"

        began, path = ctx.now(), "too slow"
        try:
            if form == "wait_for":
                path = await asyncio.wait_for(ctx.step(slow_at_first), 3600)
            elif form == "timeout":
                async with asyncio.timeout(3600):
                    path = await ctx.step(slow_at_first)
            elif not (await asyncio.wait([step := asyncio.create_task(ctx.step(slow_at_first))], timeout=3600))[0]:
                step.cancel()
            else:
                path = step.result()
        except TimeoutError:
            pass
        await ctx.sleep(DAY)
        ctx.deps.append("went on")
        await ctx.sleep(DAY)
        return [path, "at once" if ctx.now() - began < 60 else "after a wait"]

    assert all(each == ["too slow", "at once"] for each in run(flow))


def test_as_completed_gives_the_same_order_in_a_rerun():
    @task
    async def flow(ctx) -> list[float]:
        order = [await each for each in asyncio.as_completed([ctx.step(after, each) for each in (30, 10, 20)])]
        await ctx.step(len, order)
        await ctx.sleep(DAY)
        return order

    assert run(flow)[0] == [10, 20, 30]


def test_children_end_in_the_same_order_in_a_rerun_that_reads_them_from_a_slow_store():
    @task
    async def child(ctx, seconds: float) -> float:
        await ctx.sleep(seconds)
        return seconds

    @task
    async def flow(ctx) -> list[float]:
        children = [await ctx.start(child, each) for each in (300, 100, 200)]
        order = [(await each).result for each in asyncio.as_completed([each.wait() for each in children])]
        await ctx.sleep(DAY)
        return order

    async def app(harness):
        return (await (await started(harness, flow, key="once")).wait()).result

    async def scenario(trial):
        assert await trial.run(app, extensions=[Extension("test", tasks=[flow, child])], cache_bytes=0) == [
            100,
            200,
            300,
        ]

    crash_randomly(scenario, seeds=range(8), rate=0)


def test_equal_steps_side_by_side_keep_their_own_keys_and_results():
    @task
    async def flow(ctx) -> list[int]:
        async def draw() -> str:
            if ctx.idempotency_key not in ctx.deps:
                ctx.deps.append(ctx.idempotency_key)
            await asyncio.sleep(10 - ctx.deps.index(ctx.idempotency_key))
            return ctx.idempotency_key

        keys = await asyncio.gather(*(ctx.step(draw) for _ in range(3)))
        await ctx.sleep(DAY)
        return [ctx.deps.index(each) for each in keys]

    assert all(each == [0, 1, 2] for each in run(flow))


def test_branches_that_take_turns_at_a_semaphore_do_so_in_the_same_order_again():
    @task
    async def flow(ctx) -> list[float]:
        one, order = asyncio.Semaphore(1), []

        async def branch(seconds):
            await ctx.step(after, seconds)
            async with one:
                order.append(await ctx.step(after, seconds + len(order)))

        await asyncio.gather(branch(30), branch(10), branch(20))
        await ctx.sleep(DAY)
        return order

    assert run(flow)[0] == [10, 21, 32]


def test_a_branch_in_the_background_is_not_lost_when_the_function_parks():
    @task
    async def flow(ctx) -> int:
        async def remind():
            await asyncio.sleep(1)
            for _ in range(3):
                await ctx.sleep(DAY)
                await asyncio.sleep(1)
            await ctx.task(ctx.task_id).signal("reminded", 3)

        reminding = asyncio.create_task(remind())
        try:
            return await ctx.receive("reminded")
        finally:
            reminding.cancel()

    assert set(run(flow)) == {3}


def test_a_signal_that_a_leftover_branch_took_is_there_for_the_next_phase():
    flow = Task("flow")

    @flow.phase
    async def race(ctx):
        await ctx.sleep(10)
        return Goto(listen, await first_of(a=ctx.receive("a"), b=ctx.receive("b")))

    @flow.phase
    async def listen(ctx):
        return Done([*ctx.state, await ctx.receive("b", timeout=DAY)])

    async def send(handle):
        for name in "ab":
            await handle.signal(name, name, request_id=name)

    assert all(each == ["a a", "b"] for each in run(flow, meanwhile=send))


@pytest.mark.parametrize("form", ["wait", "as_completed"])
async def test_a_race_parks_and_after_a_long_stop_the_earlier_sleep_wins(tmp_path, form):
    clock = FakeClock()

    @task
    async def flow(ctx) -> str:
        async def nap(seconds):
            await ctx.sleep(seconds)
            return seconds

        if form == "wait":
            return (await first_of(long=nap(200), short=nap(100)))[0]
        order = []
        for each in asyncio.as_completed([nap(200), nap(100)]):
            order += [await each]
        return f"short {order[0]}"

    async with make_harness(tmp_path / "s.db", tasks=[flow], clock=clock) as harness:
        await parked(harness, handle := await started(harness, flow))
    clock.advance(DAY)
    async with make_harness(tmp_path / "s.db", tasks=[flow], clock=clock) as harness:
        assert (await (await harness.task(handle.id)).wait()).result == "short 100"


async def test_a_deploy_may_take_a_timeout_away(tmp_path):
    def version(timeout):
        @task
        async def flow(ctx) -> str:
            try:
                reply = await asyncio.wait_for(ctx.receive("reply"), timeout)
            except TimeoutError:
                reply = "nothing"
            return reply + await ctx.receive("go")

        return flow

    async with make_harness(tmp_path / "s.db", tasks=[version(0.01)]) as harness:
        await parked(harness, handle := await started(harness, "flow"))
    async with make_harness(tmp_path / "s.db", tasks=[version(None)]) as harness:
        await harness.signal(handle.id, "go", "!")
        await harness.signal(handle.id, "reply", "late")
        assert (await (await harness.task(handle.id)).wait()).result == "late!"


@pytest.mark.parametrize("holder", ["own", "outsider"])
async def test_branches_that_queue_for_a_lock_park_only_if_one_of_them_holds_it(holder):
    lock, clock, queued = asyncio.Lock(), FakeClock(), asyncio.Event()

    @task
    async def flow(ctx) -> str:
        async def in_turn():
            queued.set()
            async with lock:
                await ctx.sleep(100)

        async def finish():
            await asyncio.gather(in_turn(), in_turn())
            await ctx.task(ctx.task_id).signal("end", "done")

        return (await asyncio.gather(ctx.receive("end"), finish()))[0]

    async with make_harness(tasks=[flow], clock=clock) as harness:
        async with lock if holder == "outsider" else nullcontext():
            handle = await started(harness, flow)
            await queued.wait()
            if holder == "outsider":
                await harness.run_until_idle(timeout=0.1)
                assert (await handle.info()).status == "running"
        await clock.elapse(harness, 200)
        assert (await handle.info()).result == "done"


def test_crashes_are_not_held_against_a_function_that_waits_under_pythons_own_timeout():
    @task
    async def flow(ctx) -> str:
        return await asyncio.wait_for(ctx.receive("reply"), DAY)

    async def scenario(trial):
        async def app(harness):
            handle = await started(harness, flow, key="once")
            await asyncio.sleep(60)
            if len(trial.crashes) < 8:
                trial.crash()
                await asyncio.Event().wait()
            await handle.signal("reply", "yes")
            return await handle.wait()

        assert (await trial.run(app, extensions=[Extension("test", tasks=[flow])])).result == "yes"

    crash_everywhere(scenario, only="before:1")
