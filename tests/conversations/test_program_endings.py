"""A harness among event loops that end, and threads that have loops of their own."""

import asyncio
import contextlib

import pytest

from repertory.actors import HarnessClosed, InvalidInput, ToolContext, tool
from support.agents import Gate, calls_named_tools, make_harness, transcript


@pytest.mark.parametrize("busy_in", ["model", "tool"])
def test_cancelling_every_task_leaves_the_work_to_resume(tmp_path, busy_in):
    gate = Gate()

    async def stop_in(place):
        if place == busy_in and not gate.reached.is_set():
            await gate.wait()

    async def reply(request):
        await stop_in("model")
        return calls_named_tools(request)

    @tool(replay="safe")
    async def look() -> str:
        await stop_in("tool")
        return "seen"

    harness = make_harness(tmp_path / "store.db", reply, tools=[look], close_grace=5)

    def as_a_signal_handler_would():
        for each in asyncio.all_tasks():
            each.cancel()

    async def first_life():
        async with harness:
            submission = await (await harness.root()).submit("look", request_id="one")
            await gate.reached.wait()
            asyncio.get_running_loop().call_soon(as_a_signal_handler_would)
            await submission.wait()

    async def second_life():
        async with harness:
            return await (await harness.root()).ask("look", request_id="one")

    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(first_life())
    assert asyncio.run(second_life()).text == "got: seen"


@pytest.mark.parametrize("turns", range(1, 5))
async def test_cancelling_every_task_of_an_opening_frees_the_store(turns):
    harness, older = make_harness(), asyncio.all_tasks()
    opening = asyncio.create_task(harness.open())
    for _ in range(turns):
        await asyncio.sleep(0)
    for each in (cancelled := asyncio.all_tasks() - older):
        each.cancel()
    await asyncio.wait({opening, *cancelled})
    async with harness:
        assert (await (await harness.root()).ask("hi")).text == "re: hi"


def test_a_harness_left_open_closes_with_its_loop(tmp_path):
    harness = make_harness(tmp_path / "store.db")
    asyncio.run(harness.open())
    with pytest.raises(HarnessClosed, match=r"end of asyncio\.run"):
        asyncio.run(harness.root())
    asyncio.run(harness.close())

    async def ask(harness):
        async with harness:
            return (await (await harness.root()).ask("hi")).text

    assert asyncio.run(ask(make_harness(tmp_path / "store.db"))) == "re: hi"
    assert asyncio.run(ask(harness)) == "re: hi"


async def test_another_loop_is_refused_with_the_remedy():
    @tool
    def remember(ctx: ToolContext) -> str:
        return asyncio.run(ctx.memo("key", "value"))

    async with make_harness(tools=[remember]) as harness:
        chat = await harness.root()
        for call in (chat.submit("lost"), chat.info(), harness.close()):
            with pytest.raises(InvalidInput, match="run_coroutine_threadsafe"):
                await asyncio.to_thread(asyncio.run, call)
        assert await transcript(chat) == []
        assert "ctx.blocking(" in (await chat.ask("remember")).text
