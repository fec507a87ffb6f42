"""Workers on other machines. All of it runs in network namespaces, the host included."""

import asyncio
import contextlib
import ctypes
import fcntl
import os
import pickle
import signal
import subprocess
import sys
import time

import pytest

from repertory.actors import InvalidInput, RepertoryError, ToolContext, Workers, tool
from support.agents import make_harness
from support.internals import listener
from support.isolation import Printed, last_result, result_of, until_shown
from support.process_groups import alive, until_ended

SECRET = "a secret for tests alone"


@pytest.fixture
def home(network):
    with network.machine().entered() as machine:
        machine.listen = f"{machine.address}:7420"
        machine.workers = Workers(listen=machine.listen, secret=SECRET)
        yield machine


@pytest.fixture
def start_worker(network, home):
    def start(name, *options, secret=SECRET):
        machine = network.machine()
        command = (sys.executable, "-m", "repertory.hosts.cli", "worker", home.listen, "--name", name, *options)
        variables = {**os.environ, "REPERTORY_WORKER_SECRET": secret, "MACHINE": name}
        machine.worker = machine.start(*command, env=variables, stderr=subprocess.PIPE, text=True)
        return machine

    return start


async def until_said(machine, words):
    while words not in (line := await asyncio.to_thread(machine.worker.stderr.readline)):
        assert line, f"The worker ended without saying {words!r}."


def held_tool(name, release, marks, **options):
    def hold(ctx: ToolContext) -> str:
        with marks.open("a") as file:
            print(name, os.environ["MACHINE"], file=file)
        ctx.print(f"{os.getpid()} ")
        while not release.exists():
            time.sleep(0.01)
        return os.environ["MACHINE"]

    return tool(hold, name=name, isolation="process", **{"requires": ["gpu"], **options})


async def test_calls_go_to_the_machine_that_fits_and_workers_outlast_their_host(home, start_worker, tmp_path, marks):
    async def where(ctx: ToolContext) -> str:
        return await ctx.memo("machine", os.environ.get("MACHINE", "host"))

    tools = [
        tool(where, name="anywhere", isolation="process"),
        tool(where, name="both", isolation="process", requires=["gpu", "big"]),
        held_tool("hold", tmp_path / "go", marks),
    ]
    # As a file saved on Windows would give it.
    small = start_worker("small", "--capability", "gpu", secret=SECRET + "\r\n")
    await until_said(small, "Waiting for the host")
    harness = make_harness(tmp_path / "agents.db", tools=tools, workers=home.workers)
    async with harness:
        await until_said(small, "Joined")
        submission = await (await harness.root()).submit("both")
        await until_shown(harness, f"Start one: repertory worker {home.listen} --capability big --capability gpu")
        assert (await result_of(harness, "anywhere")).text == "host"
    await until_said(small, "Lost the host")
    async with harness:
        printed, aborted = Printed(harness), await harness.conversation()
        await aborted.submit("hold")
        pid = await printed.pid()
        await aborted.abort()
        assert not alive(pid)
        assert (await last_result(aborted)).error == "aborted"
        holding = asyncio.create_task(result_of(harness, "hold"))
        await printed.next()
        small.worker.terminate()
        await until_said(small, "Leaving")
        start_worker("large", "--capability", "gpu, big")
        assert (await submission.wait(60)).text == "got: large"
        (tmp_path / "go").touch()
        assert (await holding).text == "small"
        assert await asyncio.to_thread(small.worker.wait, 30) == 0
    await until_ended([small.worker.pid, *small.pids(), *home.pids()])


async def test_lost_machines_follow_the_replay_rule_and_a_healthy_one_goes_on(home, start_worker, tmp_path, marks):
    fates = ["killed", "frozen", "cut", "healthy"]
    tools = [
        held_tool(f"{fate}-{replay}", tmp_path / "go", marks, replay=replay, requires=[fate])
        for fate in fates
        for replay in ("safe", "unsafe")
    ]
    async with make_harness(tools=tools, workers=home.workers) as harness:
        printed = Printed(harness)
        machines = {fate: start_worker(fate, "--capability", fate, "--processes", "2") for fate in fates}
        calls = {each.name: asyncio.create_task(result_of(harness, each.name)) for each in tools}
        pids = {await printed.pid() for _ in tools}
        doomed = pids - set(machines["healthy"].pids())
        machines["killed"].worker.kill()
        machines["frozen"].signal(signal.SIGSTOP)
        machines["cut"].cut()
        for fate in fates[:3]:
            result = await calls[f"{fate}-unsafe"]
            assert result.error == "interrupted" and f"The worker process on {fate} was lost" in result.text
            await until_shown(harness, f"It waits for a worker with {fate} to join")
        await until_ended([*(doomed - set(machines["frozen"].pids())), *machines["killed"].pids()])
        start_worker("spare", "--capability", "killed")
        machines["frozen"].signal(signal.SIGCONT)
        machines["cut"].heal()
        assert pids.isdisjoint([await printed.pid() for _ in fates[:3]])
        await until_ended(doomed)
        (tmp_path / "go").touch()
        assert [(await calls[f"{fate}-safe"]).text for fate in fates] == ["spare", "frozen", "cut", "healthy"]
        assert (await calls["healthy-unsafe"]).text == "healthy"
    starts = [f"{each.name} {each.requires[0]}" for each in tools]
    reruns = ["killed-safe spare", "frozen-safe frozen", "cut-safe cut"]
    assert sorted(marks.read_text().splitlines()) == sorted(starts + reruns)


async def test_long_calls_are_not_taken_for_dead_even_while_the_host_stalls(home, start_worker, tmp_path):
    lock = tmp_path / "lock"

    def long_tool(function, **options):
        return tool(function, name=function.__name__ + "".join(options), isolation="process", replay="safe", **options)

    def blocks(ctx: ToolContext):
        ctx.print("started")
        with lock.open() as file:
            ctypes.PyDLL(None).flock(file.fileno(), fcntl.LOCK_SH)  # It waits with the interpreter's lock held.

    async def awaits(ctx: ToolContext):
        ctx.print("started")
        with lock.open() as file:
            await asyncio.to_thread(fcntl.flock, file, fcntl.LOCK_SH)

    tools = [long_tool(each, **options) for each in (blocks, awaits) for options in ({}, {"requires": ["gpu"]})]
    reports = []
    async with make_harness(tools=tools, workers=home.workers, on_report=reports.append) as harness:
        printed = Printed(harness)
        start_worker("far", "--capability", "gpu", "--processes", "2")
        with lock.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            calls = asyncio.gather(*(result_of(harness, each.name) for each in tools))
            for _ in tools:
                await printed.next()
            time.sleep(9)  # Longer than every limit on silence. The kernel and Thespian count those in real time.
        assert [(each.text, each.error) for each in await calls] == [("started", None)] * 4
    assert reports == []


class Touch:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


async def test_a_frame_without_the_secret_is_dropped_before_it_is_unpickled(
    home, start_worker, tmp_path, marks, monkeypatch
):
    async def until_closed(reader):
        with contextlib.suppress(ConnectionResetError):
            await reader.read()

    def listening(machine):
        lines = machine.run("ss", "-Hltn", capture_output=True).stdout.splitlines()
        return sorted(line.split()[3].split(":") for line in lines)

    payload = pickle.dumps(Touch(tmp_path / "unpickled"))
    frames = [b"%d>%s" % (len(body), body) for body in (payload, bytes(32) + payload)]
    frames += [b"%d>" % 2**40, b"-5>", b"9" * 100, b"x>"]  # These are dropped without a wait for more.
    monkeypatch.setenv("THESPLOG_FILE", str(tmp_path / "thespian.log"))
    greeted = b"repertory workers\n" + bytes(32) + b"\x01" + len(payload).to_bytes(4) + bytes(32) + payload
    (tmp_path / "go").touch()
    async with make_harness(tools=[held_tool("hold", tmp_path / "go", marks)], workers=home.workers) as harness:
        assert listening(home) == [home.listen.split(":")]
        far = start_worker("far", "--capability", "gpu")
        stranger = start_worker("stranger", "--capability", "gpu", secret="another secret, also long")
        assert (await result_of(harness, "hold")).text == "far"
        sockets = listening(home) + listening(far)
        assert {address for address, _ in sockets} == {home.address, far.address}
        writers = []
        for address, port in sockets:
            for frame in [greeted] if port == "7420" else frames:
                reader, writer = await asyncio.open_connection(address, port)
                writer.write(frame)
                writers.append((reader, writer))
        # Admins, loggers and the spawner read at once. The others listen, and never read again.
        readings = [asyncio.create_task(until_closed(reader)) for reader, _ in writers]
        for count, reading in enumerate(asyncio.as_completed(readings, timeout=60), 1):
            await reading
            if count == 1 + 5 * len(frames):
                break
        for reading, (_, writer) in zip(readings, writers, strict=True):
            reading.cancel()
            writer.close()
        assert (await result_of(harness, "hold")).text == "far"
        assert listening(home) + listening(far) == sockets
        await until_said(stranger, "The host has another secret")
        assert await asyncio.to_thread(stranger.worker.wait, 30) == 2
    assert not (tmp_path / "unpickled").exists() and not (tmp_path / "thespian.log").exists()
    pickle.loads(payload)
    assert (tmp_path / "unpickled").exists()


async def test_a_worker_on_another_python_is_refused(home, start_worker, monkeypatch):
    monkeypatch.setattr(listener, "VERSION", "cpython 3.99")
    async with make_harness(workers=home.workers):
        await until_said(start_worker("far"), "The host runs cpython 3.99, and this is")


async def test_a_host_that_cannot_listen_says_why_and_lets_go_of_its_store(home, tmp_path, monkeypatch):
    monkeypatch.delenv("REPERTORY_WORKER_SECRET", raising=False)
    store = tmp_path / "agents.db"
    with pytest.raises(InvalidInput, match="set REPERTORY_WORKER_SECRET"):
        await make_harness(store, workers=Workers(listen=home.listen)).open()
    with pytest.raises(RepertoryError, match="an address of this machine"):
        await make_harness(store, workers=Workers(listen="10.77.0.99:7420", secret=SECRET)).open()
    async with make_harness(store, workers=home.workers):
        assert home.pids() == []
