import asyncio
import gc
from dataclasses import dataclass, field

import pytest

from repertory.actors import (
    Call,
    Document,
    Entry,
    Extension,
    HarnessClosed,
    InvalidInput,
    ModelError,
    NotFound,
    Response,
    Retracted,
    RunEnded,
    RunStarted,
    Snapshot,
    TextDelta,
    ToolContext,
    ToolEnded,
    ToolPrinted,
    ToolStarted,
    apply_ops,
    tool,
)
from support.agents import Gate, make_harness
from support.internals import engine_of


@dataclass
class Plan:
    steps: list[str] = field(default_factory=list)


async def until(watch, wanted):
    """All items up to the first for which `wanted` holds."""
    items = []
    async for item in watch:
        items.append(item)
        if wanted(item):
            break
    return items


def ended(event):
    return isinstance(event, RunEnded)


async def test_events_tell_a_run_in_order_and_deltas_add_up_to_the_answer():
    in_tool, in_answer = Gate(), Gate()

    @tool
    async def look(ctx: ToolContext) -> str:
        """Looks."""
        ctx.print("looking")
        await in_tool.wait()
        return "rain"

    async def reply(request):
        if request.messages[-1].role == "user":
            yield Call("look")
            return
        yield "It "
        await in_answer.wait()
        yield "rains."

    async with make_harness(reply=reply, tools=[look]) as harness:
        chat = await harness.root()
        async with chat.events() as events:
            await chat.submit("Weather?")
            seen = await until(events, lambda event: isinstance(event, ToolPrinted))
            (call,) = (await chat.view())["tools"]
            assert (call["name"], call["output"], call["started"]) == ("look", "looking", True)
            in_tool.open()
            seen += await until(events, lambda event: isinstance(event, TextDelta))
            assert (await chat.view())["streaming"]["text"] == "It "
            in_answer.open()
            seen += await until(events, ended)
    assert [event.kind if isinstance(event, Entry) else type(event) for event in seen] == [
        *(Snapshot, "user", RunStarted, "assistant", ToolStarted, ToolPrinted, "tool_result", ToolEnded),
        *(TextDelta, TextDelta, "assistant", RunEnded),
    ]
    assert seen[7] == ToolEnded(call["call_id"], "look", "rain", None)
    assert seen[8:10] == [TextDelta("It "), TextDelta("rains.")]


@pytest.mark.parametrize("reason", ["dropped", "rewritten"])
async def test_deltas_that_do_not_stand_are_retracted(reason):
    shown = Gate()

    async def reply(request):
        if shown.opened.is_set():
            yield "Right."
            return
        yield "Wrong"
        await shown.wait()
        if reason == "dropped":
            raise ModelError("Cut off.", retryable=True)

    async def rewrite(ctx, request, proceed):
        await proceed(request)
        return Response("Right.")

    editor = Extension("editor", wrap_request=rewrite)
    async with make_harness(reply=reply, extensions=[editor]) as harness:
        chat = await harness.root()
        async with chat.events() as events:
            await chat.submit("Hello")
            await until(events, lambda event: event == TextDelta("Wrong"))
            shown.open()
            rest = [each for each in await until(events, ended) if isinstance(each, TextDelta | Retracted)]
    assert rest == [Retracted(reason), TextDelta("Right.")]


@pytest.mark.parametrize(("behind", "frames"), [(100, 100), (101, 1)])
async def test_a_watcher_more_than_100_frames_behind_gets_one_whole_view(behind, frames):
    async with make_harness() as harness:
        chat = await harness.root()
        async with chat.watch(window=5) as slow:
            await anext(slow)
            for number in range(behind):
                await chat.write(str(number))
            fresh = await chat.view(window=5)
            caught_up = await until(slow, lambda frame: frame.view == fresh)
            assert [frame.ops is None for frame in caught_up] == [frames == 1] * frames
            await chat.write("next")
            assert apply_ops(fresh, (await anext(slow)).ops) == await chat.view(window=5)


async def test_a_slow_reader_of_events_gets_a_snapshot():
    async with make_harness() as harness:
        chat = await harness.root()
        async with chat.events() as events:
            await anext(events)
            for number in range(101):
                await chat.write(str(number))
            assert await anext(events) == Snapshot(await chat.view())


async def test_the_window_reaches_into_what_a_fork_inherited():
    async with make_harness() as harness:
        chat = await harness.root()
        await chat.ask("one")
        fork = await chat.fork()
        await chat.ask("not inherited")
        await fork.ask("two")
        views = [await fork.view(window=window) for window in (3, 4)]
        assert [entry["text"] for entry in views[0]["entries"]] == ["re: one", "two", "re: two"]
        assert [view["earlier"] for view in views] == [True, False]
        with pytest.raises(InvalidInput, match="window"):
            fork.watch(window=-1)
        with pytest.raises(TypeError, match="read-only"):
            views[0]["entries"][0]["text"] = "changed"


async def test_nothing_follows_commits_once_the_last_watcher_has_left():
    async with make_harness() as harness:
        chat, feed = await harness.root(), engine_of(harness).ledger.feed
        before = feed._subscribers
        async with chat.watch(), chat.watch_tasks():
            assert len(feed._subscribers) == len(before) + 1
        assert feed._subscribers == before
        async for _ in chat.events():
            break
        loading = asyncio.create_task(anext(chat.watch(window=1)))
        await asyncio.sleep(0)
        loading.cancel()
        await asyncio.wait([loading])
        del loading  # Its traceback holds the watch, which could still be read on.
        gc.collect()
        await chat.ask("Lets the abandoned ones be closed")
        assert feed._subscribers == before


async def test_a_watch_gives_its_last_frames_and_then_says_why_it_ended():
    harness = make_harness()
    async with harness:
        chat, doomed = await harness.root(), await harness.conversation()
        async with doomed.watch() as whole, doomed.watch_tasks() as tasks, doomed.watch_document("plan") as plan:
            await doomed.delete()
            for watch in (whole, tasks, plan):
                with pytest.raises(NotFound, match="deleted"):
                    await until(watch, lambda frame: False)
        watch = await chat.watch().__aenter__()
        await chat.write("last")
    assert [len((await anext(watch)).view["entries"]) for _ in range(2)] == [0, 1]
    with pytest.raises(HarnessClosed):
        await anext(watch)


async def test_a_conversation_lists_its_own_documents_and_counts_their_changes():
    plan, notes = Document("plan", Plan), Document("Notes ü", dict[str, str])
    async with make_harness() as harness:
        chat = await harness.conversation("trip")
        await chat.configure(instructions="Be brief.")
        async with chat.watch() as watch:
            for step in ("pack", "fly"):
                await chat.commit(lambda tx, step=step: tx.document(plan).steps.append(step))
            await chat.commit(lambda tx: tx.document(notes).update(a="b"))
            seen = [(await anext(watch)).view["documents"] for _ in range(4)]
        assert [[tuple(each.values()) for each in listed] for listed in seen] == [
            *([], [("plan", 0)], [("plan", 1)], [("Notes ü", 0), ("plan", 1)])
        ]
        assert (await chat.view())["documents"] == seen[-1]


async def test_a_document_is_watched_from_its_initial_or_migrated_value():
    old = Document("plan", dict[str, str], scope="harness")
    new = Document("plan", Plan, scope="harness", version=2, migrate=lambda data, _: {"steps": list(data)})
    async with make_harness() as harness:
        async with harness.watch_document(old) as typed, harness.watch_document("plan") as stored:
            await harness.commit(lambda tx: tx.document(old).update(pack="bags"))
            assert [(await anext(typed)).view for _ in range(2)] == [{}, {"pack": "bags"}]
            assert [(await anext(stored)).view for _ in range(2)] == [None, {"pack": "bags"}]
        async with harness.watch_document(new) as watch:
            view = (await anext(watch)).view
            assert view == {"steps": ["pack"]}
            for step in ("fly", "land"):
                await harness.commit(lambda tx, step=step: tx.document(new).steps.append(step))
                frame = await anext(watch)
                view = apply_ops(view, frame.ops)
            assert view == {"steps": ["pack", "fly", "land"]}
            assert frame.ops == [["splice", ["steps"], 2, 0, ["land"]]]
