"""One damaged row stops only the actor or the schedule that it belongs to."""

import pytest
from simulation.hardships import DamagedStore

from repertory.actors import Actor, Extension, Schedule, handler, task
from repertory.extensions.testing import FakeClock
from repertory.storage import StorageCorrupt
from support.agents import make_harness


class Counter(Actor[list[int]]):
    @handler
    async def add(self, number: int) -> int:
        self.state.append(1 // number)
        return len(self.state)

    @handler
    async def doze(self) -> None:
        await self.ctx.sleep(50)


@task
async def note(ctx, name: str) -> None:
    ctx.deps.append(name)


async def opened_on(store, clock, rung):
    schedules = [Schedule(name, 100, note, name) for name in "ab"]
    extension = Extension("x", tasks=[note], actors=[Counter], schedules=schedules)
    await (harness := make_harness(store, clock=clock, deps=rung, extensions=[extension])).open()
    return harness


async def a_round(harness, clock):
    clock.advance(100)
    await harness.run_until_idle()


async def rows_of_two_actors_and_two_schedules():
    store, clock = DamagedStore(), FakeClock(0)
    harness = await opened_on(store, clock, [])
    for key in "ab":
        await harness.actor(Counter, key).ask(Counter.add, 1)
        await harness.actor(Counter, key).tell(Counter.add, 0)
    await a_round(harness, clock)
    await harness.close()
    return dict(store._rows)


async def store_with(rows):
    await (store := DamagedStore()).open()
    await store.commit(rows)
    await store.close()
    return store


async def test_whichever_row_is_damaged_the_other_actors_and_schedules_go_on():
    rows = await rows_of_two_actors_and_two_schedules()
    assert {"actor", "conversation", "dead", "memo", "task", "timer"} <= {key.partition("/")[0] for key in rows}
    for key in rows:
        store, clock, rung = await store_with(rows), FakeClock(100), []
        store.damaged = key
        harness = await opened_on(store, clock, rung)
        try:
            for listing in (harness.actors, harness.dead_letters, harness.schedules):
                assert [each async for each in listing()], key
            assert await harness.actor(Counter, "new").ask(Counter.add, 1) == 1
            await a_round(harness, clock)
            assert sorted(rung) in (["a"], ["b"], ["a", "b"]), key
        finally:
            await harness.close()


async def test_in_a_copy_without_one_of_its_rows_a_schedule_rings_once():
    rows = await rows_of_two_actors_and_two_schedules()
    [name] = [key for key in rows if key.endswith("schedule/a")]
    [own_task] = [key for key in rows if key.startswith("task/") and key[5:].encode() in rows[name]]
    for lost in (name, own_task):
        clock, rung = FakeClock(100), []
        harness = await opened_on(await store_with(rows | {lost: None}), clock, rung)
        for _ in range(2):
            await a_round(harness, clock)
        await harness.close()
        assert sorted(rung) == ["a", "a", "b", "b"]


async def test_a_message_behind_a_damaged_one_is_told_so():
    store, clock = DamagedStore(), FakeClock(0)
    harness = await opened_on(store, clock, [])
    await harness.actor(Counter, "a").tell(Counter.doze)
    await harness.run_until_idle()
    store.damaged = f"task/{(await anext(harness.actors())).task_id}"
    await harness.close()
    async with harness:
        await a_round(harness, clock)
        with pytest.raises(StorageCorrupt):
            await harness.actor(Counter, "a").ask(Counter.add, 1)
        assert await harness.actor(Counter, "b").ask(Counter.add, 1) == 1
