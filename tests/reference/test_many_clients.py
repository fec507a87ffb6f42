"""Several conversations in one harness, and several people in one conversation."""

import asyncio

from repertory.actors import Agent, Call, Response, ToolContext, Usage, apply_ops, tool
from repertory.extensions.testing import FaultyStorage
from support.agents import Gate, make_harness
from support.conversations import Model, in_skipped_time, in_turn


async def first_frame(watch, wanted):
    async for frame in watch:
        if wanted(frame.view):
            return frame
    raise AssertionError("The watch ended.")


async def test_the_requests_of_many_conversations_are_under_way_together():
    everyone = asyncio.Barrier(50)

    async def reply(request):
        await everyone.wait()
        return f"{request.model}: {request.messages[-1].text}"

    async with make_harness(reply=reply) as harness:
        chats = [await harness.conversation(agent=Agent(f"test/model-{number}")) for number in range(50)]
        answers = await asyncio.gather(*(chat.ask(str(number)) for number, chat in enumerate(chats)))
    assert [each.text for each in answers] == [f"model-{number}: {number}" for number in range(50)]


async def test_a_late_joiner_gets_all_of_the_present_and_then_only_changes():
    gate = Gate()

    @tool
    async def build(ctx: ToolContext) -> str:
        ctx.print("compiling")
        await gate.wait()
        return "built"

    model = Model(in_turn(Response("", calls=[Call("build")], usage=Usage(70, 7)), "steered", "followed"))
    async with model.harness(tools=[build]) as harness:
        chat = await harness.conversation("team", agent=Agent(thinking="low"))
        async with chat.watch() as early:
            await chat.submit("build it")
            await first_frame(early, lambda view: any(each["output"] for each in view["tools"]))
            await chat.submit("then test it")
            await chat.submit("in release mode", when_busy="steer")
            async with chat.watch() as late:
                joined = await anext(late)
                view = joined.view
                assert (joined.ops, [each["kind"] for each in view["entries"]]) == (None, ["user", "assistant"])
                assert [(each["name"], each["output"]) for each in view["tools"]] == [("build", "compiling")]
                assert [each["lane"] for each in view["inbox"]] == ["follow_up", "steer"]
                assert (view["agent"]["thinking"], view["conversation"]["usage"]["input_tokens"]) == ("low", 70)
                gate.open()
                while view["conversation"]["run_id"]:
                    view = apply_ops(view, (await anext(late)).ops)
            assert view == (await first_frame(early, lambda view: not view["conversation"]["run_id"])).view
    assert [each["text"] for each in view["entries"][3:]] == ["in release mode", "steered", "then test it", "followed"]


@in_skipped_time
async def test_streamed_text_is_shown_only_once_it_is_stored():
    store, gate, shown = FaultyStorage(), Gate(), []

    async def reply(request):
        await gate.wait()
        yield "Once upon"
        await Gate().wait()

    async with make_harness(store, reply) as harness:
        chat = await harness.root()
        await chat.submit("story")
        async with chat.watch() as watch:
            streaming = asyncio.create_task(first_frame(watch, lambda view: view["streaming"]))
            harness.subscribe(shown.append)
            with store.hold() as waiting:
                gate.open()
                await waiting.wait()
                await asyncio.sleep(5)
                assert (streaming.done(), shown) == (False, [])
            assert (await streaming).view["streaming"]["text"] == "Once upon"
