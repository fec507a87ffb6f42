"""What a context does once however often its code runs, and delivery."""

import asyncio
from dataclasses import dataclass

import pytest

from repertory.actors import Document, Done, Goto, ModelError, SelfWait, Sleep, Task, ToolContext, task, tool
from repertory.extensions.testing import FaultyStorage
from support.agents import Gate, calls_named_tools, make_harness, transcript
from support.watching import at_rest


@dataclass
class Tally:
    count: int = 0


TALLY = Document("tally", Tally)


@task
async def child(ctx):
    await ctx.commit(lambda tx: tx.append("child ran"), key="ran")


def count_one(tx):
    tx.document(TALLY).count += 1
    return tx.append("counted")


@pytest.mark.parametrize("kind", ["task", "tool"])
async def test_a_rerun_does_each_keyed_thing_once_and_gets_the_same_back(tmp_path, kind):
    gate, runs = Gate(), []

    async def job(ctx: ToolContext) -> str:
        """Do one of each."""
        started = [await ctx.start(child), await ctx.start(child), await ctx.start(child, key="k", background=True)]
        made = [await ctx.conversation(), await ctx.conversation(key="second")]
        sent = [await ctx.submit("other", "hi"), await ctx.submit("other", "hi"), await ctx.submit(made[0], "job?")]
        entry = await ctx.commit(count_one, key="count")
        memos = [await ctx.memo("unset"), await ctx.memo("m", len(runs)), await ctx.memo("m", 9), await ctx.memo("m")]
        runs.append(([each.id for each in (*started, *made, *sent, entry)], memos))
        await gate.wait()
        return "done"

    defined = {"tools": [tool(job, replay="safe")], "tasks": [child, task(job)]}
    async with make_harness(tmp_path / "a.db", **defined) as harness:
        chat, other = await harness.root(), await harness.conversation("other")
        await (chat.start("job") if kind == "task" else chat.submit("job"))
        await gate.reached.wait()
    gate.open()
    async with harness:
        await at_rest(harness)
        assert runs == [(runs[0][0], [None, 0, 0, 0])] * 2
        assert len(set(runs[0][0])) == 9
        assert sorted(text for kind, text in await transcript(chat) if kind == "note") == [
            *["child ran"] * 3,
            "counted",
        ]
        assert (await chat.document(TALLY)).count == 1
        assert await transcript(other) == [("user", "hi"), ("assistant", "re: hi")] * 2


async def test_of_memos_that_race_the_first_wins():
    @task
    async def race(ctx):
        return await asyncio.gather(*(ctx.memo("winner", number) for number in (None, 1, 2)))

    async with make_harness(tasks=[race]) as harness:
        assert (await (await (await harness.root()).start(race)).wait()).result == [None] * 3


async def test_each_pass_of_a_phase_starts_its_own_children_unless_they_have_a_key():
    loop = Task("loop")

    @loop.phase
    async def again(ctx):
        ids = [*(ctx.state or []), (await ctx.start(child)).id, (await ctx.start(child, key="one")).id]
        return Goto(again, ids) if len(ids) < 6 else Done(len(set(ids)))

    async with make_harness(tasks=[loop, child]) as harness:
        assert (await (await (await harness.root()).start(loop)).wait()).result == 4


async def test_a_task_can_sleep_on_a_submission_but_a_tool_not_on_its_own_conversation():
    @task
    async def relay(ctx):
        return ctx.wake.value.text if ctx.wake else Sleep(submission=await ctx.submit(ctx.chat, "hi"))

    @tool(replay="safe")
    async def circle(ctx: ToolContext) -> Sleep:
        """Wait for the very run."""
        return Sleep(submission=await ctx.submit(ctx.chat, "hi"))

    async with make_harness(tools=[circle], tasks=[relay]) as harness:
        chat = await harness.root()
        assert (await (await chat.start(relay)).wait()).result == "re: hi"
        assert SelfWait.__name__ in (await chat.ask("circle")).text


@task
async def post(ctx, channel: str):
    answer = ctx.wake.value
    ctx.deps.append((channel, answer.text or answer.reason))


async def test_a_delivery_is_made_for_every_way_that_a_submission_ends():
    gate = Gate()

    async def reply(request):
        if request.messages[-1].text == "fail":
            raise ModelError("Down.")
        if request.messages[-1].text == "hang":
            await gate.wait()
        return calls_named_tools(request)

    async with make_harness(reply=reply, tasks=[post], deps=[]) as harness:
        chat = await harness.root()
        for text in ("hi", "hi", "fail"):
            await (await chat.submit(text, request_id=text, deliver=(post, text))).wait()
        await chat.submit("hang", deliver=(post, "hang"))
        await chat.submit("queued", deliver=(post, "queued"))
        await gate.reached.wait()
        await chat.abort()
        await at_rest(harness)
    assert sorted(harness.deps) == [
        ("fail", "model_error"),
        ("hang", "aborted"),
        ("hi", "re: hi"),
        ("queued", "aborted"),
    ]


async def test_a_delivery_is_stored_with_the_answer_and_made_after_a_deploy():
    storage = FaultyStorage()
    storage.fail("ack_lost", when=lambda batch: any(b"re: hi" in (body or b"") for body in batch.values()))
    async with make_harness(storage, tasks=[post], deps=[]) as harness:
        await (await harness.root()).submit("hi", deliver=(post, "c7"))
        await asyncio.gather(harness.wait_closed(), return_exceptions=True)
    assert harness.deps == []
    async with make_harness(storage, lambda request: 1 / 0, tasks=[post], deps=[]) as harness:
        await at_rest(harness)
    assert harness.deps == [("c7", "re: hi")]
