"""A failure keeps its evidence, is reported, and can be run again."""

import re

import pytest

from repertory.actors import DefinitionError, Fail, Faulted, InvalidInput, ModelError, RetryPolicy, Task, task, tool
from repertory.extensions.testing import FakeClock
from support.agents import make_harness
from support.workflows import parked, run_through, started


def version(calls, *, mended):
    def reserve(item: str) -> str:
        calls.append("reserve")
        return item

    outages = [] if mended else [ConnectionError("the carrier is down")]

    def ship(item: str) -> str:
        calls.append("ship")
        if outages:
            raise outages[0]
        return f"shipped {item}"

    @task
    async def order(ctx, item: str) -> str:
        shipped = await ctx.step(ship, await ctx.step(reserve, item))
        return f"{shipped}, {await ctx.receive('note')}"

    return order


async def test_a_faulted_task_goes_on_after_pruning_and_a_deploy(store):
    calls, reports, clock = [], [], FakeClock()
    async with make_harness(
        store, tasks=[version(calls, mended=False)], on_report=reports.append, clock=clock, resume=False
    ) as harness:
        handle = await started(harness, "order", "tea", key="o-1")
        await handle.signal("note", "thanks")
        harness.resume()
        ended = await handle.wait()
        assert (ended.outcome, ended.input) == ("faulted", "tea")
        assert "in ship" in await handle.traceback()
        clock.advance(10)
        await harness.prune(tasks=0)
    assert [(each.kind, each.task_id) for each in reports] == [("faulted", handle.id)]
    async with make_harness(store, tasks=[version(calls, mended=True)], clock=clock) as harness:
        with pytest.raises(Faulted, match="faulted: ConnectionError") as raised:
            await started(harness, "order", "tea", key="o-1")
        await (handle := await harness.task(raised.value.task_id)).retry()
        assert (await handle.wait()).result == "shipped tea, thanks"
        clock.advance(10)
        await harness.prune(tasks=0)
        assert (await started(harness, "order", "tea", key="o-1")).id == handle.id
        with pytest.raises(InvalidInput, match="completed"):
            await handle.retry()
    assert calls == ["reserve", "ship", "ship"]


async def test_a_retry_keeps_children_alive_and_stops_at_the_policys_end():
    clock, tries, reports = FakeClock(), [], []

    @task
    async def child(ctx) -> None:
        await ctx.receive("never")

    @task(retry=RetryPolicy(retries=2, delay=10, jitter=0))
    async def flaky(ctx) -> None:
        tries.append((await (await ctx.start(child)).info()).id)
        raise ConnectionError

    async with make_harness(tasks=[flaky, child], clock=clock, on_report=reports.append) as harness:
        await parked(harness, handle := await started(harness, flaky))
        assert "after 1 failed" in str(await harness.inspect())
        assert (await (await harness.task(tries[0])).info()).outcome is None
        assert (await run_through(harness, clock, handle.wait())).outcome == "faulted"
    assert (len(tries), len(set(tries))) == (3, 1)
    assert [each.kind for each in reports] == ["retried", "retried", "faulted"]


async def test_only_the_chosen_errors_are_retried():
    errors = [ValueError("no"), ConnectionError()]

    @task(retry=RetryPolicy(delay=0, on=ConnectionError))
    async def flaky(ctx) -> None:
        raise errors.pop()

    async with make_harness(tasks=[flaky]) as harness:
        assert (await (await started(harness, flaky)).wait()).error.startswith("ValueError")


async def test_a_replay_safe_tool_is_retried_and_an_unsafe_one_refuses_a_policy():
    errors = [ConnectionError(), ConnectionError()]

    async def look() -> str:
        if errors:
            raise errors.pop()
        return "found"

    with pytest.raises(DefinitionError, match="replay"):
        tool(retry=RetryPolicy())(look)
    async with make_harness(tools=[tool(replay="safe", retry=RetryPolicy(delay=0))(look)]) as harness:
        assert "found" in (await (await harness.root()).ask("look")).text


async def test_every_kind_of_failure_is_reported():
    reports, gives_up = [], Task("gives_up")

    @gives_up.phase
    async def only(ctx):
        return Fail("out of stock")

    @tool
    async def broken() -> str:
        raise OSError("disk")

    async with make_harness(tools=[broken], tasks=[gives_up], on_report=reports.append) as harness:
        await (await started(harness, gives_up)).wait()
        await (await harness.root()).ask("broken")
    async with make_harness(reply=lambda request: 1 / 0, on_report=reports.append) as harness:
        await (await (await harness.root()).submit("hello")).wait()
    kinds = [each.kind for each in reports if each.kind != "retried"]
    assert kinds == ["failed", "tool", "hook", "failed"]
    assert "out of stock" in reports[0].message


@pytest.mark.parametrize("meanwhile", [[], ["other"]])
async def test_a_retry_asks_the_model_again_where_an_ask_got_no_answer(meanwhile):
    outages = [ModelError("down"), ModelError("down")]

    def reply(request):
        if outages:
            raise outages.pop()
        return " ".join(each.text for each in request.messages if each.role == "user")

    @task(retry=RetryPolicy(retries=1, delay=0))
    async def consult(ctx) -> str:
        answer = await (await ctx.find("expert")).ask("why?")
        await ctx.sleep(60)
        return answer.text

    async with make_harness(reply=reply, tasks=[consult], clock=(clock := FakeClock())) as harness:
        expert = await harness.conversation("expert")
        assert "model_error" in (await (await started(harness, consult, key="k")).wait()).error
        for each in meanwhile:
            await expert.ask(each)
        handle = await started(harness, consult, key="k", retry=True)
        await clock.elapse(harness, 60)
        assert (await handle.info()).result == ("why? other why?" if meanwhile else "why?")
        assert (await expert.info()).usage.turns == 1 + len(meanwhile)


async def test_a_retryable_fail_repeats_only_the_step_that_it_caught():
    calls = []

    def call(name: str) -> None:
        calls.append(name)
        if calls == ["pay", "ship"]:
            raise ConnectionError

    @task
    async def order(ctx):
        await ctx.step(call, "pay")
        try:
            await ctx.step(call, "ship")
        except ConnectionError:
            return Fail("The carrier is down.", retryable=True)

    async with make_harness(tasks=[order]) as harness:
        ended = await (await started(harness, order, key="k")).wait()
        assert (ended.outcome, ended.error) == ("faulted", "The carrier is down.")
        assert (await (await started(harness, order, key="k", retry=True)).wait()).outcome == "completed"
    assert calls == ["pay", "ship", "ship"]


async def test_a_traceback_leaves_out_the_frames_that_only_lead_to_the_apps_code():
    def fetch() -> None:
        raise ConnectionError

    @task
    async def outer(ctx, storable: bool) -> None:
        try:
            await ctx.step(fetch if storable else object)
        except ConnectionError as error:
            raise LookupError from error

    async with make_harness("memory:", tasks=[outer]) as harness:
        ours, kernels = [await started(harness, "outer", storable) for storable in (True, False)]
        await harness.run_until_idle()
        assert re.findall(r"line \d+, in (.*)", await ours.traceback()) == ["outer", "fetch", "outer"]
        frames = re.findall(r"line \d+, in (.*)", await kernels.traceback())
        assert "step" in frames  # What the kernel itself raises keeps its frames.
