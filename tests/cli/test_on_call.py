"""The commands for a night on call, on a bare store and through a server."""

import json
import re
import shutil
import time
from pathlib import Path

from repertory.extensions.testing import FakeClock
from support.night import ACME, SECRET, Printer, night_harness, ran, ship
from support.servers import serving


def objects(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


async def bad_night(harness):
    await ran(harness, "good", "crash", seats=12)
    chat = await ran(harness, "bad", "fail", **ACME)
    await (await chat.start(ship)).wait()
    await harness.actor(Printer, "hall").tell(Printer.print, "one")
    await harness.run_until_idle()


async def test_finding_explaining_and_retrying_through_a_server(repertory):
    async with serving(night_harness(clock=FakeClock(time.time()))) as served:
        url, harness = served.url, served.harness
        await bad_night(harness)
        assert "failed (model_error)" in (await repertory("ls", url)).stdout
        tree = (await repertory("tree", url)).stdout
        assert all(
            each in tree for each in ("run in bad  failed (model_error)", "ship in bad", "Printer.print of 'hall'")
        )
        [run] = objects(
            await repertory("runs", url, "--status", "failed", "--since", "1h", "-m", "tenant=acme", "--json")
        )
        [good] = objects(await repertory("runs", url, "-m", "seats:=12", "--json"))
        assert (run["reason"], run["usage"]["cost"], good["conversation_name"]) == ("model_error", 0.001, "good")
        timeline = (await repertory("timeline", url, good["id"])).stdout
        assert ("call crash()" in timeline, SECRET in timeline) == (True, True)
        step = objects(await repertory("timeline", url, good["id"], "--json"))[0]["steps"][-1]
        assert "result of crash\n  " in (await repertory("timeline", url, good["id"], "--request", step["id"])).stdout
        [letter] = objects(await repertory("dead-letters", url, "--actor", "Printer", "--json"))
        assert SECRET in (await repertory("traceback", url, letter["id"])).stdout
        assert "acme" in (await repertory("usage", url, "--by", "day,metadata.tenant")).stdout
        assert objects(await repertory("health", url, "--json", status=1))[0]["dead_letters"] == 1

        harness.deps.mended = True
        assert "1 run would be retried" in (await repertory("runs", url, "--retry", "--dry-run")).stdout
        assert "1 run retried" in (await repertory("runs", url, run["id"], "--retry")).stdout
        assert "skipped" in (await repertory("runs", url, run["id"], "--retry", status=1)).stdout
        await repertory("tasks", url, "--kind", "ship", "--retry")
        await repertory("dead-letters", url, "--resend", "--all")
        assert "paused" in (await repertory("schedules", url, "--pause", "daily", "--ring", "daily")).stdout
        await harness.run_until_idle()
        await repertory("health", url)
        assert (harness.deps.shipped, "hall  idle" in (await repertory("actors", url)).stdout) == ([None, None], True)


async def test_a_bare_store_is_read_while_in_use_and_changed_once_it_is_not(repertory):
    async with night_harness("night.db") as harness:
        await bad_night(harness)
        for command, expected in (("runs", "model_error"), ("tasks", "faulted"), ("dead-letters", "Printer.print")):
            assert expected in (await repertory(command, "night.db")).stdout
        assert "schedule daily" in (await repertory("tree", "night.db")).stdout
        assert "1 run would be retried" in (await repertory("runs", "night.db", "--retry", "--dry-run")).stdout
        assert "in use" in (await repertory("runs", "night.db", "--retry", "--all", status=2)).stderr
    for command in ("runs", "tasks"):
        assert "next opened" in (await repertory(command, "night.db", "--status", "failed", "--retry")).stdout
    harness.deps.mended = True
    async with harness:
        await harness.run_until_idle()
        assert ((await harness.health()).attention, harness.deps.shipped) == ([], [None])
        assert ((await anext(harness.runs())).status, await harness.actor(Printer, "hall").ask("printed")) == (
            "done",
            ["one"],
        )


async def test_what_is_unclear_is_refused(repertory):
    for arguments, message in (
        (["--status", "faulted"], 'reason="faulted"'),
        (["--since", "last night"], "such as 30m"),
        (["-m", "acme"], "tenant=acme"),
        (["--retry"], "--all"),
        (["--retry", "--abort", "--all"], "either --retry or --abort"),
        (["--abort", "--status", "live", "--limit", "1"], "no --limit"),
        (["--dry-run"], "Say what to do"),
        (["--retry", *["t0_11_12"] * 1001], "at most 1,000 ids"),
        (["--since", "8"], "such as 2h"),
        (["-m", "tenant=acme", "-m", "tenant=beta"], "two values"),
        (["--status", "blocked"], "server's URL"),
    ):
        assert message in (await repertory("runs", "night.db", *arguments, status=2)).stderr


async def test_the_failures_of_a_format_1_store_are_found(repertory, tmp_path):
    kept = Path(__file__).parents[1] / "formats/v1"
    rows = [json.loads(line) for line in (kept / "export.jsonl").read_text().splitlines()]
    tasks = [each["value"] for each in rows if each.get("key", "").startswith("task/")]
    chats = [each["value"] for each in rows if each.get("key", "").startswith("conversation/")]
    kept_ids = tuple(f"t{each['id'][1:]}_" for each in chats if not each.get("deleted"))
    ended = [each for each in tasks if each["status"] == "terminal" and each["id"].startswith(kept_ids)]
    runs = [each for each in ended if each["kind"] == "repertory.run"]
    expected = {
        each["id"] for each in runs if each["outcome"] in ("failed", "faulted") and each.get("result") != "reset"
    }
    shutil.copytree(kept, tmp_path / "old")
    found = objects(await repertory("runs", "old/store.sqlite", "--status", "failed", "--json"))
    assert {each["id"] for each in found} == expected != set()
    assert {each["started"] for each in found} == {None}
    assert f"failed ({found[0]['reason']})" in (await repertory("ls", "old/store.sqlite")).stdout
    for each in runs:
        await repertory("timeline", "old/store.sqlite", each["id"])
    [usage] = objects(await repertory("usage", "old/store.sqlite", "--json"))
    assert (usage["group"], usage["usage"]["turns"]) == (
        {"day": None},
        sum(it.get("usage", {}).get("turns", 0) for it in chats),
    )


async def test_each_command_leads_to_the_next_from_a_failed_round(repertory):
    async def follow(earlier):
        command = re.search(r"repertory ([^`\n]*)", earlier.stderr)[1]
        return await repertory(*command.replace("SOURCE", url).split())

    async with serving(night_harness(clock=FakeClock(time.time()))) as served:
        url, harness = served.url, served.harness
        failed = await (await harness.schedule("daily").ring()).wait()
        schedules = await repertory("schedules", url)
        assert re.search(rf":00 ({'|'.join(map(re.escape, time.tzname))}) +{failed.id}", schedules.stdout)
        for start in (schedules, await repertory("health", url, status=1)):
            assert SECRET in (await follow(await follow(start))).stdout

        assert "ask for its traceback" in (await repertory("timeline", url, failed.id, status=2)).stderr
        assert "among the tasks" in (await repertory("runs", url, failed.id, "--retry", status=1)).stdout
        assert "no task t0_2ab_2cd" in (await repertory("approve", url, "t0_2ab_2cd", status=2)).stderr
        assert "List the schedules" in (await repertory("schedules", url, "--ring", "dialy", status=2)).stderr

        harness.deps.mended = True
        await repertory("tasks", url, failed.id, "--retry")
        await harness.run_until_idle()
        assert [(await repertory(each, url)).stderr for each in ("health", "tasks", "schedules")] == [""] * 3

        harness.deps.mended = False
        await bad_night(harness)
        assert "The model is down." in (await follow(await repertory("runs", url))).stdout
        assert SECRET in (await follow(await repertory("dead-letters", url))).stdout
