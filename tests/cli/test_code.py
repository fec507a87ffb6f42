"""`chat --code` on a pseudo-terminal, in a scratch repository."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from support.fake_models import FakeModels, Reply
from support.sandboxes import require_bubblewrap

BROKEN = "def mean(xs):\n    return sum(xs) // len(xs)\n"
TEST = """\
import unittest
from stats import mean

class Mean(unittest.TestCase):
    def test_halves(self):
        self.assertEqual(mean([1, 2]), 1.5)
"""
RUN_TESTS = f"{os.path.realpath(sys.executable)} -B -m unittest"


def calls(name, **arguments):
    return Reply(calls=[(name, arguments)])


def model_of(models):
    return "--model", "local/tiny", "--base-url", f"{models.url}/v1"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    subprocess.run(["git", "init", "-q", project := tmp_path / "project"], check=True)
    for name, text in {"stats.py": BROKEN, "test_stats.py": TEST, "AGENTS.md": "Never change a test.\n"}.items():
        (project / name).write_text(text)
    return project


async def test_the_agent_fixes_a_failing_test_across_kills(terminal, project):
    require_bubblewrap()
    replies = [
        calls("bash", command=RUN_TESTS),
        calls("edit", path="stats.py", old_text="len(x) ", new_text="len(xs)"),
        calls("edit", path="stats.py", old_text="//", new_text="/"),
        calls("bash", command="echo warming up; sleep 600"),
        calls("write", path="NEWS", content="The mean is no longer rounded.\n"),
        calls("bash", command=RUN_TESTS),
        Reply(["It was **floor", " division**.\n\n- `mean` uses `/`\n", "- The test passes"]),
        calls("write", path="NEWS", content="Gone.\n"),
    ]
    async with FakeModels(*replies) as models:
        command = "chat", "--code", *model_of(models), "--readable", sys.base_prefix
        question = "-    return sum(xs) // len(xs)\n+    return sum(xs) / len(xs)\n? Allow this edit"

        first = terminal(*command, folder=project)
        await first.shows("in a sandbox with no network.\n>")
        first.child.send("Fix the test.\r")
        await first.shows(question)
        assert "AssertionError: 1 != 1.5" in models.requests[1].body["messages"][-1]["content"]
        assert "old_text is not in stats.py" in models.requests[2].body["messages"][-1]["content"]
        first.child.kill(signal.SIGKILL)
        await first.ends()
        assert (project / "stats.py").read_text() == BROKEN

        second = terminal(*command, folder=project)
        await second.shows(question)
        second.child.send("/always\r")
        await second.shows("bash… warming up")
        second.child.kill(signal.SIGKILL)
        await second.ends()

        third = terminal(*command, folder=project)
        await third.shows("It was floor division.\n • mean uses /\n • The test passes\n>")
        assert "Edits are still allowed without asking." in third.text
        assert "bash [interrupted]" in third.text
        assert "└ edit: stats.py\n    -    return sum(xs) // len(xs)\n    +    return" in third.text
        assert "FAILED (failures=1)" in third.text
        assert models.last["messages"][-1]["content"].strip().endswith("OK")
        third.child.send("\x04")
        assert await third.ends() == 0

        fourth = terminal(*command, folder=project)
        await fourth.shows("The test passes\n>")
        fourth.child.send("Once more.\r")
        await fourth.shows("-The mean is no longer rounded.\n+Gone.\n? Allow this write")

    prompt = models.last["messages"][0]["content"]
    assert str(project) in prompt and "Never change a test." in prompt
    assert subprocess.run(RUN_TESTS.split(), cwd=project).returncode == 0
    assert sorted(os.listdir(project)) == [".git", "AGENTS.md", "NEWS", "stats.py", "test_stats.py"]


async def test_where_bubblewrap_fails_it_says_so_and_asks_before_each_command(terminal, project, tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    replies = [
        Reply(
            calls=[
                ("write", {"path": "a", "content": "1\n"}),
                ("edit", {"path": "a", "old_text": "1", "new_text": "2"}),
            ]
        ),
        calls("edit", path=7),
        calls("bash", command="touch allowed"),
        calls("bash", command="touch denied"),
        calls("write", path=".git/hooks/pre-commit", content="true\n"),
        calls("write", path="b", content="3\n"),
    ]
    async with FakeModels(*replies) as models:
        chat = terminal("chat", "--code", *model_of(models), folder=project)
        await chat.shows("No sandbox: bubblewrap cannot make a sandbox here (bwrap: No permissions")
        for typed, shown in [
            ("go", "+1\n? Allow this write"),
            ("/always", '? Allow bash(command="touch allowed")'),
            ("/always", "each command needs an /allow"),
            ("\x15/allow", '? Allow bash(command="touch denied")'),
            ("/deny Not that.", "+true\n? Allow this write"),
            ("/ask\r/deny", "+3\n? Allow this write"),
        ]:
            chat.child.send(f"{typed}\r")
            await chat.shows(shown)
    assert (project / "a").read_text() == "2\n"
    assert [(project / name).exists() for name in ("allowed", "denied", ".git/hooks/pre-commit")] == [
        True,
        False,
        False,
    ]


async def test_a_subagents_edits_and_commands_are_asked_for_as_the_agents_own(terminal, project):
    replies = [
        calls("delegate", job="Fix it."),
        calls("edit", path="stats.py", old_text="//", new_text="/"),
        calls("write", path="NEWS", content="Fixed.\n"),
        calls("bash", command="touch denied"),
        Reply("I fixed it."),
        Reply("It is done."),
    ]
    async with FakeModels(*replies) as models:
        chat = terminal("chat", "--code", "--no-sandbox", *model_of(models), folder=project)
        await chat.shows("No sandbox")
        for typed, shown in [
            ("go", "+    return sum(xs) / len(xs)\n? Allow this edit"),
            ("/always", 'A subagent asks:\n? Allow bash(command="touch denied")'),
            ("/deny", "It is done."),
        ]:
            chat.child.send(f"{typed}\r")
            await chat.shows(shown)
    assert (project / "NEWS").exists() and not (project / "denied").exists()


async def test_a_diff_is_shown_again_if_its_file_changes_and_drives_no_terminal(terminal, project):
    (project / "notes").write_text("\x1b]0;file\x07old\n")
    (project / "link").symlink_to("notes")
    async with FakeModels(calls("write", path="link", content="new\r\x1b[2K\u202e\n")) as models:
        chat = terminal("chat", "--code", "--no-sandbox", *model_of(models), folder=project)
        await chat.shows("No sandbox: you gave --no-sandbox.")
        chat.child.send("go\r")
        await chat.shows("+++ notes\n@@ -1 +1 @@\n-\\x1b]0;file\\x07old\n+new\\r\\x1b[2K\\u202e\n? Allow")
        (project / "notes").write_text("mine\n")
        chat.child.send("/allow\r")
        await chat.shows("The file has changed since you were asked.")
        assert "-mine\n" in chat.text and (project / "notes").read_text() == "mine\n"
        chat.child.send("\r")
        await chat.shows("ok\n>")
    assert (project / "notes").read_bytes().startswith(b"new\r")
    assert chat.screen.title == ""


async def test_without_bubblewrap_or_a_terminal_no_command_runs(repertory, project, tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("hidden")
    (project / "AGENTS.md").unlink()
    (project / "AGENTS.md").symlink_to("../secret")
    (tmp_path / "sh").symlink_to(shutil.which("sh"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(project)
    async with FakeModels(calls("bash", command=": >ran")) as models:
        result = await repertory("chat", "--code", *model_of(models), input="go\n", status=3)
    assert "No sandbox: bubblewrap is not installed." in result.stderr
    assert not (project / "ran").exists()
    assert "hidden" not in models.last["messages"][0]["content"]


async def test_mistakes_are_explained(repertory, project, monkeypatch):
    monkeypatch.chdir(project)
    async with FakeModels() as models:
        code = "--code", *model_of(models)
        for arguments, advice in [
            (["--code"], "takes a model and no app"),
            (["--network"], "Add --code"),
            ([*code, "--store", "chat.db"], "outside the project"),
            ([*code, "--store", "jsonl:chat"], "outside the project"),
        ]:
            assert advice in (await repertory("chat", *arguments, status=2)).stderr
        monkeypatch.setenv("HOME", str(project))
        assert "whole home folder" in (await repertory("chat", *code, status=2)).stderr
