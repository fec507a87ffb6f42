import ast
import runpy
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

from repertory.extensions.testing import FakeClock

EXAMPLE = Path(__file__).parents[2] / "examples" / "ops_agent.py"
FINDINGS = "acme: complaint 1: 12% of requests fail; the database of acme times out; release 41 went out at 21:50."


async def test_each_complaint_reaches_one_digest_through_outages_a_restart_and_a_change_of_the_clocks(tmp_path, capsys):
    await runpy.run_path(EXAMPLE)["main"](tmp_path)
    before, after = capsys.readouterr().out.split("Restarting, while a subagent waits for its restart.\n")
    assert [each.split()[0] for each in before.splitlines()] == ["[retried]"] * 2 + ["[failed]"] * 2 + ["[restarted]"]
    assert after.splitlines() == [
        "Digest of Saturday, 09:00",
        f"  {FINDINGS}",
        "  globex: complaint 1: 0% of requests fail.",
        "  globex: complaint 2: 0% of requests fail.",
        "Digest of Sunday, 09:00",
        "  All was quiet.",
        "History(complaints=1, incidents=1)",
    ]


async def test_an_outage_that_outlasts_the_retries_loses_no_complaint(tmp_path):
    ops = runpy.run_path(EXAMPLE)
    services = ops["Services"](outages=6)
    clock = FakeClock(datetime(2027, 1, 4, 7, tzinfo=ZoneInfo(ops["ZONE"])).timestamp())
    async with ops["ops_agent"](tmp_path / "ops.db", services, clock) as harness:
        await ops["complain"](harness, "acme", "Checkout is slow.", "ticket-1")
        await clock.elapse(harness, timedelta(hours=1))
        (letter,) = [each async for each in harness.dead_letters()]
        await harness.resend(letter)
        await clock.elapse(harness, timedelta(hours=1))
    assert list(services.posted.values()) == [f"Digest of Monday, 09:00\n  {FINDINGS}"]


def test_it_has_no_loop():
    assert not [
        each
        for each in ast.walk(ast.parse(EXAMPLE.read_text()))
        if isinstance(each, ast.While | ast.For | ast.AsyncFor)
    ]
