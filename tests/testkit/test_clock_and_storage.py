"""The fake clock and the store that fails on cue."""

import asyncio
import math

import pytest

from repertory.actors import Done, Sleep, task
from repertory.extensions.testing import FakeClock, FaultyStorage
from repertory.storage import SqliteStorage, StorageError, StorageRejected, opened
from support.agents import make_harness

DAY = 86400


async def test_the_clock_calls_back_what_is_due_in_order_and_on_the_loop():
    clock, rung = FakeClock(start=100), []
    cancel = {when: clock.call_at(when, lambda when=when: rung.append(when)) for when in (130, 120, 110, 150, 90)}
    clock.advance(30)
    cancel[120]()
    assert rung == []
    await asyncio.sleep(0)
    assert (rung, clock.now(), clock.next_deadline) == ([90, 110, 130], 130, 150)
    assert clock.jump()
    await asyncio.sleep(0)
    assert (rung[3:], clock.now(), clock.jump()) == ([150], 150, False)


@pytest.mark.parametrize("seconds", [-1, math.nan, math.inf])
def test_the_clock_never_goes_back_or_off_the_scale(seconds):
    with pytest.raises(ValueError, match="zero or more"):
        FakeClock().advance(seconds)


async def test_a_month_passes_while_the_harness_is_closed():
    @task
    async def remind(ctx):
        return Done(ctx.now()) if ctx.wake else Sleep(30 * DAY)

    clock = FakeClock()
    harness, start = make_harness(tasks=[remind], clock=clock), clock.now()
    async with harness:
        reminder = await (await harness.root()).start(remind)
        while (await reminder.info()).status != "sleeping":
            await asyncio.sleep(0)
    clock.advance(31 * DAY)
    async with harness:
        assert (await reminder.wait()).result == start + 31 * DAY


@pytest.mark.parametrize("back_end", ["memory", "sqlite"])
@pytest.mark.parametrize(
    ("fault", "raised", "stored", "dead"),
    [
        ("reject", StorageRejected, False, False),
        ("before", StorageError, False, True),
        ("ack_lost", StorageError, True, True),
        ("after", type(None), True, True),
    ],
)
async def test_each_fault(tmp_path, back_end, fault, raised, stored, dead):
    storage = FaultyStorage(SqliteStorage(tmp_path / "store.db") if back_end == "sqlite" else None)
    async with opened(storage):
        storage.fail(fault)
        outcomes = [await asyncio.gather(storage.commit({key: b"\x01"}), return_exceptions=True) for key in "ab"]
        reads = await asyncio.gather(storage.get(["a"]), storage.scan("a", "z", 1), return_exceptions=True)
        assert type(outcomes[0][0]) is raised
        assert [type(each) is StorageError for each in (*outcomes[1], *reads)] == [dead] * 3
    async with opened(storage):
        assert list(map(bool, await storage.get(["a", "b"]))) == [stored, not dead]


async def test_a_cue_picks_its_commits():
    async def passes(key):
        return await asyncio.gather(storage.commit({key: b"\x01"}), return_exceptions=True) == [None]

    async with opened(FaultyStorage()) as storage:
        storage.fail("reject", skip=1, times=2, when=lambda batch: "a" in batch)
        assert [await passes(key) for key in "baabaa"] == [True, True, False, True, False, True]
        storage.fail("reject", times=math.inf)
        assert not await passes("a")
        storage.heal()
        assert await passes("a")
        assert (storage.attempts, storage.commits) == (8, 5)
        with pytest.raises(ValueError, match="one of reject, before, after, ack_lost"):
            storage.fail("crash")


async def test_a_held_commit_of_a_writer_that_dies_is_never_stored():
    async with opened(FaultyStorage()) as storage:
        with storage.hold() as reached:
            commit = asyncio.create_task(storage.commit({"a": b"\x01"}))
            await reached.wait()
            assert await storage.get(["a"]) == [None]
            storage.kill()
        with pytest.raises(StorageError):
            await commit
        assert await storage.inner.get(["a"]) == [None]
