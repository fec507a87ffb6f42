import asyncio
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from repertory.actors import Agent
from repertory.extensions.coding import Coding
from support.obedient import call, obedient_harness, order, results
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


async def test_each_conversation_works_in_its_own_directory(harness, folder):
    (folder / "other").mkdir()
    chat = await harness.conversation("other", agent=Agent(model="scripted/obedient", directory=str(folder / "other")))
    assert (await call(chat, "bash", command="pwd")).text == f"{folder}/other\n"
    (folder / "other").rmdir()
    assert "No such file or directory" in (await call(chat, "bash", command="pwd")).text


@both_kinds
async def test_long_output_keeps_its_end_and_spills_the_whole(chat):
    result = await call(chat, "bash", command="seq 10000; exit 1")
    saved = Path(result.data["details"]["output_file"])
    assert result.text.startswith("8011\n8012\n")
    assert result.text.endswith(
        f"10000\n[This is the end of 48,894 bytes of output. All of it is in {saved}]\n[Exit status 1.]"
    )
    assert saved.read_text().split() == [str(number) for number in range(1, 10001)]
    assert saved.stat().st_mode & 0o077 == 0


@both_kinds
async def test_a_hundred_megabytes_take_little_memory(chat):
    tracemalloc.start()
    try:
        result = await call(chat, "bash", command="head -c 100000000 /dev/zero | tr '\\0' x; echo END")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    saved = Path(result.data["details"]["output_file"])
    assert saved.stat().st_size == 100_000_004
    saved.unlink()
    assert "xxxEND\n[This is the end" in result.text
    assert peak < 10_000_000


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
    variables = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    with subprocess.Popen([sys.executable, "-c", HOST, LINGER], cwd=folder, env=variables) as host:
        pids = await started(folder)
        host.kill()
    await until_ended(pids)
    async with obedient_harness(Coding(), store=str(folder / "agents.db"), directory=folder) as harness:
        chat = await harness.conversation("chat")
        await chat.ask(order(("bash", {"command": LINGER})), request_id="one")
        assert [result.error for result in await results(chat)] == ["interrupted"]
    assert (folder / "count").read_text() == "ran\n"
