"""Stores other than the built-in persistent ones."""

import os
import subprocess
import sys
from pathlib import Path

from repertory.actors import tool
from support.agents import Gate, make_harness, transcript
from support.paths import PYTHONPATH

TESTS = Path(__file__).parents[1]


class KeyValueStore:
    """The five methods, on nothing but a dict."""

    def __init__(self):
        self.rows = {}

    async def open(self):
        pass

    async def close(self):
        pass

    async def get(self, keys):
        return [self.rows.get(key) for key in keys]

    async def scan(self, start, stop, limit, *, reverse=False):
        return sorted((row for row in self.rows.items() if start <= row[0] < stop), reverse=reverse)[:limit]

    async def commit(self, batch):
        self.rows = {key: body for key, body in {**self.rows, **batch}.items() if body is not None}


async def test_a_bare_key_value_store_carries_recovery_forks_and_search():
    store, gate = KeyValueStore(), Gate()

    @tool(replay="safe")
    async def slow() -> str:
        await gate.wait()
        return "light rain"

    async with make_harness(store, tools=[slow]) as harness:
        await (await harness.root()).submit("slow")
        await gate.reached.wait()
    gate.open()
    async with make_harness(store, tools=[slow]) as harness:
        await (chat := await harness.root()).idle()
        fork = await chat.fork()
        assert [each.text async for each in fork.search("rain")] == ["got: light rain", "light rain"]


async def test_the_memory_store_keeps_nothing_for_another_harness(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with make_harness("memory:") as harness:
        await (await harness.root()).ask("hello")
    async with make_harness("memory:") as harness:
        assert await transcript(await harness.root()) == []
    assert list(tmp_path.iterdir()) == []


def test_the_storage_benchmark_takes_a_back_end_of_ones_own():
    command = [
        sys.executable,
        TESTS / "benchmarks/storage.py",
        "--runs=25",
        "--factory=reference.test_own_storage:KeyValueStore",
    ]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": PYTHONPATH, "COLUMNS": "200"}, capture_output=True, text=True
    )
    assert (done.returncode, "KeyValueStore" in done.stdout) == (0, True), done.stderr
