import pytest

from repertory.actors import Agent, InvalidInput, NotFound, tool
from repertory.storage import MemoryStorage, verify
from support.agents import transcript
from support.conversations import Model, RecordingStorage


@tool
async def ping() -> str:
    return "pong"


async def test_a_fork_copies_nothing_and_forks_of_forks_go_their_own_ways():
    store, model = RecordingStorage(), Model(lambda request: "ok")
    async with model.harness(store) as harness:
        chat = await harness.root()
        await chat.commit(lambda tx: [tx.append("filler") for _ in range(500)])
        answer = await chat.ask("trunk")
        await chat.ask("trunk only")
        mark = len(store.batches)
        branch = await chat.fork("branch", at=answer.entry_id)
        assert store.bytes_since(mark) < 300
        await branch.ask("branch")
        twig = await branch.fork("twig")
        await branch.ask("branch only")
        await twig.ask("twig")
        assert model.saw()[::2] == ["trunk", "branch", "twig"]
        entries = [each async for each in twig.entries()]
        assert (len(entries), [each async for each in twig.entries(reverse=True)]) == (506, entries[::-1])
        assert [each async for each in twig.entries(after=entries[500], before=entries[505])] == entries[501:505]
        assert [each.text async for each in twig.search("only")] == []


async def test_a_fork_at_any_entry_can_be_asked():
    store, model = MemoryStorage(), Model()
    async with model.harness(store, tools=[ping], agent=Agent("test/model", "Be brief.")) as harness:
        chat = await harness.root()
        for step in (chat.ask("ping ping"), chat.ask("x" * 100_000), chat.compact(), chat.idle(), chat.reset("Anew.")):
            await step
        entries = [each async for each in chat.entries()]
        assert {"system", "tool_result", "compaction", "reset"} < {each.kind for each in entries}
        for count, entry in enumerate(entries, 1):
            fork = await harness.conversation(at=entry)
            assert ((await fork.ask("hello")).text, model.requests[-1].system) == ("re: hello", "Be brief.")
            assert [each async for each in fork.entries()][:count] == entries[:count]
        assert await verify(store) == []


async def test_a_fork_gets_the_agent_of_its_time_and_the_metadata_but_no_request_ids():
    async with (model := Model()).harness() as harness:
        chat = await harness.conversation(agent=Agent(instructions="Early."), metadata={"tenant": "acme"})
        answer = await chat.ask("one", request_id="1")
        await chat.configure(instructions="Late.")
        fork = await chat.fork(at=answer.entry_id, agent=Agent(thinking="low"), metadata={"draft": True})
        await fork.ask("two", request_id="1")
        assert (model.requests[-1].system, model.requests[-1].thinking) == ("Early.", "low")
        assert (await fork.info()).metadata == {"tenant": "acme", "draft": True}
        assert (await (await chat.fork()).agent()).instructions == "Late."


async def test_a_fork_point_must_be_in_the_transcript():
    async with Model().harness() as harness:
        chat = await harness.root()
        empty = await chat.fork()
        later = await chat.ask("later")
        assert await transcript(empty) == []
        with pytest.raises(InvalidInput, match="not in the transcript"):
            await empty.fork(at=later.entry_id)
        with pytest.raises(NotFound, match="id of any entry"):
            await chat.fork(at="3")


async def test_conversations_are_listed_by_metadata_across_pages():
    async with Model().harness() as harness:
        for number in range(450):
            await harness.conversation(f"chat {number}", metadata={"tenant": "a/b" if number else "a", "n": number % 3})

        async def numbers(**filters):
            return [int(each.name.split()[1]) async for each in harness.conversations(**filters)]

        assert await numbers() == [*range(450)]
        assert await numbers(metadata={"tenant": "a"}) == [0]
        assert await numbers(metadata={"tenant": "a/b", "n": 0}, reverse=True) == [*range(447, 0, -3)]
        assert await numbers(after=await harness.conversation("chat 447")) == [448, 449]
