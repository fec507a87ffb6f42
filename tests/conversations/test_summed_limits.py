"""A limit holds for what is stored, and not only for each part that goes into it."""

import pytest

from repertory.actors import Call, LimitExceeded, Sleep, ToolContext, tool
from support.agents import make_harness

HALF = "x" * 40_000


async def test_metadata_is_measured_with_what_is_inherited():
    @tool
    async def delegate(ctx: ToolContext) -> str:
        with pytest.raises(LimitExceeded, match="metadata"):
            await ctx.conversation(metadata={"more": HALF})
        return "refused"

    async with make_harness(tools=[delegate]) as harness:
        chat = await harness.conversation(metadata={"some": HALF})
        with pytest.raises(LimitExceeded, match="metadata"):
            await chat.fork(metadata={"more": HALF})
        assert (await (await chat.fork(metadata={"some": HALF.upper()})).info()).metadata == {"some": HALF.upper()}
        assert "refused" in (await chat.ask("delegate")).text


def test_no_task_sleeps_on_a_name_that_no_signal_can_have():
    with pytest.raises(LimitExceeded, match="signal's name"):
        Sleep(signal="x" * 1001)


async def test_the_calls_that_one_entry_cannot_hold_are_refused():
    @tool
    async def save(text: str) -> str:
        return "saved"

    large = Call("save", {"text": "x" * 17 * 2**20})
    calls = [large, large, Call("save", {"text": "small"})]
    async with make_harness(
        reply=lambda request: calls if request.messages[-1].role == "user" else "ok", tools=[save]
    ) as harness:
        chat = await harness.root()
        await (await chat.submit("go")).wait()
        results = sorted([entry.text async for entry in chat.entries() if entry.kind == "tool_result"])
    assert ("cannot hold so much" in results[0], results[1:]) == (True, ["saved", "saved"])
