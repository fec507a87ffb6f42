import pytest

from repertory.actors import Agent, Budget, ConversationBusy, InvalidInput, Unanswered
from repertory.storage import MemoryStorage, verify
from support.agents import Gate, make_harness, transcript
from support.servers import serving


@pytest.mark.parametrize("erase", [False, True])
async def test_the_name_goes_to_the_fork_and_deleting_it_takes_the_earlier_branches(erase):
    async with serving(make_harness(store := MemoryStorage())) as served:
        first = await served.client.conversation("chat", metadata={"tenant": "acme"})
        one, two = await first.ask("one"), await first.ask("two")
        second = await first.rewind(two.input_id)
        await second.ask("three")
        found = await served.client.conversation("chat")
        assert [text for _, text in await transcript(found)] == ["one", "re: one", "three", "re: three"]
        assert len(await transcript(first)) == 4
        with pytest.raises(InvalidInput, match="rewound already"):
            await first.rewind(two.input_id)

        third = await second.rewind(one.input_id)
        assert (await transcript(third), (await third.info()).metadata) == ([], {"tenant": "acme"})
        assert await verify(store) == []
        await third.delete(erase=erase)
        assert [each async for each in served.client.conversations()] == []
        assert await verify(store) == []


async def test_going_back_keeps_the_agent_and_refills_no_budget():
    async with make_harness() as harness:
        chat = await harness.conversation("chat", agent=Agent(instructions="Old."))
        answer = await chat.ask("one")
        await chat.configure(instructions=None, budget=Budget(turns=1))
        chat = await chat.rewind(answer.entry_id)
        assert (await chat.agent()).instructions is None
        with pytest.raises(Unanswered, match="budget_exceeded"):
            await chat.ask("two")


async def test_a_busy_conversation_is_not_rewound():
    gate = Gate()
    async with make_harness(reply=lambda request: gate.wait()) as harness:
        chat = await harness.root()
        entry_id = (await (await chat.submit("one")).info()).input_id
        with pytest.raises(ConversationBusy):
            await chat.rewind(entry_id)
