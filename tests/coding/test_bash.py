import asyncio
import os
import subprocess
import sys

import pytest

from repertory.actors import Agent
from repertory.extensions.coding import Coding
from support.obedient import call, obedient_harness, order, results
from support.paths import PYTHONPATH
from support.process_groups import until_ended

both_kinds = pytest.mark.parametrize("kind", ["local", "like-ssh"])
LINGER = "echo ran >>count; echo begun; sleep 60 & echo $$ $! >pids; wait"

HOST = """
import asyncio, sys
from repertory.extensions.coding import Coding
from support.obedient import obedient_harness, order, results

async def main():
    async with obedient_harness(Coding(), store="agents.db", directory=".") as harness:
        await (await harness.conversation("chat")).ask(order(("bash", {"command": sys.argv[1]})), request_id="one")

asyncio.run(main())
"""


async def started(folder):
    """The command writes its pids to a pipe, so reading it waits for the command."""
    return (await asyncio.to_thread((folder / "pids").read_text)).split()


@both_kinds
async def test_output_and_status(chat):
    assert (
        await call(chat, "bash", command="basename \"$PWD\"; printf 'caf\\303'; printf '\\251 \\377' >&2")
    ).text == ("my project\ncafé \ufffd")
    failed = await call(chat, "bash", command="echo no; exit 3")
    assert (failed.text, failed.error, failed.data["details"]["status"]) == ("no\n[Exit status 3.]", "tool_error", 3)


async def test_by_default_a_command_gets_no_secret(folder, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "hush")
    async with obedient_harness(Coding(), directory=folder) as harness:
        printed = (await call(await harness.root(), "bash", command="env")).text
    assert ("PATH=" in printed, "hush" in printed) == (True, False)


async def test_each_conversation_works_in_its_own_directory(harness, folder):
    (folder / "other").mkdir()
    chat = await harness.conversation("other", agent=Agent(model="scripted/obedient", directory=str(folder / "other")))
    assert (await call(chat, "bash", command="pwd")).text == f"{folder}/other\n"
    (folder / "other").rmdir()
    assert "No such file or directory" in (await call(chat, "bash", command="pwd")).text


@both_kinds
async def test_a_timeout_ends_the_group_and_keeps_the_output(chat, folder):
    result = await call(chat, "bash", command=LINGER, timeout=1)
    assert (result.text, result.error) == ("begun\n[Stopped after 1 s.]", "timeout")
    await until_ended((folder / "pids").read_text().split())


@both_kinds
async def test_an_abort_ends_the_group(chat, folder):
    os.mkfifo(folder / "pids")
    submission = await chat.submit(order(("bash", {"command": LINGER})))
    pids = await started(folder)
    await chat.abort()
    await submission.wait()
    assert [result.error for result in await results(chat)] == ["aborted"]
    await until_ended(pids)


async def test_after_a_kill_the_command_is_dead_and_does_not_run_again(folder):
    os.mkfifo(folder / "pids")
    variables = {**os.environ, "PYTHONPATH": PYTHONPATH}
    with subprocess.Popen([sys.executable, "-c", HOST, LINGER], cwd=folder, env=variables) as host:
        pids = await started(folder)
        host.kill()
    await until_ended(pids)
    async with obedient_harness(Coding(), store=str(folder / "agents.db"), directory=folder) as harness:
        chat = await harness.conversation("chat")
        await chat.ask(order(("bash", {"command": LINGER})), request_id="one")
        assert [result.error for result in await results(chat)] == ["interrupted"]
    assert (folder / "count").read_text() == "ran\n"


async def test_output_arrives_as_a_person_would_see_it(chat):
    command = r"printf '\033[31mwarning\033[0m\n'; seq 30000 | tr '\n' '\r'; printf '\ndone\n'"
    assert (await call(chat, "bash", command=command)).text == "warning\n30000\ndone\n"


async def test_a_long_line_beside_short_ones_still_gives_a_page(chat, folder):
    (folder / "file").write_text(f"first\n{'x' * 60_000}\nlast\n")
    assert f"{'x' * 48_000}\nlast\n[This is the end" in (await call(chat, "bash", command="cat file")).text
    page = (await call(chat, "read", path="file")).text
    assert page == f"first\n{'x' * 49_146}\n\n[Line 2 is cut at 49,146 bytes. Any more lines start at offset=3.]"
