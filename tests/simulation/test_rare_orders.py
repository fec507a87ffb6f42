"""Orders of events that the simulation found, each cut down to its cause."""

import asyncio

import pytest

from repertory.actors import Agent, Done, Extension, HarnessClosed, Sleep, Task, ToolContext, task, tool
from repertory.extensions import Scripted
from repertory.extensions.testing import FakeClock, FaultyStorage, crash_everywhere
from repertory.storage import MemoryStorage, verify
from support.agents import Gate, calls_named_tools, make_harness


@task
async def nap(ctx):
    return Done() if ctx.wake else Sleep(10)


async def until(condition):
    async with asyncio.timeout(30):
        while not await condition():
            await asyncio.sleep(0)


async def test_a_deadline_that_comes_while_the_harness_closes_does_not_poison_it():
    storage, clock = FaultyStorage(), FakeClock()
    async with make_harness(storage, tasks=[nap], clock=clock) as harness:
        chat = await harness.root()
        await chat.start(nap)
        await until(lambda: asyncio.sleep(0, clock.next_deadline and clock.next_deadline > clock.now()))
        with storage.hold() as reached:
            last = asyncio.create_task(harness.commit(lambda tx: tx.append("last", conversation=chat)))
            await reached.wait()
            closing = asyncio.create_task(harness.close())
            await until(lambda: asyncio.sleep(0, not harness.is_open))
            clock.advance(10)
            for _ in range(20):
                await asyncio.sleep(0)
        await closing
        await harness.wait_closed()
        assert (await last).text == "last"


async def test_recovery_survives_a_rejection_that_lets_the_culprit_end_before_its_child():
    stuck = Gate()

    @task
    async def child(ctx):
        await (chat := await ctx.conversation()).start(nap)
        await chat.idle()  # A wait for the task itself would park it.

    @task
    async def culprit(ctx):
        await ctx.start(child)
        await stuck.wait()

    async def child_is_awaiting():
        return [each.task.status for each in await harness.inspect()] == ["running", "running", "sleeping"]

    storage = FaultyStorage()
    harness = make_harness(storage, tasks=[culprit, child, nap], restart_limit=1, clock=FakeClock())
    async with harness:
        started = await (await harness.root()).start(culprit)
        await until(child_is_awaiting)
        storage.kill()
    storage.fail("reject", times=2)  # The group, and then the child alone.
    async with harness:
        assert (await started.wait()).result == "restart_limit"
        assert await harness.inspect() == []


def test_a_tool_that_waits_for_two_subagents_leaves_its_place_to_the_slower():
    @tool(replay="safe")
    async def pause(ctx: ToolContext) -> str | Sleep:
        """Parks."""
        return "rested" if ctx.wake else Sleep(10)

    @tool(replay="safe")
    async def both(ctx: ToolContext) -> str:
        """Asks two subagents at once."""
        jobs = [(await ctx.conversation(key=job), job) for job in ("quick", "pause")]
        answers = await asyncio.gather(*(child.ask(job, request_id=job) for child, job in jobs))
        return ", ".join(each.text for each in answers)

    async def app(harness):
        return await (await harness.root()).ask("both", request_id="1")

    async def scenario(trial):
        answer = await trial.run(
            app,
            providers={"test": Scripted(calls_named_tools)},
            extensions=[Extension("test", tools=[pause, both])],
            agent=Agent(model="test/model"),
            max_active_runs=1,
        )
        assert answer.text == "got: re: quick, got: rested"

    crash_everywhere(scenario)


async def test_an_abort_handler_can_start_a_child_inside_a_subagent_that_is_being_aborted():
    paying, refunds, payment = Gate(), [], Task("payment")

    @task
    async def refund(ctx):
        refunds.append(ctx.task_id)

    @payment.phase
    async def pay(ctx):
        await paying.wait()

    @payment.on_abort
    async def undo(ctx):
        await (await ctx.start(refund)).wait()

    @task
    async def checkout(ctx):
        await (await (await ctx.conversation()).start(payment)).wait()

    async with make_harness(tasks=[checkout, payment, refund]) as harness:
        started = await (await harness.root()).start(checkout)
        await paying.reached.wait()
        await started.abort()
        assert (await started.wait()).outcome == "aborted"
    assert len(refunds) == 1


async def test_a_read_that_is_under_way_when_the_harness_closes_does_not_poison_it():
    slow = Gate()

    class SlowToList(FaultyStorage):
        async def scan(self, start, *arguments, **options):
            if start.startswith("conversation/"):
                await slow.wait()
            return await super().scan(start, *arguments, **options)

    async with make_harness(SlowToList()) as harness:
        listing = asyncio.ensure_future(anext(harness.conversations()))
        await slow.reached.wait()
    slow.open()
    with pytest.raises(HarnessClosed):
        await listing
    await harness.wait_closed()


async def test_deleting_a_conversation_leaves_nothing_of_a_write_that_was_still_queued():
    thinking, storage = Gate(), MemoryStorage()
    async with make_harness(storage, lambda request: thinking.wait()) as harness:
        chat = await harness.root()
        await chat.submit("Hello")
        await thinking.reached.wait()
        await chat.write("Also this.", kind="user")
        await chat.delete()
        assert await verify(storage) == []
