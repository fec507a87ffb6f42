"""What a context or its handles do is done once, and not at all after their step has ended."""

import asyncio
import threading

import pytest

from repertory.actors import (
    Agent,
    Done,
    Extension,
    Goto,
    RequestConflict,
    Sleep,
    Superseded,
    Task,
    ToolContext,
    task,
    tool,
)
from repertory.storage import MemoryStorage
from support.agents import Gate, make_harness, transcript
from support.watching import at_rest, sleepers


@task
async def stamp(ctx):
    ctx.deps.append("stamped")


@task
async def listen(ctx):
    if ctx.wake:
        ctx.deps.append(ctx.wake.value)
    return Sleep(signal="ping")


async def cut_off_and_rerun(work):
    """Runs `work(ctx, other, life)` in a tool that is cut off once it has. Returns what can be seen afterwards."""
    store, effects, results = MemoryStorage(), [], []
    for life, gate in enumerate([Gate(), Gate()]):

        @tool(replay="safe")
        async def act(ctx: ToolContext) -> None:
            try:
                results.append(await work(ctx, await ctx.find("other"), life))  # noqa: B023
            except RequestConflict as error:
                results.append(error)
            await gate.wait()  # noqa: B023

        async with make_harness(store, tools=[act], tasks=[stamp, listen], deps=effects) as harness:
            other = await harness.conversation("other")
            if not life:
                await (await harness.root()).submit("act")
            await gate.reached.wait()
            await other.idle()
            seen = await transcript(other), len([each async for each in harness.conversations()])
    return results, seen, effects


async def test_each_call_of_a_handle_is_done_once():
    async def work(ctx, other, life):
        listener = await other.start(listen, background=True)
        return [
            (await other.ask("pay")).entry_id,
            (await other.ask("pay")).entry_id,
            (await (await ctx.conversation()).ask("pay")).entry_id,
            (await other.write("note")).id,
            await other.commit(lambda tx: tx.append("committed")),
            (await (await other.start(stamp)).wait()).id,
            (await other.fork()).id,
            await listener.signal("ping", "pinged"),
            (await other.reset("anew")).id,
        ]

    (first, second), (rows, conversations), effects = await cut_off_and_rerun(work)
    assert first == second
    assert [row[1] for row in rows] == ["pay", "re: pay", "pay", "re: pay", "note", "committed", "anew"]
    assert (conversations, sorted(effects)) == (4, ["pinged", "stamped"])


async def test_a_rerun_neither_aborts_nor_reconfigures_what_came_after():
    async def work(ctx, other, life):
        await other.abort()
        await other.configure(instructions="first")
        await ctx.commit(lambda tx: tx.configure(other, instructions="later"), key="later")
        listener = await other.start(listen)
        state = (await other.agent()).instructions, (await listener.info()).aborting
        if life:
            await listener.abort()
        return state

    store, results = MemoryStorage(), []
    for life, gate in enumerate([Gate(), Gate()]):

        @tool(replay="safe")
        async def act(ctx: ToolContext) -> None:
            results.append(await work(ctx, await ctx.find("other"), life))  # noqa: B023
            await gate.wait()  # noqa: B023

        async with make_harness(store, tools=[act], tasks=[listen]) as harness:
            await harness.conversation("other")
            await (await harness.root()).submit("act", request_id="1")
            await gate.reached.wait()
    assert results == [("later", False)] * 2


async def test_a_rerun_that_asks_something_else_in_its_place_is_refused():
    async def work(ctx, other, life):
        return await other.ask(f"pay, at {life} o'clock")

    (_, second), (rows, _), _ = await cut_off_and_rerun(work)
    assert (type(second), len(rows)) == (RequestConflict, 2)


async def test_after_a_sleep_a_tool_repeats_nothing_and_may_ask_something_new():
    @tool(replay="safe")
    async def act(ctx: ToolContext) -> Sleep | None:
        other = await ctx.find("other")
        await other.ask("before")
        await other.ask("woken" if ctx.wake else "asleep")
        return None if ctx.wake else Sleep(signal="go")

    async with make_harness(tools=[act]) as harness:
        other, submission = await harness.conversation("other"), await (await harness.root()).submit("act")
        await harness.signal((await sleepers(harness, "go"))[0], "go")
        await submission.wait()
        assert [row[1] for row in await transcript(other) if row[0] == "user"] == ["before", "asleep", "woken"]


async def refused(*calls):
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    return [type(each) for each in outcomes] == [Superseded] * len(calls)


async def test_handles_end_with_their_call():
    @tool
    async def keep(ctx: ToolContext) -> None:
        ctx.deps.append(await ctx.find("other"))

    async with make_harness(tools=[keep], deps=[]) as harness:
        await harness.conversation("other")
        await (await harness.root()).ask("keep")
        (other,) = harness.deps
        assert await refused(other.write("late"), other.submit("late"), other.abort(), other.fork(), other.delete())
        assert await transcript(other) == []


@pytest.mark.parametrize("kind", ["thread", "async"])
async def test_a_timed_out_tool_can_write_nothing_even_while_its_hooks_run(kind):
    hook_runs, tried = threading.Event(), asyncio.Queue()

    async def write(ctx, other):
        tried.put_nowait(await refused(other.write("late"), ctx.memo("late", 1)))

    def thread(ctx: ToolContext) -> None:
        other = ctx.blocking(ctx.find("other"))
        hook_runs.wait()
        ctx.blocking(write(ctx, other))

    async def stubborn(ctx: ToolContext) -> None:
        other = await ctx.find("other")
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await write(ctx, other)

    async def review(ctx, call, result):
        hook_runs.set()
        return f"{await tried.get()} {await ctx.memo('own', 'kept')}"

    slow = tool(thread if kind == "thread" else stubborn, name="slow", timeout=0.2)
    async with make_harness(tools=[slow], extensions=[Extension("review", after_tool=review)]) as harness:
        await harness.conversation("other")
        text = (await (await harness.root()).ask("slow")).text
    assert text.startswith("got: True kept") and "may still take effect" in text


async def test_hooks_that_each_start_the_same_task_get_one_each():
    async def start(ctx, *subject):
        await ctx.start(stamp, background=True)

    extensions = [Extension(name, before_request=[start, start], after_response=start) for name in "ab"]
    async with make_harness(tasks=[stamp], extensions=extensions, deps=[]) as harness:
        await (await harness.root()).ask("hello")
        await at_rest(harness)
        assert len(harness.deps) == 6


async def outcome_of(*phases):
    job = Task("job")
    for each in phases:
        job.phase(each)
    async with make_harness(tasks=[job, stamp, listen], deps=[]) as harness:
        return await (await (await harness.root()).start(job)).wait()


async def test_a_key_stands_for_one_kind_of_task():
    async def begin(ctx):
        await ctx.start(stamp, key="k")
        await ctx.start(listen, key="k")

    assert "RequestConflict: The key 'k' was used for task stamp" in (await outcome_of(begin)).error


@pytest.mark.parametrize("later", [False, True])
async def test_the_conversation_with_no_key_has_one_agent(later):
    async def begin(ctx):
        first = await ctx.conversation(agent=Agent(instructions="Write."))
        assert first == await ctx.conversation() == await ctx.conversation(agent=Agent(instructions="Write."))
        return Goto(second) if later else await second(ctx)

    async def second(ctx):
        await ctx.conversation(agent=Agent(instructions="Review."))
        return Done()

    assert "RequestConflict: ctx.conversation() with no key" in (await outcome_of(begin, second)).error


async def test_a_handles_commit_tells_items_apart_and_counts_wakes():
    @tool(replay="safe")
    async def poll(ctx: ToolContext) -> Sleep | None:
        counted = await ctx.chat.commit(lambda tx: (tx.append("woke"), {"no", "json"})[1])
        return None if ctx.wake and counted else Sleep(0)

    async def work(ctx, other, life):
        for item in ("a", "b") if not life else ("b", "c"):
            await other.commit(lambda tx: tx.append(item))  # noqa: B023

    assert [row[1] for row in (await cut_off_and_rerun(work))[1][0]] == ["a", "b", "c"]
    async with make_harness(tools=[poll]) as harness:
        await (chat := await harness.root()).ask("poll")
        assert (await transcript(chat)).count(("note", "woke")) == 2


async def test_the_keys_of_two_extensions_and_of_the_tool_are_apart():
    async def audit(ctx, *call):
        await ctx.commit(lambda tx: tx.append("audited"), key="audit")
        ctx.deps.append((await ctx.conversation()).id)

    @tool
    async def act(ctx: ToolContext) -> None:
        await audit(ctx)

    extensions = [Extension(name, before_tool=audit, after_tool=audit) for name in "ab"]
    async with make_harness(tools=[act], extensions=extensions, deps=[]) as harness:
        await (chat := await harness.root()).ask("act")
        assert ((await transcript(chat)).count(("note", "audited")), len(set(harness.deps))) == (3, 3)


async def test_a_key_stands_for_a_conversation_with_one_agent():
    async def begin(ctx):
        for text in ("Write.", "Review."):
            await ctx.conversation(key="k", agent=Agent(instructions=text))

    assert "RequestConflict: ctx.conversation() with the key 'k'" in (await outcome_of(begin)).error
