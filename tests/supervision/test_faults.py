"""Actors that fail, tools that misbehave, and closing."""

import asyncio
import contextlib
import threading

import pytest

from repertory.actors import HarnessClosed, Task, ToolContext, task, tool
from repertory.extensions.testing import FakeClock
from repertory.storage.records import TaskRecord
from support.agents import Gate, calls_named_tools, make_harness, transcript
from support.internals import ConversationActor, EffectEnded, TaskActor, task_actor
from support.watching import Reports, until


def break_actor(monkeypatch, actor_class, when, times):
    """No public call makes an actor raise, so the fault is planted."""
    receive, left = actor_class.receiveMessage, iter(range(times))

    def faulty(self, message, sender):
        if when(message) and next(left, None) is not None:
            raise RuntimeError("planted")
        receive(self, message, sender)

    monkeypatch.setattr(actor_class, "receiveMessage", faulty)


def is_start_of_job(message):
    return isinstance(message, TaskRecord) and (message.kind, message.status) == ("job", "running")


@pytest.mark.parametrize("actor_class", [TaskActor, ConversationActor])
@pytest.mark.parametrize(("times", "outcome", "last"), [(2, "completed", []), (99, "faulted", ["restart_limit"])])
async def test_a_failed_actor_is_restarted_a_bounded_number_of_times_and_others_go_on(
    monkeypatch, actor_class, times, outcome, last
):
    job, reports = task(lambda ctx: "done", name="job"), Reports()
    break_actor(monkeypatch, actor_class, is_start_of_job, times)
    async with make_harness(tasks=[job], on_report=reports, restart_limit=3) as harness:
        handle = await (await harness.root()).start(job)
        assert (await (await harness.conversation("other")).ask("hi")).text == "re: hi"
        assert (await handle.wait()).outcome == outcome
        assert (await (await harness.root()).ask("hi")).text == "re: hi"
    assert [each.kind for each in reports] == ["restarted", "restarted", *last]


@pytest.mark.parametrize(("replay", "starts", "error"), [("safe", 2, None), ("unsafe", 1, "interrupted")])
async def test_a_tool_whose_actor_failed_runs_again_only_if_it_is_safe(monkeypatch, replay, starts, error):
    ran = []

    @tool(replay=replay)
    async def act() -> str:
        """Act."""
        ran.append(1)
        return "acted"

    break_actor(monkeypatch, TaskActor, lambda message: isinstance(message, EffectEnded) and ran, 1)
    async with make_harness(tools=[act]) as harness:
        chat = await harness.root()
        await chat.ask("act")
        assert [entry.error async for entry in chat.entries() if entry.kind == "tool_result"] == [error]
    assert len(ran) == starts


async def test_a_report_callback_that_raises_stops_nothing(caplog):
    job = task(lambda ctx: 1 / 0, name="job")
    async with make_harness(tasks=[job], on_report=lambda report: [][0]) as harness:
        assert (await (await (await harness.root()).start(job)).wait()).outcome == "faulted"
    assert "The report callback raised" in caplog.text


async def test_an_abort_does_not_wait_for_code_that_ignores_it(monkeypatch):
    monkeypatch.setattr(task_actor, "CANCEL_GRACE", 0.01)
    gate, reports = Gate(), Reports()

    @task
    async def deaf(ctx):
        while not gate.opened.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await gate.wait()

    async with make_harness(tasks=[deaf], on_report=reports) as harness:
        handle = await (await harness.root()).start(deaf)
        await gate.reached.wait()
        await handle.abort()
        ended = await handle.wait()
        gate.open()
    assert (ended.outcome, [each.kind for each in reports]) == ("aborted", ["abandoned"])


async def has_results(chat, count):
    return sum(row[0] == "tool_result" for row in await transcript(chat)) == count


async def test_after_an_abort_each_call_has_one_result_and_a_late_one_adds_nothing():
    release, threads, entered = threading.Event(), [], threading.Event()

    @tool
    async def quick() -> str:
        """Be quick."""
        return "quick"

    @tool
    def stuck(ctx: ToolContext) -> str:
        """Block a thread."""
        threads.append(threading.current_thread())
        entered.set()
        release.wait()
        ctx.print("late")
        return "late"

    async with make_harness(tools=[quick, stuck]) as harness:
        chat = await harness.root()
        await chat.submit("quick stuck")
        await until(harness, lambda: has_results(chat, 1))
        await asyncio.to_thread(entered.wait)
        await chat.abort()
        assert (await chat.ask("hi")).text == "re: hi"
        release.set()
        await asyncio.to_thread(threads[0].join)
        await chat.ask("more")
        assert [row[1:] for row in await transcript(chat) if row[0] == "tool_result"] == [
            ("quick",),
            ("The tool stuck was aborted. It may have run in part or in full, and may still take effect.", "aborted"),
        ]


def test_a_tool_that_runs_for_an_hour_runs_once():
    class HurriedLoop(asyncio.SelectorEventLoop):
        ahead = 0

        def time(self):
            return super().time() + self.ahead

    gate, release, starts, clock = Gate(), threading.Event(), [], FakeClock()

    @tool(replay="safe")
    async def awaits() -> str:
        """Await."""
        starts.append("awaits")
        await gate.wait()
        return "ok"

    @tool(replay="safe")
    def blocks() -> str:
        """Block."""
        starts.append("blocks")
        release.wait()
        return "ok"

    async def scenario():
        async with make_harness(tools=[awaits, blocks], clock=clock, on_report=starts.append) as harness:
            submission = await (await harness.root()).submit("awaits blocks")
            await gate.reached.wait()
            for _ in range(60):
                asyncio.get_running_loop().ahead += 60
                clock.advance(60)
                await (await harness.conversation("other")).ask("hi")
            gate.open()
            release.set()
            assert (await submission.wait()).text == "got: ok"

    with asyncio.Runner(loop_factory=HurriedLoop) as runner:
        runner.run(scenario())
    assert sorted(starts) == ["awaits", "blocks"]


async def test_tools_that_act_and_then_misbehave_are_not_repeated_and_the_others_go_on():
    acts = []

    def acting(name, finish):
        def act() -> object:
            acts.append(name)
            return finish()

        return tool(act, name=name, replay="safe")

    endings = {"raises": lambda: 1 / 0, "huge": lambda: "x" * 50_000_000, "odd": object, "fine": lambda: "ok"}
    async with make_harness(tools=[acting(*each) for each in endings.items()]) as harness:
        chat = await harness.root()
        assert (await chat.ask(" ".join(endings))).text == "got: ok"
        results = {entry.data["name"]: entry async for entry in chat.entries() if entry.kind == "tool_result"}
    assert sorted(acts) == sorted(endings)
    assert len(results["huge"].text) < 100_000
    assert (results["raises"].error, "The tool raises " in results["raises"].text) == ("tool_error", True)
    assert (results["odd"].error, "object" in results["odd"].text) == (None, True)


async def test_a_close_lets_a_running_tool_finish_and_starts_nothing_new(tmp_path):
    gate, requests = Gate(), []

    @tool
    async def pay() -> str:
        """Pay."""
        await gate.wait()
        return "paid"

    async with make_harness(tmp_path / "a.db", tools=[pay]) as harness:
        chat = await harness.root()
        submission = await chat.submit("pay")
        await gate.reached.wait()
        harness.subscribe(lambda event: getattr(event, "kind", "") == "assistant" and requests.append(event))
        waiter, closing = asyncio.ensure_future(submission.wait()), asyncio.ensure_future(harness.close(grace=600))
        await asyncio.sleep(0)
        late = await (await harness.conversation("late")).submit("hi")
        gate.open()
        await closing
        with pytest.raises(HarnessClosed):
            await waiter
    assert requests == []
    async with harness:
        assert [(await each.wait()).text for each in (submission, late)] == ["got: paid", "re: hi"]


async def test_a_close_is_no_crash_and_no_abort(tmp_path):
    job, gates, aborted = Task("job"), asyncio.Queue(), []
    job.on_abort(aborted.append)

    @job.phase
    async def work(ctx):
        gates.put_nowait(ctx.task_id)
        await asyncio.Event().wait()

    @tool(replay="safe")
    async def slow(ctx: ToolContext) -> str:
        """Outlast the grace."""
        await work(ctx)

    harness = make_harness(tmp_path / "a.db", tools=[slow], tasks=[job], restart_limit=2, close_grace=0.01)
    async with harness:
        await (await harness.root()).start(job)
        await (await harness.root()).submit("slow")
        started = {await gates.get(), await gates.get()}
    for _ in range(4):
        async with harness:
            assert {await gates.get(), await gates.get()} == started
            assert {node.task.crashes for node in await harness.inspect()} == {0}
    assert aborted == []


async def test_a_close_does_not_wait_out_its_grace_for_a_tool_that_only_awaits_a_subagent(tmp_path):
    gate = Gate()

    async def reply(request):
        if request.messages[-1].text == "job":
            await gate.wait()
        return calls_named_tools(request)

    @tool(replay="safe")
    async def delegate(ctx: ToolContext) -> str:
        """Delegate."""
        return (await (await ctx.conversation()).ask("job", request_id="r")).text

    async with make_harness(tmp_path / "a.db", reply, tools=[delegate], close_grace=600) as harness:
        submission = await (await harness.root()).submit("delegate")
        await gate.reached.wait()
    gate.open()
    async with harness:
        assert (await submission.wait()).text == "got: re: job"
