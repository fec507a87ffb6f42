"""Waits that could never end are refused, and a cap never stands between work and the work that it awaits."""

import asyncio

import pytest

from repertory.actors import Call, Sleep, ToolContext, task, tool
from repertory.extensions.testing.loop import LoopClock
from support.agents import make_harness
from support.conversations import in_skipped_time


@tool(replay="safe")
async def await_other(ctx: ToolContext, how: str, who: str):
    if ctx.wake:
        return "woke"
    other = await ctx.find(who)
    if how == "idle":
        await asyncio.sleep(1)  # Until the other is busy.
        return await other.idle() or "idle"
    if how == "task":
        return (await (await other.start(ask_back, ctx.conversation_id, background=True)).wait()).error
    await asyncio.sleep(1)
    sent = await ctx.submit(other, "hello")
    if how == "ask":
        return (await sent.wait()).text
    return Sleep(60 if how == "nap" else None, submission=sent)


@task
async def ask_back(ctx, who: str):
    await (await ctx.find(who)).ask("hello")


def model(request):
    last = request.messages[-1]
    if last.role == "tool" or last.text == "hello":
        return last.text
    how, who = last.text.split()
    return Call("await_other", {"how": how, "who": who})


async def answers_in_a_circle(*hows):
    async with make_harness(reply=model, tools=[await_other], clock=LoopClock(asyncio.get_running_loop())) as harness:
        chats = [await harness.conversation(f"chat-{number}") for number in range(len(hows))]
        asks = (chats[number].ask(f"{how} chat-{(number + 1) % len(hows)}") for number, how in enumerate(hows))
        return [each.text for each in await asyncio.gather(*asks)]


@pytest.mark.parametrize(
    "hows", ["idle ask", "ask idle", "idle idle", "sleep ask", "ask sleep", "sleep sleep", "sleep idle ask"]
)
@in_skipped_time
async def test_just_one_wait_of_a_circle_is_refused_and_all_runs_end(hows):
    assert sum("SelfWait" in text for text in await answers_in_a_circle(*hows.split())) == 1


@in_skipped_time
async def test_a_circle_through_an_awaited_task_is_refused():
    async with make_harness(reply=model, tools=[await_other], tasks=[ask_back]) as harness:
        await harness.conversation("other")
        assert "SelfWait" in (await (await harness.root()).ask("task other")).text


@in_skipped_time
async def test_a_circle_with_a_deadline_in_it_ends_by_that():
    assert await answers_in_a_circle("nap", "ask") == ["woke", "hello"]


@pytest.mark.parametrize("cap", [1, 3])
@pytest.mark.parametrize("between", ["consult", "refer"])
@in_skipped_time
async def test_a_capped_tool_lends_its_place_to_the_conversation_that_it_asks(cap, between):
    customers = most_customers = 0

    @tool(replay="safe", max_concurrent=cap)
    async def consult(ctx: ToolContext, who: str, rest: str) -> str:
        nonlocal customers, most_customers
        customers += who.startswith("first")
        most_customers = max(most_customers, customers)
        answer = await (await ctx.submit(who, rest)).wait()
        customers -= who.startswith("first")
        return answer.text

    @tool(replay="safe")
    async def refer(ctx: ToolContext, who: str, rest: str):
        return ctx.wake.value.text if ctx.wake else Sleep(submission=await ctx.submit(who, rest))

    def pass_on(request):
        last = request.messages[-1]
        if last.role == "tool" or last.text == "found":
            return last.text
        name, who, rest = last.text.split(" ", 2)
        return Call(name, {"who": who, "rest": rest})

    async with make_harness(reply=pass_on, tools=[consult, refer]) as harness:
        numbers = range(2 * cap)
        for name in ["library", *(f"{each}-{number}" for each in ("first", "second") for number in numbers)]:
            await harness.conversation(name)
        chats = [await harness.conversation() for _ in numbers]
        asks = (chats[n].ask(f"consult first-{n} {between} second-{n} consult library found") for n in numbers)
        assert {each.text for each in await asyncio.gather(*asks)} == {"found"}
    assert most_customers == cap
