"""Schedules: cron and intervals, across restarts, deploys and clock changes."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from repertory.actors import DefinitionError, Extension, Schedule, task
from repertory.extensions.testing import FakeClock
from support.agents import make_harness

BERLIN = ZoneInfo("Europe/Berlin")


@task
async def note(ctx, what: str | None) -> None:
    ctx.deps.append(ctx.wake.value)
    if what == "fail":
        raise ConnectionError
    if what == "linger":
        await ctx.receive("never")


def scheduled(store, clock, rung, *schedules):
    return make_harness(store, clock=clock, deps=rung, extensions=[Extension("x", tasks=[note], schedules=schedules)])


async def let_pass(harness, clock, seconds):
    end = clock.now() + seconds
    while (due := await harness.run_until_idle()) is not None and due.timestamp() <= end:
        clock.advance(due.timestamp() - clock.now())
    clock.advance(end - clock.now())


@pytest.mark.parametrize(("day", "times"), [((10, 24), ["02:30"] * 3), ((3, 28), ["02:30", "03:00", "02:30"])])
async def test_a_cron_rings_once_on_the_night_that_clocks_change(day, times):
    clock, rung = FakeClock(datetime(2026, *day, tzinfo=BERLIN).timestamp()), []
    async with scheduled("memory:", clock, rung, Schedule("s", "30 2 * * *", note, zone="Europe/Berlin")) as harness:
        await let_pass(harness, clock, 3 * 86400)
    assert [f"{datetime.fromtimestamp(each, BERLIN):%H:%M}" for each in rung] == times


@pytest.mark.parametrize(("missed", "rounds"), [("once", [100, 200, 1100]), ("skip", [100, 1100])])
async def test_missed_rounds_follow_their_rule_and_a_failed_round_ends_nothing(store, missed, rounds):
    clock, rung = FakeClock(0), []
    for seconds, down in ((150, 0), (0, 900), (100, 0)):
        async with scheduled(store, clock, rung, Schedule("s", 100, note, "fail", missed=missed)) as harness:
            await let_pass(harness, clock, seconds)
        clock.advance(down)
    assert rung == rounds


@pytest.mark.parametrize(("overlap", "rounds"), [("skip", 1), ("allow", 3)])
async def test_overlapping_rounds_follow_their_rule(overlap, rounds):
    clock, rung = FakeClock(0), []
    async with scheduled("memory:", clock, rung, Schedule("s", 100, note, "linger", overlap=overlap)) as harness:
        await let_pass(harness, clock, 350)
    assert len(rung) == rounds


async def test_schedules_are_paused_rung_changed_and_removed(tmp_path):
    clock, rung, store = FakeClock(0), [], tmp_path / "s.db"
    async with scheduled(store, clock, rung, Schedule("a", 100, note), Schedule("b", 1000, note)) as harness:
        await harness.schedule("a").pause()
        first, again = [await harness.schedule("a").ring(request_id="r") for _ in range(2)]
        await let_pass(harness, clock, 250)
        assert (first, rung) == (again, [0])
    async with scheduled(store, clock, rung, Schedule("a", 30, note)) as harness:
        assert [(each.name, each.paused, each.due) async for each in harness.schedules()] == [("a", True, 280)]
        await harness.schedule("a").resume()
        await let_pass(harness, clock, 60)
        harness.install(Extension("later", schedules=[Schedule("c", 5, note)]))
        await let_pass(harness, clock, 5)
    assert rung == [0, 280, 310, 315]


@pytest.mark.parametrize(
    ("when", "zone", "words"),
    [("0 9 * *", "UTC", "no cron"), ("0 9 31 2 *", "UTC", "no cron"), ("0 9 * * *", "Berlin", "no time zone")],
)
def test_a_bad_expression_or_zone_is_refused_at_definition(when, zone, words):
    with pytest.raises(DefinitionError, match=words):
        Schedule("s", when, note, zone=zone)
