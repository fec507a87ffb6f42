"""Every scenario's record equals its `expect`, on every persistent back end."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
FOLDERS = {"own": HERE / "cases", "recorded": HERE.parents[2] / "shared" / "scenarios"}


def play(*arguments):
    return subprocess.run([sys.executable, HERE / "run.py", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("back_end", ["sqlite", "jsonl", "postgres"])
@pytest.mark.parametrize("folder", FOLDERS)
def test_records_are_as_expected(request, tmp_path, folder, back_end):
    if not FOLDERS[folder].is_dir():
        pytest.skip("The scenarios recorded from pi-durable are not beside this checkout")
    scenarios = {file.name: json.loads(file.read_text()) for file in sorted(FOLDERS[folder].glob("*.json"))}
    expected = {name: scenario.pop("expect") for name, scenario in scenarios.items()}
    for name, scenario in scenarios.items():
        (tmp_path / name).write_text(json.dumps(scenario))
    stores = [back_end]
    if back_end == "postgres":
        stores = [request.getfixturevalue("postgres_server").new_database() for _ in scenarios]

    played = play(*(tmp_path / name for name in scenarios), *(f"--store={store}" for store in stores))

    assert played.returncode == 0, played.stderr
    for name, line in zip(scenarios, played.stdout.splitlines(), strict=True):
        assert json.loads(line) == expected[name], name


def test_a_step_outside_the_language_is_named(tmp_path):
    (tmp_path / "odd.json").write_text('{"steps": [["crash"], ["dance"]]}')
    played = play(tmp_path / "odd.json")
    assert (played.returncode, played.stdout) == (1, "")
    assert "Step 2: the scenario language has no 'dance'" in played.stderr
