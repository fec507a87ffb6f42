import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import time

import pytest

from repertory.actors import ToolContext, ToolPrinted, Workers, tool
from support.agents import make_harness
from support.clusters import until
from support.isolation import Printed, descriptors, last_result, marked_processes, parent_of, result_of
from support.process_groups import alive, until_ended

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="These tests read /proc.")


@tool(isolation="process")
def where() -> int:
    return os.getpid()


async def test_crashing_tools_end_alone_while_a_hundred_conversations_finish(marks):
    def mark(name):
        with marks.open("a") as file:
            print(name, file=file)

    @tool(isolation="process")
    def segfault(ctx: ToolContext):
        mark("segfault")
        ctx.print("so far")
        ctypes.string_at(0)

    @tool(isolation="process", timeout=2)  # It has to print within that, even on a busy machine.
    def spin(ctx: ToolContext):
        mark("spin")
        ctx.print(os.getpid())
        sum(range(10**18))  # It never lets go of the interpreter's lock.

    @tool(isolation="process", memory_limit=50 * 2**20)
    def hoard(ctx: ToolContext):
        mark("hoard")
        kept = []
        for _ in range(100):
            kept.append(b"x" * 2**23)
            ctx.print(".")

    @tool(isolation="process")
    def leave():
        mark("leave")
        os._exit(3)

    @tool(isolation="process")
    def bystander(ctx: ToolContext) -> str:
        mark("bystander")
        return ctx.conversation_id

    reports = []
    tools = [segfault, spin, hoard, leave, bystander]
    async with make_harness(tools=tools, on_report=reports.append) as harness:
        names = [name for bad in tools[:4] for name in (bad.name, *["bystander"] * 25)]
        results = await asyncio.gather(*(result_of(harness, name) for name in names))
        crashed, spun, hoarded, left = results[::26]
        assert not alive(int(spun.text.split()[0]))
    good = [each for name, each in zip(names, results, strict=True) if name == "bystander"]
    assert [(each.text, each.error) for each in good] == [(each.conversation_id, None) for each in good]
    assert sorted(marks.read_text().split()) == sorted(names)
    assert [each.error for each in results[::26]] == ["interrupted", "timeout", "interrupted", "interrupted"]
    assert crashed.text.startswith("so far\n") and "segmentation fault (SIGSEGV) in string_at" in crashed.text
    assert hoarded.text.startswith("......\n")
    assert "ran out of memory, under a memory limit of 52,428,800 bytes" in hoarded.text
    assert "exited with status 3" in left.text
    assert [report.kind for report in reports] == ["interrupted"] * 3
    assert any("SIGSEGV" in report.message for report in reports)


async def test_a_safe_tool_is_rerun_until_it_works_or_reaches_the_limit(marks):
    @tool(isolation="process", replay="safe")
    def flaky(ctx: ToolContext) -> str:
        if ctx.blocking(ctx.memo("key")) is None:
            ctx.blocking(ctx.memo("key", ctx.idempotency_key))
            os.abort()
        return f"same key: {ctx.blocking(ctx.memo('key')) == ctx.idempotency_key}"

    @tool(isolation="process", replay="safe")
    def hopeless():
        marks.write_text(marks.read_text() + "x")
        ctypes.string_at(0)

    @tool(isolation="process", memory_limit=2**24)
    def small() -> int:
        return len(b"x" * 2**20)

    @tool(isolation="process")
    def large() -> int:
        return len(b"x" * 2**26)

    reports = []
    tools = [flaky, hopeless, small, large]
    async with make_harness(tools=tools, restart_limit=3, on_report=reports.append) as harness:
        assert (await result_of(harness, "flaky")).text == "same key: True"
        result = await result_of(harness, "hopeless")
        # A cap is its own call's, and not the worker's.
        assert [(await result_of(harness, name)).text for name in ("small", "large")] == [str(2**20), str(2**26)]
    assert (result.error, marks.read_text()) == ("restart_limit", "xxx")
    assert "SIGSEGV" in result.text
    assert [report.kind for report in reports] == ["restarted"] * 3 + ["restart_limit"]


async def test_a_hundred_kills_while_streaming_leave_the_pool_and_other_calls_whole():
    @tool(isolation="process")
    def stream(ctx: ToolContext):
        line = f"{os.getpid()} {'x' * 20_000}\n"
        while True:
            ctx.print(line)

    @tool(isolation="process")
    def bystander(ctx: ToolContext) -> str:
        return ctx.conversation_id

    async def kill_in_turn(harness):
        for _ in range(25):
            killed, other = await asyncio.gather(kill_one(harness), result_of(harness, "bystander"))
            assert killed.error == "interrupted" and "was killed (SIGKILL)" in killed.text
            assert (other.text, other.error) == (other.conversation_id, None)

    async def kill_one(harness):
        chat = await harness.conversation()
        async with chat.events() as events:
            submission = await chat.submit("stream")
            async for event in events:
                if type(event) is ToolPrinted and event.text:
                    break
        os.kill(int(event.text.split()[-2]), signal.SIGKILL)
        await submission.wait(60)
        return await last_result(chat)

    async with make_harness(tools=[stream, bystander], workers=Workers(processes=5)) as harness:
        await asyncio.gather(*(kill_in_turn(harness) for _ in range(4)))


@pytest.mark.parametrize("how", ["abort", "close"])
async def test_a_tool_that_ignores_cancellation_is_killed_with_what_it_started(how):
    @tool(isolation="process")
    async def stubborn(ctx: ToolContext):
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        ctx.print(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
        while True:
            try:
                await asyncio.sleep(600)
            except BaseException:
                continue

    async with make_harness(tools=[stubborn, where]) as harness:
        printed, chat = Printed(harness), await harness.root()
        await chat.submit("stubborn")
        pids = (await printed.next()).split()
        if how == "abort":
            await chat.abort()
            assert not alive(pids[0])
            assert (await last_result(chat)).error == "aborted"
            assert (await result_of(harness, "where")).error is None
    await until_ended(pids)


async def test_the_pool_recovers_from_the_death_of_any_of_its_processes():
    @tool(isolation="process")
    def stay(ctx: ToolContext):
        ctx.print(os.getpid())
        sum(range(10**18))

    async with make_harness(tools=[stay, where]) as harness:
        printed = Printed(harness)
        idle = int((await result_of(harness, "where")).text)
        os.kill(idle, signal.SIGKILL)
        await until_ended([idle])
        assert (await result_of(harness, "where")).error is None
        worker, spawner, helper = parent_of, lambda pid: parent_of(worker(pid)), lambda pid: os.getpgid(worker(pid))
        for victim in (worker, spawner, lambda pid: parent_of(spawner(pid)), helper):
            call = asyncio.create_task(result_of(harness, "stay"))
            pid = await printed.pid()
            os.kill(victim(pid), signal.SIGKILL)
            assert (await call).error == "interrupted"
            await until_ended([pid])
            assert (await result_of(harness, "where")).error is None


async def test_many_workers_killed_at_once_leave_no_descriptor_and_a_working_pool():
    @tool(isolation="process")
    def stay(ctx: ToolContext):
        ctx.print(os.getpid())
        time.sleep(600)

    async with make_harness(tools=[stay, where], workers=Workers(processes=12)) as harness:
        printed = Printed(harness)
        spawner = parent_of(parent_of(int((await result_of(harness, "where")).text)))
        before = {pid: len(descriptors(pid)) for pid in (os.getpid(), spawner)}
        calls = asyncio.gather(*(result_of(harness, "stay") for _ in range(12)))
        workers = [parent_of(await printed.pid()) for _ in range(12)]
        for pid in workers:
            os.kill(pid, signal.SIGKILL)
        assert {each.error for each in await calls} == {"interrupted"}
        await until_ended(workers)
        assert parent_of(parent_of(int((await result_of(harness, "where")).text))) == spawner
        await until(lambda: all(len(descriptors(pid)) <= count for pid, count in before.items()), 15)


HOST = """
import asyncio, os, subprocess, sys, time
from repertory.actors import Agent, Call, Extension, Harness, Streamed, ToolContext, Workers, tool
from repertory.extensions import Scripted

print("script ran", flush=True)

@tool(isolation="process")
def spin(ctx: ToolContext):
    subprocess.Popen(["sleep", "600"])
    with open("starts", "a") as file:
        print("start", file=file)
    ctx.print("spinning")
    sum(range(10**18))

@tool(isolation="process")
def charge() -> str:
    with open("starts", "a") as file:
        print("charge", file=file)
    return "charged"

def reply(request):
    last = request.messages[-1]
    return last.text if last.role == "tool" else Call(last.text)

async def main():
    harness = Harness(
        "agents.db", providers={"test": Scripted(reply)}, agent=Agent(model="test/model"),
        extensions=[Extension("test", tools=[spin, charge])], workers=Workers(processes=1),
    )
    spinning = asyncio.Event()
    harness.subscribe(lambda event: type(event) is Streamed and spinning.set())
    async with harness:
        first = await (await harness.conversation("first")).submit("spin", request_id="1")
        if sys.argv[1] == "again":
            print((await (await harness.conversation("second")).ask("charge", request_id="1")).text)
            return print((await first.wait()).text)
        await spinning.wait()
        await (await harness.conversation("second")).submit("charge", request_id="1")
        while "waits for a free worker" not in str(await harness.inspect()):
            await asyncio.sleep(0.01)
        print("ready", flush=True)
        await asyncio.Future()

asyncio.run(main())
"""


async def test_a_killed_host_leaves_no_process_and_its_waiting_call_runs_once_afterwards(tmp_path):
    (tmp_path / "host.py").write_text(HOST)
    mark = f"host-{time.time_ns()}-{os.getpid()}"
    options = {"cwd": tmp_path, "env": {**os.environ, "MARK": mark}, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "host.py", "first"], **options) as host:
        try:
            assert [host.stdout.readline(), host.stdout.readline()] == ["script ran\n", "ready\n"]
            family = marked_processes(mark)
            assert len(family) == 8  # Host, helper, admin, logger, spawner, worker, runner and sleep.
        finally:
            host.kill()
    await until_ended(family)
    again = subprocess.run([sys.executable, "host.py", "again"], **options, check=True, timeout=90).stdout.splitlines()
    assert again[:2] == ["script ran", "charged"]
    assert "interrupted" in again[-1]
    assert (tmp_path / "starts").read_text().split() == ["start", "charge"]
    await until_ended([host.pid, *marked_processes(mark)])
