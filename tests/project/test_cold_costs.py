"""What work costs after a restart, counted at one size and at ten times that."""

import asyncio
import cProfile
import pstats
from collections import Counter

import pytest

from repertory.actors import Actor, Call, Extension, Sleep, handler, task, tool
from repertory.extensions import Approvals, Subagents
from repertory.extensions.testing import FaultyStorage
from support.agents import make_harness
from support.conversations import in_skipped_time

FEW = 12


class CountingStorage(FaultyStorage):
    """Each read lets the loop run, as a server's does."""

    def __init__(self):
        super().__init__(delay=lambda: asyncio.sleep(0))
        self.cost = Counter()

    async def get(self, keys):
        bodies = await super().get(keys)
        self.cost.update(loads=1, bytes=sum(map(len, filter(None, bodies))))
        return bodies

    async def scan(self, *args, **options):
        rows = await super().scan(*args, **options)
        self.cost.update(loads=1, bytes=sum(len(body) for _, body in rows))
        return rows

    async def commit(self, batch):
        await super().commit(batch)
        self.cost.update(written=sum(map(len, filter(None, batch.values()))))


@tool
async def pay() -> str:
    return "paid"


@task
async def await_desk(ctx):
    return None if ctx.wake else Sleep(submission=await ctx.submit("desk", "pay"))


@task
async def batch(ctx, size: int):
    for number in range(size):
        worker = await ctx.conversation(key=str(number))
        for _ in range(2):
            await ctx.submit(worker, "pay")
    return Sleep(signal="never")


class Queue(Actor[list[int]]):
    @handler
    async def hold(self) -> None:
        await self.ctx.receive("go")

    @handler
    async def pass_by(self) -> None: ...


@task
async def count_signals(ctx, size: int):
    await ctx.receive("go")
    return sum([len(await ctx.receive("item")) for _ in range(size)])


@task
async def parent(ctx, items: list[str]):
    await ctx.receive("go")
    for child in [await ctx.start(count_signals, 0) for _ in items]:
        await child.abort()


def model(request):
    last = request.messages[-1]
    if last.role == "user" and last.text.isdigit():
        return Call("delegate", {"job": str(int(last.text) - 1) if last.text != "1" else "pay"})
    return Call("pay") if last.text == "pay" else "ok"


async def settle():
    await asyncio.sleep(1)  # Time passes only once all work is parked.


async def cost_of(scenario, size):
    """A scenario sets the store up, and returns the work to count."""
    storage = CountingStorage()
    more = Extension("more", actors=[Queue], tasks=[count_signals, parent])
    extensions = [Approvals([pay]), Subagents(max_depth=1000), more]
    async with make_harness(storage, model, tools=[pay], tasks=[await_desk, batch], extensions=extensions) as harness:
        work = await scenario(harness, await harness.conversation("desk"), size)
        await settle()
        await harness.close()
        await harness.open()
        await settle()
        storage.cost.clear()
        with cProfile.Profile() as profile:
            await work()
        return {**storage.cost, "calls": pstats.Stats(profile).total_calls}


async def broadcast(harness, desk, size):
    chats, runs = [await harness.conversation() for _ in range(size)], []

    async def work():
        await harness.commit(lambda tx: [runs.append(1), *(tx.append("Noon.", conversation=each) for each in chats)])
        assert len(runs) == 2
        assert [each.text async for each in chats[-1].entries()] == ["Noon."]

    return work


async def abort_of_awaited_inputs(harness, desk, size):
    await (await harness.root()).commit(lambda tx: [tx.start(await_desk) for _ in range(size)])
    return desk.abort


async def abort_of_busy_subagents(harness, desk, size):
    await desk.start(batch, size)
    return desk.abort


async def placing_of_queued_writes(harness, desk, size):
    sent = await desk.submit("pay")
    for number in range(size):
        await desk.write(f"message {number}", kind="user")

    async def work():
        await Approvals.allow(harness, (await Approvals.pending(harness))[0])
        await sent.wait()

    return work


async def notes_beside_queued_writes(harness, desk, size):
    await desk.submit("pay")

    async def work():
        for _ in range(size):
            await desk.write("a message", kind="user")
            assert (await (await desk.write("a note")).info()).status == "done"

    return work


async def deletion_of_a_chain_of_subagents(harness, desk, size):
    await desk.submit(str(size // 2))
    return desk.delete


async def reading_of_a_chain_of_forks(harness, desk, size):
    for _ in range(size):
        await desk.write("a note")
        desk = await desk.fork()
    return desk.view


async def paging_of_search_results(harness, desk, size):
    await desk.commit(lambda tx: [tx.append("rain") for _ in range(10 * size)])

    async def work():
        before, found = None, 0
        while page := await first(100, desk.search("rain", before=before)):
            before, found = page[-1], found + len(page)
        assert found == 10 * size

    return work


async def draining_of_a_mailbox(harness, desk, size):
    queue = harness.actor(Queue, "one")
    await queue.tell(Queue.hold)
    for _ in range(size):
        await queue.tell(Queue.pass_by)

    async def work():
        await harness.signal((await anext(harness.actors())).task_id, "go")
        await queue.ask(Queue.pass_by)

    return work


async def early_signals(harness, desk, size):
    counting = await desk.start(count_signals, size)

    async def work():
        for _ in range(size):
            await harness.signal(counting.id, "item", "x" * 1000)
        await harness.signal(counting.id, "go")
        assert (await counting.wait()).result == 1000 * size

    return work


async def children_of_a_parent_with_a_large_input(harness, desk, size):
    started = await desk.start(parent, ["x" * 1000] * size)

    async def work():
        await harness.signal(started.id, "go")
        assert (await started.wait()).outcome == "completed"

    return work


async def first(count, items):
    return [item for _ in range(count) if (item := await anext(items, None))]


@pytest.mark.parametrize(
    "scenario",
    [
        broadcast,
        abort_of_awaited_inputs,
        abort_of_busy_subagents,
        placing_of_queued_writes,
        notes_beside_queued_writes,
        deletion_of_a_chain_of_subagents,
        reading_of_a_chain_of_forks,
        paging_of_search_results,
        draining_of_a_mailbox,
        early_signals,
        children_of_a_parent_with_a_large_input,
    ],
)
@in_skipped_time
async def test_ten_times_the_work_costs_about_ten_times_as_much(scenario):
    few, many = await cost_of(scenario, FEW), await cost_of(scenario, 10 * FEW)
    assert {"loads", "bytes", "calls"} <= set(many)
    assert all(many[each] <= 12 * few[each] for each in many), (few, many)


@in_skipped_time
async def test_the_approvals_of_one_tree_cost_the_same_among_any_number():
    async def listing(harness, desk, size):
        await desk.submit("2")
        for _ in range(size):
            await (await harness.conversation()).submit("pay")

        async def work():
            assert len(await Approvals.pending(harness, desk)) == 1

        return work

    few, many = await cost_of(listing, FEW), await cost_of(listing, 10 * FEW)
    assert (many["loads"], many["bytes"]) == (few["loads"], few["bytes"])


async def test_on_postgresql_the_loop_goes_on_while_a_cold_change_waits_where_it_stands(postgres_url):
    async with make_harness(postgres_url) as harness:
        chats = [await harness.conversation() for _ in range(FEW)]
    turns, read_in = [0], []

    def change(tx):
        read_in.clear()
        for chat in chats:
            tx.append("Noon.", conversation=chat)
            read_in.append(turns[0])

    async with harness:
        committing = asyncio.ensure_future(harness.commit(change))
        while not committing.done():
            turns[0] += 1
            await asyncio.sleep(0)
        assert [[each.text async for each in chat.entries()] for chat in chats] == [["Noon."]] * FEW
    assert read_in[0] < read_in[-1]


@in_skipped_time
async def test_pages_add_up_to_the_whole_listing():
    async with make_harness(reply=model, tools=[pay], tasks=[batch], extensions=[Approvals([pay])]) as harness:
        chats = [await harness.conversation() for _ in range(2)]
        for chat in chats:
            await chat.start(batch, 3)
        await settle()
        for below in (None, chats[1]):
            pages = [await harness.inspect(below, limit=2)]
            while pages[-1].next:
                pages.append(await harness.inspect(below, limit=2, after=pages[-1].next))
            whole = await harness.inspect(below)
            assert (sum(map(len, pages)), whole.of(node for page in pages for node in page)) == (len(whole), whole)
            ids = sorted(each.id for each in await Approvals.pending(harness, below))
            assert [each.id async for each in Approvals.each_pending(harness, below, after=ids[0])] == ids[1:] != []


@in_skipped_time
async def test_a_burst_of_long_requests_is_spread_over_turns_of_the_loop():
    turn, asked_in = 0, Counter()

    async def count_turns():
        nonlocal turn
        while asked_in.total() < 40:
            turn += 1
            await asyncio.sleep(0)

    async def reply(request):
        asked_in[turn] += 1
        return "ok"

    async with make_harness(reply=reply) as harness:
        chats = [await harness.conversation() for _ in range(40)]
        for chat in chats:
            await chat.write("word " * 60_000, kind="user")
        await asyncio.gather(
            count_turns(), harness.commit(lambda tx: [tx.submit("Go.", conversation=each) for each in chats])
        )
    assert max(asked_in.values()) <= 2
