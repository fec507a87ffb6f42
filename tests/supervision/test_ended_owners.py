import pytest

from repertory.actors import ToolContext, tool
from support.agents import Gate, make_harness


@pytest.mark.parametrize("background", [False, True])
async def test_an_abort_reaches_new_work_in_a_foreground_subagent_whose_call_has_ended(background):
    gate = Gate()

    @tool
    async def hire(ctx: ToolContext) -> str:
        return (await ctx.conversation(background=background)).id

    @tool
    async def work() -> str:
        await gate.wait()
        return "worked"

    async with make_harness(tools=[hire, work]) as harness:
        top = await harness.root()
        middle = await harness.conversation((await top.ask("hire")).text.removeprefix("got: "))
        bottom = await harness.conversation((await middle.ask("hire")).text.removeprefix("got: "))
        submission = await bottom.submit("work")
        await gate.reached.wait()
        await top.abort()
        assert (await submission.info()).status == ("placed" if background else "unanswered")
        gate.open()
        assert (await submission.wait()).reason == (None if background else "aborted")
        await top.abort()
        assert (await bottom.ask("hello")).text == "re: hello"
