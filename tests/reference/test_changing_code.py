"""A conversation stores names, and its transcript records the prompt that they gave."""

from repertory.actors import Agent, Extension, tool
from repertory.storage import MemoryStorage
from support.conversations import Model


def release(number):
    @tool
    async def version() -> str:
        return f"tool {number}"

    return Extension(
        "app",
        tools=[version],
        sections={"about": f"Release {number}."},
        after_tool=lambda ctx, call, result: f"{result.text}, hook {number}",
    )


async def test_a_restart_brings_the_code_that_is_installed_under_the_stored_names():
    store, model, seen = MemoryStorage(), Model(), []
    for installed in ([release(1)], [], [release(2)]):
        async with model.harness(store, extensions=installed, retired=[] if installed else ["app"]) as harness:
            chat = await harness.conversation("chat", agent=Agent(extensions=["app"]))
            seen.append(((await chat.ask("version")).text, model.requests[-1].system))
    assert seen == [("got: tool 1, hook 1", "Release 1."), ("re: version", ""), ("got: tool 2, hook 2", "Release 2.")]


async def test_sections_and_tools_are_rebuilt_between_two_requests_of_one_run():
    @tool
    async def upgrade() -> None:
        await harness.install(release(2))

    async with (model := Model()).harness(tools=[upgrade]) as harness:
        await (await harness.root()).ask("upgrade")
    offered = [(each.system, [spec.name for spec in each.tools]) for each in model.requests]
    assert offered == [("", ["upgrade"]), ("Release 2.", ["upgrade", "version"])]


async def test_a_fork_inherits_the_prompt_of_its_time_and_records_its_own_change():
    async def prompts(chat):
        return [each.data["sections"]["about"] async for each in chat.entries() if each.kind == "system"]

    async with (model := Model()).harness(extensions=[release(1)]) as harness:
        chat = await harness.root()
        early = await chat.ask("one")
        await harness.install(release(2))
        await chat.ask("two")
        await harness.install(release(3))
        fork = await chat.fork(at=early.entry_id)
        assert await prompts(fork) == ["Release 1."]
        await fork.ask("three")
        assert (await prompts(fork), model.requests[-1].system) == (["Release 1.", "Release 3."], "Release 3.")
        assert await prompts(chat) == ["Release 1.", "Release 2."]
