import asyncio

import pytest

from repertory.actors import ToolContext, tool
from support.agents import make_harness
from support.conversations import in_skipped_time


def harness_where(asks, **options):
    """The tool "relay" asks the conversation that `asks` names for its own. A subagent asks for its parent."""

    @tool
    async def relay(ctx: ToolContext) -> str:
        await asyncio.sleep(1)
        other = await ctx.find(asks[ctx.metadata["name"]])
        return (await other.ask("hi", **options)).text

    @tool
    async def delegate(ctx: ToolContext) -> str:
        return (await (await ctx.conversation()).ask("relay")).text

    return make_harness(tools=[relay, delegate])


async def answers(harness, **inputs):
    chats = [await harness.conversation(name, metadata={"name": name}) for name in inputs]
    found = await asyncio.gather(*(chat.ask(inputs[chat.name], timeout=600) for chat in chats))
    return [each.text for each in found]


@pytest.mark.parametrize("first", ["relay", "delegate"])
@pytest.mark.parametrize("asks", [{"a": "b", "b": "a"}, {"a": "b", "b": "c", "c": "a"}])
@in_skipped_time
async def test_a_circle_of_waits_is_refused(asks, first):
    async with harness_where(asks) as harness:
        texts = await answers(harness, **dict.fromkeys(asks, "relay") | {"a": first})
    assert any("SelfWait" in text for text in texts)
    assert all("SelfWait" in text or text.endswith("re: hi") for text in texts)


@in_skipped_time
async def test_a_chain_of_waits_is_no_circle():
    async with harness_where({"a": "b", "b": "c"}) as harness:
        assert await answers(harness, a="relay", b="relay", c="hi") == ["got: re: hi", "got: re: hi", "re: hi"]


@in_skipped_time
async def test_a_circle_with_timeouts_is_left_to_them():
    async with harness_where({"a": "b", "b": "a"}, timeout=5) as harness:
        texts = await answers(harness, a="relay", b="relay")
    assert any("TimeoutError" in text for text in texts)
    assert not any("SelfWait" in text for text in texts)
