import asyncio
import contextlib
import json
import logging
import mmap
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest

from repertory.actors import Extension, InvalidInput, ToolContext, Workers, tool
from support.agents import make_harness
from support.isolation import Printed, descriptors, last_result, marked_processes, result_of, until_shown
from support.process_groups import until_ended


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="It needs two cores.")
async def test_two_cpu_bound_tools_use_two_cores(tmp_path):
    (tmp_path / "ball").write_bytes(b"\0")

    def player(side):
        def play() -> int:
            # On a busy machine the scheduler may otherwise leave both on one core for long.
            os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[side]])
            with (tmp_path / "ball").open("r+b") as file, mmap.mmap(file.fileno(), 1) as ball:
                for _ in range(20_000):
                    while ball[0] != side:
                        pass
                    ball[0] = 1 - side
            usage = resource.getrusage(resource.RUSAGE_SELF)
            return usage.ru_nvcsw + usage.ru_nivcsw

        return tool(play, name=f"player{side}", isolation="process")

    async with make_harness(tools=[player(0), player(1)]) as harness:
        results = await asyncio.gather(result_of(harness, "player0"), result_of(harness, "player1"))
    # On one core, each pass of the ball would take a context switch.
    assert max(int(each.text) for each in results) < 10_000


async def test_a_call_waits_visibly_for_a_free_worker_and_its_timeout_starts_afterwards(tmp_path):
    @tool(isolation="process")
    def hold(ctx: ToolContext):
        ctx.print("holding")
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    @tool(isolation="process")
    def next_one(ctx: ToolContext) -> str:
        return "ran"

    hasty = tool(next_one.function, name="hasty", isolation="process", timeout=0.01)
    started = []

    async def around(ctx, call, proceed):
        started.append(call.name)
        await proceed(call)
        return await proceed(call)

    extensions = [Extension("wrap", wrap_tool={"next_one": around, "hasty": around})]
    tools = [hold, next_one, hasty]
    async with make_harness(tools=tools, extensions=extensions, workers=Workers(processes=1)) as harness:
        printed = Printed(harness)
        holding = asyncio.create_task(result_of(harness, "hold"))
        await printed.next()
        aborted = await harness.conversation()
        await aborted.submit("hasty")
        await until_shown(harness, "pending. It waits for a free worker.")
        await asyncio.sleep(0.05)  # Longer than its timeout.
        waiting = asyncio.create_task(result_of(harness, "next_one"))
        await aborted.abort()
        await until_shown(harness, "pending. It waits for a free worker.")
        assert started == []
        (tmp_path / "go").touch()
        assert [(await each).text for each in (holding, waiting)] == ["holding", "ran"]
        assert ((await last_result(aborted)).error, started) == ("aborted", ["next_one"])


async def test_an_unsafe_call_that_only_waited_across_restarts_runs_once(tmp_path, marks):
    @tool(isolation="process", requires=["gpu"])
    def train() -> str:
        marks.write_text(marks.read_text() + "x")
        return "trained"

    store = tmp_path / "agents.db"
    for _ in range(3):
        async with make_harness(store, tools=[train], restart_limit=1, close_grace=600) as harness:
            await (await harness.root()).submit("train", request_id="1")
            await until_shown(harness, "It waits for a worker with gpu. Give the harness Workers(capabilities=)")
    async with make_harness(store, tools=[train], workers=Workers(capabilities=["gpu"])) as harness:
        assert (await (await harness.root()).ask("train", request_id="1", timeout=60)).text == "got: trained"
    assert marks.read_text() == "x"


async def test_tools_that_await_other_isolated_tools_cannot_exhaust_the_pool():
    @tool(isolation="process")
    async def outer(ctx: ToolContext) -> str:
        return (await (await ctx.conversation()).ask("middle")).text

    @tool(isolation="process")
    async def middle(ctx: ToolContext) -> str:
        return (await ctx.call("inner")).text

    @tool(isolation="process")
    def inner() -> str:
        return "bottom"

    async with make_harness(tools=[outer, middle, inner], workers=Workers(processes=1), max_active_runs=1) as harness:
        results = await asyncio.gather(result_of(harness, "outer"), result_of(harness, "outer"))
    assert [each.text for each in results] == ["got: bottom"] * 2


async def test_harnesses_share_their_workers_until_the_last_one_closes():
    @tool(isolation="process")
    def where() -> int:
        return os.getpid()

    async with make_harness(tools=[where]) as last:
        async with make_harness(tools=[where]) as first:
            pids = {(await result_of(each, "where")).text for each in (first, last)}
        assert pids == {(await result_of(last, "where")).text}
    await until_ended(pids)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
async def test_workers_hold_nothing_of_the_store_and_open_no_network_socket(tmp_path, monkeypatch):
    @tool(isolation="process")
    def where() -> int:
        return os.getpid()

    monkeypatch.setenv("MARK", str(tmp_path))
    async with make_harness(tmp_path / "agents.db", tools=[where]) as harness:
        runner = int((await result_of(harness, "where")).text)
        family = marked_processes(f"MARK={tmp_path}")
        held = [each for pid in family for each in descriptors(pid)]
        unix = {f"socket:[{line.split()[6]}]" for line in Path("/proc/net/unix").read_text().splitlines()}
        assert runner in family
        assert any("agents.db" in each for each in descriptors(os.getpid()))
        assert [each for each in held if "agents.db" in each] == []
        inherited = set(map(os.readlink, (f"/proc/{runner}/fd/{number}" for number in (1, 2))))
        assert {each for each in held if each.startswith("socket:")} - unix - inherited == set()
    await until_ended(family)


async def test_a_tool_finds_a_plain_interpreter(tmp_path):
    @tool(isolation="process")
    def look() -> list:
        logging.basicConfig(filename=tmp_path / "log", level="INFO", format="%(message)s")
        logging.info("logged")
        with contextlib.ExitStack() as files:
            for _ in range(50):  # They take the numbers of the descriptors that its process has closed.
                files.enter_context(open(os.__file__))
            return [sys.stdin.read(), sys.argv[1:]]

    async with make_harness(tools=[look]) as harness:
        assert json.loads((await result_of(harness, "look")).text) == ["", []]
    assert (tmp_path / "log").read_text() == "logged\n"


def test_a_harness_with_no_isolated_tool_starts_no_process_and_imports_no_worker_code():
    program = """
import asyncio, sys
sys.addaudithook(lambda event, args: event in ("os.fork", "subprocess.Popen", "os.posix_spawn") and print(event))
from repertory.actors import Harness

async def main():
    async with Harness("memory:") as harness:
        await harness.root()

asyncio.run(main())
print(*(name for name in sys.modules if ".workers." in name or "cloudpickle" in name or "multiproc" in name))
"""
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert shown.split() == []


SCRIPT_WITH_CACHES_AND_CLASSES = """
import asyncio, dataclasses, functools, urllib.parse
from repertory.actors import Actor, Agent, Call, Extension, Harness, ToolContext, handler, tool
from repertory.extensions import Scripted

@functools.lru_cache(maxsize=500, typed=True)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

class Rates:
    @staticmethod
    @functools.cache
    def of(currency):
        return len(currency)

@dataclasses.dataclass
class Balance:
    cents: int = 0
    log: list[str] = dataclasses.field(default_factory=list)

class Account(Actor[Balance]):
    @handler
    async def deposit(self, cents: int) -> int:
        self.state.cents += cents
        return self.state.cents

split = urllib.parse.urlsplit

@tool(isolation="process")
async def compute(ctx: ToolContext) -> list:
    cents = await ctx.actor(Account, "ada").ask(Account.deposit, 5)
    return [fibonacci(90), fibonacci.cache_parameters(), Rates.of("EUR"), split is urllib.parse.urlsplit, cents]

async def main():
    model = Scripted(lambda request: request.messages[-1].text if len(request.messages) > 1 else Call("compute"))
    options = {"providers": {"test": model}, "agent": Agent("test/model")}
    maths = Extension("maths", tools=[compute], actors=[Account])
    async with Harness("memory:", extensions=[maths], **options) as harness:
        print((await (await harness.root()).ask("Go.")).text)

asyncio.run(main())
"""


def test_a_tool_may_use_the_cached_functions_and_the_actors_of_its_script():
    shown = subprocess.run([sys.executable, "-c", SCRIPT_WITH_CACHES_AND_CLASSES], capture_output=True, text=True)
    assert shown.stdout.startswith("["), shown
    assert json.loads(shown.stdout) == [2880067194370816120, {"maxsize": 500, "typed": True}, 3, True, 5]


async def test_a_worker_that_cannot_start_is_a_clear_result_and_the_next_call_tries_again(monkeypatch):
    @tool(isolation="process")
    def work() -> str:
        return "worked"

    async with make_harness(tools=[work]) as harness:
        for broken in ("/nonexistent/python", "false"):
            with monkeypatch.context() as patch:
                patch.setattr(sys, "executable", broken)
                result = await result_of(harness, "work")
            assert result.error == "tool_error" and "did not run, since no worker process started" in result.text
        assert (await result_of(harness, "work")).text == "worked"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"processes": -1}, "whole number"),
        ({"processes": 0}, "Give listen="),
        ({"capabilities": "gpu"}, r"Write \['gpu'\]"),
        ({"capabilities": [""]}, "a name such as"),
        ({"listen": "7420"}, "and a port"),
        ({"listen": "tcp://10.77.0.1:7420"}, "and a port"),
        ({"listen": "10.77.0.1:99999"}, "and a port"),
        ({"listen": "0.0.0.0:7420"}, "own address"),
    ],
)
def test_bad_settings_are_refused_with_the_remedy(settings, words):
    with pytest.raises(InvalidInput, match=words):
        Workers(**settings)
