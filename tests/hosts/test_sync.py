import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from repertory.actors import DefinitionError, NotFound
from repertory.hosts.client import Client
from repertory.hosts.sync import blocking
from support.agents import make_harness
from support.servers import TOKEN, serving


def test_threads_share_one_harness():
    harness = make_harness()
    blocking(harness.open())

    def ask(name):
        return blocking(blocking(harness.conversation(name)).ask(name)).text

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(ask, "abc")) == ["re: a", "re: b", "re: c"]
    assert sorted(each.name for each in blocking(harness.conversations())) == ["a", "b", "c"]
    with pytest.raises(NotFound):
        blocking(harness.conversation("d", create=False))
    blocking(harness.close())


PROGRAM = """
import asyncio, atexit, threading
from repertory.actors import Agent, Harness
from repertory.extensions import Scripted
from repertory.hosts.sync import blocking

harness = Harness("a.db", providers={"test": Scripted(lambda _: asyncio.Future())}, agent=Agent("test/model"))
blocking(harness.open())

def submit():
    blocking(blocking(harness.root()).submit("Hello.", request_id="1"))
"""
ENDINGS = {
    "left open": "submit()",
    "closed by an exit handler": "atexit.register(lambda: blocking(harness.close())); submit()",
    "used by an exit handler": "atexit.register(submit)",
    "used by a later thread": "threading.Thread(target=lambda: (threading.main_thread().join(), submit())).start()",
}


@pytest.mark.parametrize("ending", ENDINGS)
async def test_a_program_that_ends_in_mid_run_ends_quietly_and_the_run_resumes(ending, tmp_path):
    command = [sys.executable, "-c", PROGRAM + ENDINGS[ending]]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")
    async with make_harness(tmp_path / "a.db") as harness:
        assert (await (await (await harness.root()).submission("1")).wait()).text == "re: Hello."


async def test_it_works_beside_a_running_loop_but_not_on_its_own():
    async def nested():
        blocking(asyncio.sleep(0))

    assert blocking(asyncio.sleep(0, "done")) == "done"
    with pytest.raises(DefinitionError, match="use await"):
        blocking(nested())


async def test_one_client_serves_many_event_loops():
    async with serving(make_harness()) as served:
        client = Client(served.url, token=TOKEN)
        chat = await client.root()

        def from_other_loops():
            return [asyncio.run(chat.ask("a")).text, asyncio.run(chat.ask("b")).text, blocking(chat.ask("c")).text]

        assert await asyncio.to_thread(from_other_loops) == ["re: a", "re: b", "re: c"]
        assert (await chat.ask("d")).text == "re: d"
        await client.close()
