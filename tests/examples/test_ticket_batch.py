import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "ticket_batch.py"
ALL_SORTED = "billing: 25\nshipping: 50\ntechnical: 25\nurgent: 25\nModel responses: 100."
KILLED_AT_TICKET_60 = """
import asyncio, os, sys
import ticket_batch

async def dying(request, answer=ticket_batch.scripted):
    if request.messages[-1].text.startswith("Ticket 60:"):
        os.kill(os.getpid(), 9)
    return await answer(request)

ticket_batch.scripted = dying
asyncio.run(ticket_batch.main(sys.argv[1], 100, 10**6))
"""


async def test_it_carries_on_after_a_kill_and_counts_each_ticket_once(tmp_path, capsys):
    store = tmp_path / "tickets.db"
    killed = subprocess.run([sys.executable, "-Bc", KILLED_AT_TICKET_60, store], cwd=EXAMPLE.parent, check=False)
    assert killed.returncode == -signal.SIGKILL
    main = runpy.run_path(EXAMPLE)["main"]
    for _ in range(2):
        assert await main(store, 100, 10**6) == 0
        bar, result = capsys.readouterr().out.split("\n", 1)
        assert "100%" in bar
        assert result.startswith(ALL_SORTED)


async def test_it_stops_at_the_budget_and_sorts_the_rest_under_a_larger_one(tmp_path, capsys):
    main = runpy.run_path(EXAMPLE)["main"]
    assert await main(tmp_path / "tickets.db", 100, 3000) == 1
    counts = re.search(r"responses: (\d+).*\nNot sorted \(budget_exceeded\): (\d+)", capsys.readouterr().out)
    answered, left = map(int, counts.groups())
    assert (answered + left, answered < 50) == (100, True)
    assert await main(tmp_path / "tickets.db", 100, 10**6) == 0
    assert ALL_SORTED in capsys.readouterr().out
