import runpy
from pathlib import Path


async def test_one_watcher_lives_through_the_upgrade_and_reports_each_change_once(tmp_path, capsys):
    await runpy.run_path(Path(__file__).parents[2] / "examples" / "watcher.py")["main"](tmp_path)
    old, _, new, *reports = capsys.readouterr().out.splitlines()
    assert new == old.replace("'down'", "Seen(status='down', outages=2)") != old
    assert reports == [
        "Heads up: shop.example is up.",
        "Heads up: shop.example is down.",
        "Heads up: shop.example is up. Outages: 1.",
        "Heads up: shop.example is down. Outages: 2.",
    ]
