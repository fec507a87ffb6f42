import runpy
import subprocess
from pathlib import Path

from repertory.actors import Harness

EXAMPLES = Path(__file__).parents[2] / "examples"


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
