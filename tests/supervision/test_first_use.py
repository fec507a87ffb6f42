"""What a first program runs into: names for handles, typed values, slips, and closing at the wrong moment."""

import asyncio
from dataclasses import dataclass

import pytest

from repertory.actors import (
    Agent,
    DefinitionError,
    Document,
    Extension,
    Fail,
    Harness,
    HarnessClosed,
    InvalidInput,
    NotFound,
    RequestConflict,
    Sleep,
    Unanswered,
    task,
    tool,
)
from repertory.extensions import HistorySearch, OpenAIChat, Scripted
from repertory.storage import storage_for, verify
from support.agents import Gate, make_harness
from support.watching import in_status


@dataclass
class Total:
    cents: int = 0


async def test_a_name_does_wherever_a_conversation_is_asked_for():
    total = Document("total", Total)

    @task
    async def wait_for_go(ctx):
        await ctx.conversation()
        return Sleep(signal="go")

    def change(tx):
        tx.document(total, "shop").cents = 5
        tx.append("noted", conversation="shop")
        return tx.start(wait_for_go, conversation="shop")

    async with make_harness(tasks=[wait_for_go]) as harness:
        shop, _ = await harness.conversation("shop"), await harness.conversation("other")
        waiter = await harness.task(await harness.commit(change))
        await in_status(harness, waiter, "sleeping")
        assert (await shop.document(total)).cents == 5
        assert [entry.text async for entry in shop.entries()] == ["noted"]
        for name, expected in (("shop", [waiter.id]), ("other", [])):
            assert [node.task.id for node in await harness.inspect(name)] == expected
            assert [each.id async for each in harness.sleeping("go", below=name)] == expected
            assert [each.owner_id async for each in harness.conversations(parent=name)] == expected
        with pytest.raises(NotFound, match="no conversation named 'shp'"):
            await harness.inspect("shp")


async def test_a_key_starts_one_task_in_its_conversation_for_good(tmp_path):
    @task
    async def job(ctx, number: int):
        return number

    @task
    async def other_job(ctx): ...

    async with make_harness(tmp_path / "a.db", tasks=[job]) as harness:
        chat = await harness.root()
        with pytest.raises(InvalidInput):
            await chat.start(job, "no number", key="a/b")
        first, twin = await asyncio.gather(chat.start(job, 1, key="a/b"), chat.start("job", 2, key="a/b"))
        assert first == twin
    storage = storage_for(tmp_path / "a.db")
    async with make_harness(storage, tasks=[job, other_job]) as harness:
        chat = await harness.root()
        assert (await (await chat.start(job, 3, key="a/b")).wait()).result == 1
        assert (await (await (await chat.fork()).start(job, 4, key="a/b")).wait()).result == 4
        with pytest.raises(RequestConflict, match="started a job task"):
            await chat.start(other_job, key="a/b")
        await harness.prune(tasks=0)
        assert (await (await chat.start(job, 5, key="a/b")).wait()).result == 1
        assert await verify(storage) == []
        await chat.delete()
        assert await verify(storage) == []


async def test_parsing_what_has_no_value_says_why():
    @task
    async def add(ctx, cents: int):
        return Total(cents) if cents else Fail("Nothing to add.")

    async with make_harness(tasks=[add], retired=["gone"]) as harness:
        chat = await harness.root()
        completed, failed = [await (await chat.start(add, cents)).wait() for cents in (3, 0)]
        assert completed.parse(Total) == Total(3)
        with pytest.raises(InvalidInput, match="does not fit the type"):
            completed.parse(int)
        with pytest.raises(InvalidInput, match=r"it is failed\. Nothing to add"):
            failed.parse(Total)
        with pytest.raises(InvalidInput, match="same type as output="):
            (await chat.ask("In prose.")).parse(Total)
        await chat.configure(model="gone/model")
        with pytest.raises(Unanswered, match="no_model"):
            (await (await chat.submit("Hello?")).wait()).parse(Total)


@pytest.mark.parametrize("options", [{"durability": "power"}, {"durability": "disk"}, {"partition": 1}])
def test_an_option_that_the_store_cannot_take_is_invalid_input(options):
    with pytest.raises(InvalidInput, match=next(iter(options))):
        Harness("memory:", **options)


async def test_a_misspelt_name_is_pointed_out(caplog):
    @tool
    async def refund() -> None:
        """Refund."""

    with pytest.raises(DefinitionError, match="no option verison"):
        task(verison=2)
    async with make_harness(tools=[refund]) as harness:
        with pytest.raises(InvalidInput, match=r"no field 'modle'\. It has model, "):
            await (await harness.root()).configure(modle="test/other")
        await (await harness.conversation(agent=Agent(tools=["refund", "rfund"]))).ask("hi")
        assert "tools that are not installed, and goes without: rfund\n" in caplog.text


@pytest.mark.parametrize("turns", range(1, 6))
async def test_closing_at_any_point_of_an_opening_leaves_it_closed(tmp_path, turns):
    harness = make_harness(tmp_path / "a.db")
    opening = asyncio.create_task(harness.open())
    for _ in range(turns):
        await asyncio.sleep(0)
    await harness.close()
    assert not harness.is_open
    async with make_harness(tmp_path / "a.db"):
        (outcome,) = await asyncio.gather(opening, return_exceptions=True)
    assert isinstance(outcome, HarnessClosed | None)


async def test_closing_ends_the_wait_for_another_writer(tmp_path):
    second = make_harness(tmp_path / "a.db", lock_timeout=3600)
    async with make_harness(tmp_path / "a.db"):
        opening = asyncio.create_task(second.open())
        await asyncio.sleep(0)
        await asyncio.gather(second.close(), second.close(), second.wait_closed())
        with pytest.raises(HarnessClosed, match="while it was opening"):
            await opening
    async with second:
        assert (await (await second.root()).ask("hi")).text == "re: hi"


async def test_closing_cuts_short_an_extension_that_is_opening():
    gate, closed = Gate(), []

    class Slow(Extension):
        async def open(self, harness):
            await gate.wait()

        async def close(self):
            closed.append(self.name)

    harness = make_harness(extensions=[Slow("slow")])
    opening = asyncio.create_task(harness.open())
    await gate.reached.wait()
    await harness.close()
    assert closed == ["slow"]
    with pytest.raises(HarnessClosed, match="while it was opening"):
        await opening


@pytest.mark.parametrize(
    ("slip", "error", "remedy"),
    [
        (lambda: make_harness(extensions=[HistorySearch]), DefinitionError, r"Call it: HistorySearch\("),
        (lambda: Scripted("hello"), DefinitionError, "lambda request: 'hello'"),
        (lambda: OpenAIChat(base_url="127.0.0.1/v1"), InvalidInput, "a whole http://"),
    ],
)
def test_a_slip_in_setting_up_fails_at_once_with_its_remedy(slip, error, remedy):
    with pytest.raises(error, match=remedy):
        slip()
