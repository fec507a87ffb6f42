import asyncio
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from repertory.hosts.client import Client
from support.clinic import APP, clinic, starts_in
from support.clusters import until
from support.process_groups import until_ended
from support.servers import TOKEN, ServerProcess


def supervised(folder, *arguments, app=APP, **options):
    (folder / "app.py").write_text(app)
    return ServerProcess(folder, "--supervise", *arguments, **options)


async def test_a_host_that_crashes_or_hangs_comes_back_with_its_port_and_token(tmp_path, monkeypatch):
    async with supervised(tmp_path, "--hang-timeout=3", env={"REPERTORY_TOKEN": ""}) as server:
        [token] = re.findall(r"token is: (\S+)", server.errors)
        async with Client(server.url, token=token) as client:
            chat = await client.conversation("chat")
            assert (await chat.ask("wreck segfault")).text == "wreck segfault: cut off"
            assert (await chat.ask("wreck hang")).text == "wreck hang: cut off"
            starts = starts_in(tmp_path)
            assert len(starts) == 2
            await until_ended([pid for child, _, host in starts for pid in (child, host)])
            assert "Segmentation fault" in server.errors
            assert re.search(r"stopped answering.*line \d+ in wreck", server.errors, re.DOTALL)

            slow = [await (await client.conversation()).submit(f"{name} gate") for name in ("block", "linger")]
            await until(lambda: len(starts_in(tmp_path)) == 4)
            await asyncio.sleep(3.5)  # Longer than the hang timeout.
            server.process.send_signal(signal.SIGTERM)
            (tmp_path / "gate").touch()
            assert await server.process.wait() == 0
        assert server.errors.count("It starts again") == 2

    monkeypatch.chdir(tmp_path)
    async with clinic("agents.db") as harness:
        answers = [await (await harness.submission(each.id)).wait() for each in slow]
    assert [each.text for each in answers] == ["block gate: ok", "linger gate: ok"]
    assert len(starts_in(tmp_path)) == 4


async def test_signals_reach_the_host_and_nothing_outlives_a_killed_supervisor(tmp_path):
    app = APP + "import signal\nsignal.signal(signal.SIGUSR1, lambda *_: open('signalled', 'w').close())"
    async with supervised(tmp_path, app=app) as server, Client(server.url, token=TOKEN) as client:
        server.process.send_signal(signal.SIGUSR1)
        await until(Path(tmp_path, "signalled").exists)
        assert (await (await client.conversation()).ask("wreck nothing")).text == "wreck nothing: ok"
        await server.kill()
        [(child, _, host)] = starts_in(tmp_path)
        await until_ended([child, host])


STORM = """
import os
with open("starts", "ab", buffering=0) as starts:
    starts.write(b".")
    os._exit({1: 0, 2: 2, 3: 7}[starts.tell()])
"""


async def test_it_gives_up_on_a_restart_storm_whatever_the_hosts_status(tmp_path):
    server = supervised(tmp_path, "--max-restarts=2", app=STORM)
    with pytest.raises(AssertionError, match=r"exited with 7\. Giving up after 2 restarts"):
        await server.start()
    assert await server.process.wait() == 1
    assert re.findall(r"exited with (\d)\. It starts again in (\S+) s", server.errors) == [("0", "0.1"), ("2", "0.2")]


async def test_a_first_start_with_wrong_settings_is_not_repeated(tmp_path):
    server = supervised(tmp_path, app="")
    with pytest.raises(AssertionError, match="app has no 'harness'"):
        await server.start()
    assert await server.process.wait() == 2
    assert "starts again" not in server.errors


HANGS_AT_EVERY_START = """
import asyncio, functools, socket, sys, time
from repertory.hosts import supervise

async def host(supervised):
    supervised.beat()
    time.sleep(60)

if supervised := supervise.Supervised.find():
    asyncio.run(host(supervised))
# As with the defaults, a hang lasts longer than a host must to be thought well.
supervise.Backoff = functools.partial(supervise.Backoff, longest=0.1)
listener = socket.create_server(("127.0.0.1", 0))
sys.exit(supervise.Supervisor(sys.orig_argv, listener, hang_timeout=0.1, max_restarts=1).run())
"""


def test_it_gives_up_on_a_host_that_hangs_at_every_start(tmp_path):
    program = [sys.executable, "-c", HANGS_AT_EVERY_START]
    ended = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr.count("stopped answering"), "Giving up" in ended.stderr) == (1, 2, True)
