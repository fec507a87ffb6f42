"""One damaged row stops only the work that needs it. The simulation tries many more rows."""

import asyncio

import pytest
from simulation.hardships import DamagedStore

from repertory.actors import Image, Sleep, task, tool
from repertory.extensions import Approvals
from repertory.storage import StorageCorrupt
from support.agents import Gate, calls_named_tools, make_harness
from support.conversations import in_skipped_time
from support.internals import Sweeper


@tool
async def pay() -> str:
    return "paid"


@task
async def errand(ctx):
    return ctx.wake.value.text if ctx.wake else Sleep(submission=await ctx.submit("desk", "pay"))


@task
async def brief(ctx):
    await ctx.memo("note", 1)


def harness_on(store, reports, **options):
    guard = Approvals([pay])
    return make_harness(
        store, tools=[pay], tasks=[errand, brief], extensions=[guard], on_report=reports.append, **options
    )


@in_skipped_time
async def test_listings_and_a_shared_desk_go_on_without_a_damaged_task_and_report_it_once():
    store, reports = DamagedStore(), []
    async with harness_on(store, reports) as harness:
        await harness.conversation("desk")
        lost, sound = [await (await harness.conversation()).start(errand) for _ in range(2)]
        await asyncio.sleep(1)
    store.damaged = f"task/{lost.id}"
    async with harness:
        assert {lost.id, sound.id} & {each.task.id for each in await harness.inspect()} == {sound.id}
        for _ in range(2):
            await Approvals.allow(harness, *await Approvals.pending(harness))
            await asyncio.sleep(1)
        assert (await sound.wait()).result == "got: paid"
        with pytest.raises(StorageCorrupt):
            await lost.info()
    assert [(each.kind, each.error.key) for each in reports] == [("damaged", store.damaged)]


@pytest.mark.parametrize("row", ["conversation/{chat}", "task/{task}", "memo/{task}/"])
@in_skipped_time
async def test_pruning_takes_all_that_a_damaged_row_does_not_belong_to(row):
    store, reports = DamagedStore(), []
    async with harness_on(store, reports) as harness:
        tasks = [await (await harness.conversation()).start(brief) for _ in range(3)]
        await asyncio.sleep(1)
    prefix = row.format(chat=tasks[1].conversation_id, task=tasks[1].id)
    store.damaged = next(iter(store._rows.irange(prefix)))
    async with harness:
        assert len([each async for each in harness.conversations()]) == (2 if "chat" in row else 3)
        assert (await harness.prune(tasks=0)).tasks == (3 if "chat" in row else 2)
    assert [each.error.key for each in reports] == [store.damaged]


@in_skipped_time
async def test_a_run_that_damage_has_stopped_holds_neither_its_place_nor_the_closing():
    store, gate = DamagedStore(), Gate()

    async def reply(request):
        if request.messages[-1].text == "slow":
            await gate.wait()
        return calls_named_tools(request)

    async with harness_on(store, [], reply=reply, max_active_runs=1, cache_bytes=0) as harness:
        victim, other = await harness.conversation(), await harness.conversation()
        sent = await victim.submit("slow")
        await gate.reached.wait()
        waiting = await other.submit("hello")
        store.damaged = f"submission/{sent.id}"
        gate.open()
        assert (await waiting.wait()).text == "re: hello"


@in_skipped_time
async def test_with_its_counters_damaged_a_store_goes_on_with_higher_ones():
    store, reports = DamagedStore(), []
    async with harness_on(store, reports) as harness:
        chat = await harness.root()
        await chat.ask("one")
    store.damaged = "clock"
    async with harness:
        await chat.ask("two")
        entries = [each async for each in chat.entries()]
    assert [each.text for each in entries] == ["one", "re: one", "two", "re: two"]
    assert [each.seq for each in entries] == sorted({each.seq for each in entries})
    assert [each.error.key for each in reports] == ["clock"]


@in_skipped_time
async def test_a_change_that_catches_everything_still_fails_on_a_damaged_row_and_stores_nothing():
    store = DamagedStore()
    async with harness_on(store, []) as harness:
        victim, other = await harness.conversation(), await harness.conversation()
    store.damaged = f"conversation/{victim.id}"

    def careless(tx):
        for chat in (other, victim):
            try:  # noqa: SIM105
                tx.append("news", conversation=chat)
            except BaseException:
                pass

    async with harness:
        with pytest.raises(StorageCorrupt):
            await harness.commit(careless)
        assert [each async for each in other.entries()] == []


@pytest.mark.parametrize("row", ["sweep/{chat}", "conversation/{chat}", "reclaim"])
@in_skipped_time
async def test_damage_in_one_deletion_keeps_no_other_from_erasing_its_text(row, monkeypatch):
    store, reports = DamagedStore(), []
    async with harness_on(store, reports) as harness:
        other, victim = await harness.conversation(), await harness.conversation()
        await other.write("a secret")
        with monkeypatch.context() as patch:  # As if the process died before the sweep.
            patch.setattr(Sweeper, "_pass", lambda *_: asyncio.sleep(0))
            await victim.delete(erase=True)
    store.damaged = row.format(chat=victim.id)
    async with harness:
        await other.delete()
        await harness.prune(tasks=0)
    assert not any(b"a secret" in body for body in store._rows.values())
    stuck = [f"sweep/{victim.id}"] if row.startswith("conversation") else []
    assert list(store._rows.irange("sweep/", "sweep0")) == stuck
    assert [each.error.key for each in reports] == [row.format(chat=victim.id)]


@in_skipped_time
async def test_a_deletion_that_damage_keeps_from_erasing_says_so():
    store = DamagedStore()
    async with harness_on(store, []) as harness:
        await (chat := await harness.conversation()).write("a secret")
        fork = await chat.fork()
    store.damaged = f"conversation/{fork.id}"
    async with harness:
        with pytest.raises(StorageCorrupt, match=fork.id):
            await chat.delete()


@pytest.mark.parametrize("family", ["blob/", "holders/"])
async def test_a_damaged_copy_of_an_image_fails_nobody_who_brings_the_same(family):
    store, image = DamagedStore(), Image(bytes(20_000))
    async with harness_on(store, []) as harness:
        first, second = await harness.conversation(), await harness.conversation()
        await first.ask(["mine", image])
    store.damaged = next(iter(store._rows.irange(family)))
    async with harness:
        assert (await second.ask(["mine too", image])).text == "re: mine too"
        await second.delete()
        assert await first.attachments(await anext(first.entries())) == [image]
