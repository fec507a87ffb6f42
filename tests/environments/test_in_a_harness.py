import asyncio

from repertory.actors import Extension, ToolContext, tool
from repertory.extensions.environments import LocalEnvironment
from support.obedient import obedient_harness, order, results


async def test_a_rerun_gets_the_directory_of_today(tmp_path):
    started = asyncio.Event()

    @tool(replay="safe")
    async def where(ctx: ToolContext) -> str:
        """Hang the first time."""
        if not started.is_set():
            started.set()
            await asyncio.Event().wait()
        return await ctx.environment.resolve(".")

    options = {"directory": tmp_path / "old", "environment": LocalEnvironment, "close_grace": 0}
    harness = obedient_harness(Extension("where", tools=[where]), store=tmp_path / "agents.db", **options)
    async with harness:
        chat = await harness.conversation("chat")
        submission = await chat.submit(order(("where", {})))
        await started.wait()
        await chat.configure(directory=str(tmp_path / "new"))
    async with harness:
        await submission.wait()
        assert [result.text for result in await results(chat)] == [str(tmp_path / "new")]
