import asyncio
import runpy
import subprocess
import sys
from pathlib import Path

from repertory.actors import Harness
from support.fake_models import FakeModels

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_coding_agent_mends_its_script(tmp_path):
    printed = subprocess.check_output([sys.executable, EXAMPLES / "coding_agent.py"], cwd=tmp_path, text=True)
    assert "[Exit status 127.]" in printed
    assert "-ehco Hello\n+echo Hello\n" in printed
    assert printed.endswith("The script works now, and prints: Hello\n")
    assert not list(tmp_path.iterdir())


async def test_the_coding_agent_keeps_its_store_outside_the_project(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    async with FakeModels() as server:

        async def run(*options):
            command = [
                sys.executable,
                EXAMPLES / "coding_agent.py",
                "--model",
                "local/m",
                "--base-url",
                f"{server.url}/v1",
            ]
            return await asyncio.to_thread(
                subprocess.run, [*command, *options], cwd=project, input="Hello\n", text=True, capture_output=True
            )

        assert [(await run()).returncode for _ in range(2)] == [0, 0]
        assert [each["role"] for each in server.last["messages"]] == ["system", "user", "assistant", "user"]
        assert "Pass a --store outside" in (await run("--store", "agents.db")).stderr
        assert "Pass a --store outside" in (await run("--directory", tmp_path)).stderr
    assert not list(project.iterdir())


async def test_plan_mode_changes_nothing_until_the_plan_is_accepted(tmp_path, capsys):
    (project := tmp_path / "project").mkdir()
    await runpy.run_path(EXAMPLES / "plan_mode.py")["main"](project, tmp_path / "agents.db")
    assert capsys.readouterr().out.splitlines() == [
        "Proposed: Set retries to 3 in settings.ini.",
        "The file: retries = 0",
        "Accepted: It is done.",
        "The file: retries = 3",
    ]


async def test_the_reviewer_reads_the_change_in_its_own_checkout(tmp_path, capsys):
    project = tmp_path / "it's mine"
    project.mkdir()
    await runpy.run_path(EXAMPLES / "reviewer.py")["main"](project, tmp_path / "agents.db")
    assert "This fails on an empty list: ./mean.py:2:    return sum(xs) / len(xs)" in capsys.readouterr().out
    assert subprocess.check_output(["git", "status", "--short"], cwd=project) == b"?? mean.py\n"
    assert not list((project / ".git/reviews").iterdir())
    async with Harness(tmp_path / "agents.db") as harness:
        [child] = [each async for each in harness.conversations(parent=await harness.conversation("statistics"))]
        agent = await (await harness.conversation(child.id)).agent()
    assert (agent.model, agent.extensions) == ("small/reviewer", ("reading",))
    assert Path(agent.directory).parent == project / ".git/reviews"
