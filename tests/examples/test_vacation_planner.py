import re
import runpy
import subprocess
import sys
from pathlib import Path

from support.fake_models import FakeModels, Reply

EXAMPLE = Path(__file__).parents[2] / "examples/vacation_planner.py"


def test_the_trip_is_planned_in_spite_of_the_kill(tmp_path):
    printed = subprocess.check_output([sys.executable, EXAMPLE], cwd=tmp_path, text=True)
    before, after = printed.split("It ended with status -9.")
    assert "tool search" in before
    assert "Sunday: sunny" in before
    searches = [line for line in printed.splitlines() if re.match(r" +c\w+ +search ", line)]
    assert len(searches) == len(set(searches)) == 8
    assert "Hotel Ribeira, €120" in after
    assert printed.count("Plan a long weekend") == printed.count("book_hotel: allowed") == 1
    summarized = after.split(" compaction ")[1]
    assert "assistant         Saturday: Tile museum" in summarized
    assert printed.endswith("Sunday: Riverside walk to Belém\nBooked: Hotel Ribeira, 2 nights\n")
    assert not list(tmp_path.iterdir())


async def test_the_planner_works_through_an_http_provider():
    example = runpy.run_path(EXAMPLE)
    replies = [
        Reply(calls=[("delegate", {"job": "The weather."})]),
        Reply(calls=[("search", {"topic": "weather"})]),
        Reply("Mostly sunny."),
        Reply(calls=[("save_plan", {"title": "Lisbon", "days": ["Friday: walk"]})]),
    ]
    async with FakeModels(*replies) as models, example["planner"]("memory:", "local/m", f"{models.url}/v1") as harness:
        chat = await harness.root()
        await chat.ask("Plan it.")
        assert (await chat.document(example["PLAN"])).days == ["Friday: walk"]
    assert [each["function"]["name"] for each in models.requests[1].body["tools"]] == ["search"]
    assert models.refusals == []
