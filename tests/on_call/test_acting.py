"""Retrying, resending and aborting: one or all, with a dry run, and once."""

import asyncio
import contextlib
import itertools

import pytest

from repertory.actors import Extension, HandlerFailed, HarnessPoisoned, task
from repertory.extensions.testing import FaultyStorage
from repertory.storage import MemoryStorage, verify
from support.agents import transcript
from support.night import ACME, BETA, Printer, linger, listed, night_harness, ran, ship
from support.watching import sleepers


async def test_failed_runs_are_retried_once_however_often_that_is_asked(night):
    host = night.host
    mine, other = await ran(host, "a", "fail", **ACME), await ran(host, "b", "fail", **BETA)
    await ran(host, "c", "fail", **ACME)
    await ran(host, "c", "never mind")
    moved_on, failed = await listed(selection := host.runs(status="failed", metadata=ACME), "id")
    night.world.mended = True

    dry = await selection.retry(dry_run=True)
    assert (dry.changed, list(dry.skipped), dry.dry_run) == ([failed], [moved_on], True)
    assert await listed(host.runs(conversation=mine), "retryable") == [True]
    first, second = await asyncio.gather(selection.retry(), selection.retry())
    await mine.idle()
    assert ([*first.changed, *second.changed], (await host.retry(failed)).changed) == ([failed], [])
    assert [each[1] for each in await transcript(mine)] == ["fail", "The model is down.", "re: fail"]
    assert await listed(host.runs(conversation=other), "status") == ["failed"]


async def test_a_request_id_holds_even_if_the_retry_fails_too(night):
    chat = await ran(night.host, "a", "fail")
    handle = await (await night.harness.conversation("a")).start(ship)
    await handle.wait()
    for expected in (1, 0):
        for selection in (night.host.runs(), night.host.tasks()):
            assert len((await selection.retry(request_id="incident-7")).changed) == expected
        await chat.idle()
    assert await listed(night.host.runs(), "status") == ["failed", "failed"]


async def test_a_retry_leaves_alone_what_nobody_waits_for_any_more():
    async with night_harness() as harness:
        await (await ran(harness, "reset", "fail")).reset()
        rewound = await ran(harness, "rewound", "fail")
        await rewound.rewind(await anext(rewound.entries()))
        await (stopped := await harness.conversation("stopped")).submit("pay")
        await sleepers(harness, "approval")
        await stopped.abort()
        with pytest.raises(HandlerFailed):
            await harness.actor(Printer, "hall").ask(Printer.print, "one")
        assert (await harness.runs().retry()).changed == (await harness.tasks().retry()).changed == []
        assert len((await harness.runs(status="aborted").retry(dry_run=True)).changed) == 1


async def test_a_task_goes_on_with_the_child_that_made_it_fault():
    @task
    async def order(ctx) -> str:
        return (await (await ctx.start(ship, "jam")).wait()).parse(str)

    async with night_harness(extensions=[Extension("orders", tasks=[order])]) as harness:
        handle = await (await harness.root()).start(order)
        assert ((await handle.wait()).outcome, (await harness.health()).failed_tasks) == ("faulted", 1)
        harness.deps.mended = True
        assert len((await harness.tasks(reason="faulted").retry()).changed) == 2
        assert ((await handle.wait()).result, harness.deps.shipped) == ("jam", ["jam"])
        assert (await listed(harness.tasks(), "status"), (await harness.health()).attention) == (["done", "done"], [])


async def test_a_dry_run_of_an_abort_names_the_children_that_go_with_their_owner():
    @task
    async def family(ctx) -> None:
        await (await ctx.start(linger)).wait()

    async with night_harness(extensions=[Extension("families", tasks=[family])]) as harness:
        await (await harness.root()).start(family)
        await harness.run_until_idle()
        dry, real = await harness.tasks().abort(dry_run=True), await harness.tasks().abort()
        assert (real.changed, real.skipped, len(real.changed)) == (dry.changed, dry.skipped, 2)


async def test_dead_letters_are_resent_in_their_order_or_dropped(night):
    host, printer = night.host, night.harness.actor(Printer, "hall")
    for line in "abcd":
        await printer.tell(Printer.print, line)
    await night.harness.run_until_idle()
    ids, night.world.mended = await listed(host.dead_letters(), "id"), True
    assert (await host.drop(ids[1])).changed == [ids[1]]
    assert (await host.dead_letters().resend(dry_run=True)).changed == (kept := [ids[0], *ids[2:]])
    assert (await host.health()).dead_letters == 3
    assert (await host.dead_letters().resend()).changed == kept
    assert list((await host.resend(ids[0])).skipped) == [ids[0]]
    assert await printer.ask(Printer.printed) == ["a", "c", "d"]


async def test_all_that_match_are_aborted(night):
    host = night.host
    chats = [await host.conversation(name, metadata=tags) for name, tags in (("a", ACME), ("b", BETA))]
    submissions = [await each.submit("pay") for each in chats]
    parked = await (await night.harness.conversation("b")).start(linger, background=True)
    await sleepers(night.harness, "approval", 2)
    assert len((await host.runs().abort(dry_run=True)).changed) == 2
    assert len((await host.runs(metadata=ACME).abort()).changed) == 1
    assert (await submissions[0].wait()).reason == "aborted"
    assert (await host.runs(metadata=ACME).abort()).changed == []
    assert (await host.tasks().abort()).changed == [parked.id]
    assert (await parked.wait()).outcome == "aborted"
    assert (await listed(host.runs(status="live")), await listed(host.schedules(), "status")) == (["b"], ["active"])


async def test_health_counts_failed_and_stalled_work_until_it_is_mended(night):
    chat = await night.host.conversation("a")
    await chat.submit("pay")
    await chat.submit("fail")
    queued = await chat.submit("and then")
    [call] = await sleepers(night.harness, "approval")
    await night.harness.signal(call, "approval")
    await night.harness.run_until_idle()
    assert (await night.host.health()).attention == ["failed_runs", "stalled"]
    night.world.mended = True
    await night.host.runs().retry()
    assert ((await queued.wait()).text, (await night.host.health()).attention) == ("re: and then", [])


async def test_a_retry_and_its_usage_count_once_whichever_commit_a_crash_hits():
    for lost in (1, 2):  # The retry's, and the answer's.
        store = FaultyStorage(MemoryStorage())
        async with (harness := night_harness(store)):
            await ran(harness, "a", "fail")
            harness.deps.mended, commits = True, itertools.count(1)
            store.fail("ack_lost", when=lambda batch: next(commits) == lost)  # noqa: B023
            with contextlib.suppress(HarnessPoisoned):
                await harness.runs().retry(request_id="once")
                await (await harness.conversation("a")).idle()
        async with harness:
            await harness.runs().retry(request_id="once")
            await harness.run_until_idle()
            [total] = await harness.usage()
            assert (await listed(harness.runs(), "status"), total.runs, total.usage.turns) == (["done", "failed"], 2, 1)
            assert await verify(store) == []
