"""The tutorial, followed as a reader would: each file is added to, and each command prints what the page says."""

import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"
TASK_ID = re.compile(r"t0_\w+_\w+")


def test_the_tutorial_can_be_followed(tmp_path):
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed, commands = "", 0
    for kind, body in re.findall(r"^```(console|python \w+\.py)\n(.*?)^```", PAGE.read_text(), re.M | re.S):
        if kind != "console":
            with (tmp_path / kind.split()[1]).open("a") as file:
                file.write(body)
            continue
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", body, re.M):
            command = TASK_ID.sub(lambda _: TASK_ID.findall(printed)[0], command)  # noqa: B023
            ended = subprocess.run(command, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True)
            printed, commands = ended.stdout, commands + 1
            pattern = ".*".join(re.escape(part.strip()) for part in TASK_ID.sub("ID", shown).split("..."))
            assert re.fullmatch(pattern, TASK_ID.sub("ID", printed).strip(), re.S), (command, printed, ended.stderr)
    assert commands > 10
