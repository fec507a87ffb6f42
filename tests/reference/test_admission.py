"""What a submission stores, and when its waiter hears of it."""

import asyncio

import pytest

from repertory.actors import ConversationBusy, tool
from repertory.extensions.testing import FaultyStorage
from support.agents import Gate, transcript
from support.conversations import Model, held_by, in_skipped_time, rows_of


async def test_an_input_to_an_idle_conversation_is_placed_and_run_in_one_commit():
    store = FaultyStorage()
    async with Model(held_by(Gate(), "never")).harness(store) as harness:
        chat = await harness.root()
        store.fail("after")
        submission = await chat.submit("hello")
    async with Model().harness(store, resume=False) as harness:
        chat, submission = await harness.root(), await harness.submission(submission.id)
        (run,) = await harness.inspect()
        assert ((await submission.info()).status, await chat.inbox()) == ("placed", [])
        assert (await transcript(chat), (await chat.info()).run_id) == ([("user", "hello")], run.task.id)


async def test_a_write_to_an_idle_conversation_is_done_at_once_and_starts_nothing():
    async with Model().harness() as harness:
        chat = await harness.root()
        write = await chat.write("a fact", kind="user")
        assert ((await write.info()).status, await transcript(chat)) == ("done", [("user", "a fact")])
        assert list(await harness.inspect()) == []


async def test_a_rejected_input_stores_nothing_and_leaves_its_request_id_free():
    gate, store = Gate(), FaultyStorage()
    async with Model(held_by(gate, "answer")).harness(store) as harness:
        chat = await harness.root()
        await chat.submit("first")
        await gate.reached.wait()
        before = await rows_of(store)
        with pytest.raises(ConversationBusy):
            await chat.submit("second", request_id="2", when_busy="reject")
        assert await rows_of(store) == before
        gate.open()
        assert (await chat.ask("something else", request_id="2")).text == "answer"


async def test_a_run_owns_a_task_for_each_call_and_waits_for_them_all():
    together, gate = asyncio.Barrier(3), Gate()

    @tool
    async def slow() -> str:
        await together.wait()
        await gate.wait()
        return "ready"

    async with Model().harness(tools=[slow]) as harness:
        chat = await harness.root()
        submission = await chat.submit("slow slow")
        await together.wait()
        run, *calls = await harness.inspect()
        assert (run.task.kind, run.task.status) == ("repertory.run", "waiting")
        assert [(each.task.kind, each.parent_id) for each in calls] == [("repertory.tool", run.task.id)] * 2
        gate.open()
        answer = await submission.wait()
        entries = [each async for each in chat.entries()]
    assert [each.kind for each in entries] == ["user", "assistant", "tool_result", "tool_result", "assistant"]
    assert (answer.status, answer.entry_id) == ("done", entries[-1].id)


@pytest.mark.parametrize("store_seconds", [0, 0.01])
@in_skipped_time
async def test_a_wait_that_begins_at_any_moment_of_the_settling_gets_the_answer(store_seconds):
    async def wait_after(submission, steps):
        for _ in range(steps):
            await asyncio.sleep(store_seconds / 4)
        return (await submission.wait(timeout=30)).text

    store = FaultyStorage(delay=lambda: asyncio.sleep(store_seconds))
    async with Model().harness(store, cache_bytes=0) as harness:  # With no cache, each wait reads the store.
        submission = await (await harness.root()).submit("hello")
        assert await asyncio.gather(*(wait_after(submission, steps) for steps in range(150))) == ["re: hello"] * 150
