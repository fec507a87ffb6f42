import runpy
from pathlib import Path


async def test_the_refund_runs_once_with_the_amount_given_after_the_restart(tmp_path, capsys):
    await runpy.run_path(Path(__file__).parents[2] / "examples" / "approval.py")["main"](tmp_path)
    before, after = capsys.readouterr().out.split("Restarting.\n")
    assert before == "Please approve: refund {'order': 'A-17', 'euros': 500}\n"
    assert sorted(after.splitlines()) == [
        "Agent: Refunded 50 euros.",
        "First click: accepted",
        "Refunding 50 euros for A-17.",
        "Second click: duplicate",
    ]
