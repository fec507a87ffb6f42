"""Finding work by status, reason, time and metadata."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from repertory.actors import Agent, InvalidInput, Usage
from repertory.extensions.testing import FakeClock
from repertory.storage import MemoryStorage, storage_for, verify
from support.night import ACME, BETA, Printer, linger, listed, night_harness, ran, ship
from support.watching import sleepers


async def test_runs_are_found_by_each_filter_and_come_newest_first(night):
    host, clock, began = night.host, night.clock, night.clock.now()
    for name, text, metadata in (("a", "fail", ACME), ("b", "hello", ACME), ("c", "fail", BETA)):
        await ran(host, name, text, **metadata)
        clock.advance(10)
    limited = await host.conversation("d", agent=Agent(max_turns=1))
    await (await limited.submit("crash", metadata=ACME)).wait()
    await (await host.conversation("e")).submit("pay")
    await sleepers(night.harness, "approval")

    assert await listed(host.runs()) == ["e", "d", "c", "b", "a"]
    assert await listed(host.runs(status="failed")) == ["d", "c", "a"]
    assert await listed(host.runs(status="failed", metadata=ACME)) == ["d", "a"]
    assert await listed(host.runs(reason="model_error")) == ["c", "a"]
    assert await listed(host.runs(reason="model_error", metadata=BETA)) == ["c"]
    assert await listed(host.runs(status="done")) == ["b"]
    assert await listed(host.runs(since=began + 10, until=datetime.fromtimestamp(began + 30, UTC))) == ["c", "b"]
    assert await listed(host.runs(conversation="a")) == ["a"]
    assert await listed(host.runs(status="live")) == await listed(host.runs(status="waiting")) == ["e"]
    assert await listed(host.runs(status="running")) == []
    everything = [each async for each in host.runs()]
    for number, run in enumerate(everything):
        assert [each async for each in host.runs(after=run)] == everything[number + 1 :]
    waiting, first = everything[0], everything[-1]
    assert (waiting.ended, waiting.detail) == (None, "tool pay: sleeping until signal approval")
    assert (first.status, first.reason, first.detail) == ("failed", "model_error", "The model is down.")
    assert (first.started, first.ended, first.usage, first.metadata["tenant"]) == (
        began,
        began,
        Usage(1, cost=0.001),
        "acme",
    )


async def test_an_age_counts_back_from_the_harnesss_clock():
    async with night_harness(clock=(clock := FakeClock())) as harness:
        await ran(harness, "old", "hello")
        clock.advance(7200)
        await ran(harness, "new", "hello")
        assert await listed(harness.runs(since=timedelta(hours=1))) == ["new"]
        assert await listed(harness.runs(until=timedelta(hours=1))) == ["old"]


async def test_pages_neither_repeat_nor_miss_runs_that_ended_in_one_millisecond(night):
    await asyncio.gather(*(ran(night.harness, f"chat-{n}", "fail" if n % 3 else "hello") for n in range(230)))
    names = await listed(night.host.runs())
    assert sorted(names) == sorted(f"chat-{n}" for n in range(230))
    assert len(await listed(night.host.runs(status="failed"))) == 153


async def test_a_run_with_more_metadata_than_is_indexed_is_still_found():
    async with night_harness() as harness:
        await ran(harness, "wide", "fail", **{f"key{n}": n for n in range(40)})
        assert await listed(harness.runs(metadata={"key39": 39})) == ["wide"]
        assert await listed(harness.runs(metadata={"key39": 0})) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda host: host.runs(status="faild"), "no status of runs. Use one of running"),
        (lambda host: host.tasks(status="faulted"), 'reason="faulted"'),
        (lambda host: host.runs(reason="timeout"), "no reason of runs"),
        (lambda host: host.runs(since="yesterday"), "since= is a datetime"),
        (lambda host: host.runs(since=float("nan")), "since= is a datetime"),
        (lambda host: host.runs(metadata="acme"), "Metadata is a dict"),
        (lambda host: host.runs(after="t0_11_12"), "its `cursor`"),
        (lambda host: host.actors(status="failed"), "no status of actors"),
    ],
)
def test_a_filter_that_means_nothing_is_refused(call, message):
    with pytest.raises(InvalidInput, match=message):
        call(night_harness())


async def test_tasks_actors_dead_letters_and_schedules(night):
    host, harness = night.host, night.harness
    chat = await harness.conversation("a", metadata=ACME)
    broken, parked = await chat.start(ship), await chat.start(linger, background=True)
    await broken.wait()
    await harness.actor(Printer, "hall").tell(Printer.print, "one", metadata=BETA)
    await harness.actor(Printer, "lab").tell(Printer.print, "two")
    await harness.run_until_idle()
    assert await listed(host.schedules(), "status") == ["active"]
    rung = await host.schedule("daily").ring()
    await rung.wait()

    failed = [(each.label, each.reason, each.conversation_id) async for each in host.tasks(status="failed")]
    assert sorted(failed, key=str) == [
        ("Printer.print of 'hall'", "faulted", None),
        ("Printer.print of 'lab'", "faulted", None),
        ("ship", "faulted", chat.id),
        ("ship", "faulted", None),
    ]
    assert await listed(host.tasks(ship, metadata=ACME), "id") == [broken.id]
    assert await listed(host.tasks(conversation=chat), "id") == [parked.id, broken.id]
    assert await listed(host.tasks(status="live"), "id") == [parked.id]
    hall, lab = [each async for each in host.actors(Printer, status="idle")]
    assert ([each async for each in host.actors(after=hall)], await listed(host.actors(status="busy"))) == ([lab], [])
    one, two = [each async for each in host.dead_letters(Printer, handler="print", reason="faulted")]
    assert (
        [each async for each in host.dead_letters(after=one)]
        == [two]
        == [it async for it in host.dead_letters(key="lab")]
    )
    assert await listed(host.dead_letters(metadata=BETA), "arguments") == [{"line": "one"}]
    assert await listed(host.dead_letters(since=night.clock.now() + 1)) == []
    assert await listed(host.schedules(status="failed"), "round_id") == [rung.id]
    await host.schedule("daily").pause()
    assert ((await host.schedule("daily").info()).status, await listed(host.schedules(status="failed"))) == (
        "paused",
        [],
    )


async def test_work_that_lacks_its_code_is_blocked(tmp_path):
    async with night_harness(tmp_path / "store.db") as harness:
        await (await harness.conversation("a")).submit("pay")
        [call] = await sleepers(harness, "approval")
    async with night_harness(tmp_path / "store.db", providers={}) as harness:
        await (await harness.conversation("b")).submit("hello")
        await harness.run_until_idle()
        [run] = [each async for each in harness.runs(status="blocked")]
        assert (run.conversation_name, "needs a provider named 'test'" in run.detail) == ("b", True)
        health = await harness.health()
        assert (health.blocked, health.approvals, health.attention) == (1, 1, ["blocked"])
        assert health.oldest_approval == call.sleep["details"]["approval_requested"]


@pytest.mark.parametrize("kind", ["sqlite", "jsonl", "postgres"])
async def test_deleting_and_pruning_leave_no_index_row_behind(kind, tmp_path, request):
    address = {"sqlite": f"{tmp_path}/db", "jsonl": f"jsonl:{tmp_path}"}.get(kind) or request.getfixturevalue(
        "postgres_url"
    )
    store = storage_for(address)
    async with night_harness(store, clock=(clock := FakeClock())) as harness:
        doomed = await ran(harness, "a", "fail", **ACME)
        await (await doomed.start(ship)).wait()
        await ran(harness, "b", "fail", **ACME)
        await doomed.delete()
        assert (await listed(harness.runs(metadata=ACME)), await verify(store)) == (["b"], [])
        clock.advance(1)
        await harness.prune(tasks=0)
        assert (await listed(harness.runs()), await store.scan("ended/", "ended0", 1), await verify(store)) == (
            [],
            [],
            [],
        )


class Counting(MemoryStorage):
    rows = 0

    async def get(self, keys):
        self.rows += len(keys)
        return await super().get(keys)

    async def scan(self, *args, **options):
        self.rows += len(found := await super().scan(*args, **options))
        return found


async def test_a_page_of_failures_reads_no_more_rows_in_a_larger_store():
    store, costs = Counting(), []
    async with night_harness(store, clock=(clock := FakeClock())) as harness:
        await asyncio.gather(*(ran(harness, f"bad-{n}", "fail", **ACME) for n in range(50)))
    for good, bad in ((10, 0), (1000, 200)):
        async with night_harness(store, clock=clock) as harness:
            clock.advance(1)
            await asyncio.gather(*(ran(harness, None, "hello", **ACME) for _ in range(good)))
            await asyncio.gather(*(ran(harness, None, "fail", **BETA) for _ in range(bad)))
        async with night_harness(store, clock=clock) as harness:
            await harness.run_until_idle()
            store.rows, runs = 0, harness.runs(status="failed", metadata=ACME)
            assert len([await anext(runs) for _ in range(20)]) == 20
            costs.append(store.rows)
    assert costs[0] == costs[1] < 150


async def test_listing_runs_reads_none_of_the_parked_tasks():
    store, costs = Counting(), []
    async with night_harness(store) as harness:
        await (await harness.conversation("asks")).submit("pay")
        await sleepers(harness, "approval")

    async def park(harness):
        await (await harness.conversation()).start(linger, background=True)

    for parked in (0, 300):
        async with night_harness(store) as harness:
            await asyncio.gather(*(park(harness) for _ in range(parked)))
            await harness.run_until_idle()
        async with night_harness(store) as harness:
            await harness.run_until_idle()
            store.rows = 0
            assert await listed(harness.runs()) == ["asks"]
            costs.append(store.rows)
    assert costs[0] == costs[1]


async def test_a_page_that_ends_on_a_run_which_has_just_ended_passes_over_nothing():
    async with night_harness(clock=(clock := FakeClock())) as harness:
        for name in "abcdefgh":
            clock.advance(1)
            await (await harness.conversation(name)).submit("pay")
        await sleepers(harness, "approval", 8)
        reading = aiter(harness.runs())
        page = [await anext(reading) for _ in range(4)]
        await (await harness.conversation("d")).abort()
        page.append(await anext(reading))
        assert [(each.conversation_name, each.status) for each in page[-2:]] == [("e", "waiting"), ("d", "aborted")]
        assert await listed(harness.runs(after=page[-1])) == ["c", "b", "a", "d"]
