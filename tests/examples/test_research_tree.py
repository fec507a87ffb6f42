import runpy
from pathlib import Path


async def test_the_tree_is_drawn_and_finishes_after_a_restart_with_no_response_asked_twice(tmp_path, capsys):
    await runpy.run_path(Path(__file__).parents[2] / "examples" / "research_tree.py")["main"](tmp_path)
    drawn, answer = capsys.readouterr().out.split("Restarting.\n")
    assert (drawn.count("tool delegate"), drawn.count("tool search")) == (6, 4)
    assert answer.splitlines() == [
        "solar: panels are cheap, and it fits on roofs",
        "wind: turbines last long, and fields stay in use",
        "Model responses in the whole tree: 14",
    ]
