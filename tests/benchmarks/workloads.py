"""One workload on Repertory, through the public API with default settings. Prints one JSON line.

A run adds four messages: a 100-byte input, a call of the replay-safe tool `lookup`, its 200-byte result, and a
200-byte answer. Afterwards every transcript is read back by a new harness and compared, as are the model's and the
tool's call counts. A mismatch exits non-zero with no JSON.
"""

import argparse
import asyncio
import gc
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import mean

from repertory.actors import Agent, Call, Extension, Harness, Sleep, ToolContext, tool
from repertory.extensions import Scripted

SIZES = {"serial": 200, "parallel": 1000, "long": 500, "tree": 100, "recover": 1000, "idle": 10_000}
BATCH = 100
now = time.perf_counter


def text(word, key):
    return f"{word} {key} ".ljust(100 if word == "input" else 200, ".")


def memory_kb(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def require(found, wanted, what):
    if found != wanted:
        sys.exit(f"{what}: found {found!r:.300}, wanted {wanted!r:.300}")


class Bench:
    def __init__(self, workload, n, store, durability="process"):
        self.workload, self.n, self.store, self.durability = workload, n, store, durability
        self.calls = Counter()
        self.parked = []
        self.batch_parked = asyncio.Event()

    def harness(self, **options):
        @tool(replay="safe")
        async def lookup(ctx: ToolContext, key: str) -> str | Sleep:
            """Look up a key."""
            if self.workload == "idle" and ctx.wake is None:
                self.note_parking(ctx.task_id)
                return Sleep(signal="go")
            self.calls["tool"] += 1
            if self.workload == "victim":
                if self.calls["tool"] == self.n:
                    print("ready", flush=True)
                await asyncio.Event().wait()
            return text("result", key)

        @tool(replay="safe")
        async def delegate(ctx: ToolContext, key: str) -> str:
            """Hand a key to a subagent."""
            child = await ctx.conversation()
            return (await child.ask(text("input", key), request_id=ctx.idempotency_key)).text

        return Harness(
            self.store,
            providers={"bench": Scripted(self.reply)},
            extensions=[Extension("bench", tools=[lookup, delegate])],
            agent=Agent(model="bench/model"),
            durability=self.durability,
            **options,
        )

    def reply(self, request):
        self.calls["model"] += 1
        word, key, _ = request.messages[-1].text.split(" ")
        if word == "answer":
            require(len(request.messages), self.n + 2, "the parent's history")
            return text("answer", "parent:0")
        require(len(request.messages), 4 * int(key.split(":")[1]) + (1 if word == "input" else 3), "the history")
        if word == "result":
            return text("answer", key)
        if key == "parent:0":
            return [Call("delegate", {"key": f"{each}:0"}) for each in range(self.n)]
        return Call("lookup", {"key": key})

    def note_parking(self, task_id):
        self.calls["parked"] += 1
        if len(self.parked) < BATCH:
            self.parked.append(task_id)
        if self.calls["parked"] % BATCH == 0 or self.calls["parked"] == self.n:
            self.batch_parked.set()

    async def submit(self, harness, name, index=0):
        chat = await harness.conversation(str(name))
        return await chat.submit(text("input", f"{name}:{index}"))

    async def run(self, harness, name, index=0):
        began = now()
        await (await self.submit(harness, name, index)).wait()
        return 1000 * (now() - began)

    async def serial(self, harness):
        each = sorted([await self.run(harness, name) for name in range(self.n)])
        return {f"p{p}_ms": round(each[math.ceil(p * self.n / 100) - 1], 3) for p in (50, 99)}

    async def parallel(self, harness):
        await asyncio.gather(*(self.run(harness, name) for name in range(self.n)))
        return {}

    async def long(self, harness):
        each = [await self.run(harness, 0, index) for index in range(self.n)]
        return {"first50_ms": round(mean(each[:50]), 3), "last50_ms": round(mean(each[-50:]), 3)}

    async def tree(self, harness):
        await self.run(harness, "parent")
        return {}

    async def victim(self, harness):
        await asyncio.gather(*(self.submit(harness, name) for name in range(self.n)))
        await asyncio.to_thread(sys.stdin.read)  # Ends only if the parent dies before it kills this process.
        os._exit(1)

    async def recover(self, harness):
        async def answered(name):
            await (await harness.conversation(str(name), create=False)).idle()

        await asyncio.gather(*map(answered, range(self.n)))
        return {}

    async def idle(self, harness):
        empty = await self.settled_memory()
        began, first = now(), []
        for start in range(0, self.n, BATCH):
            self.batch_parked.clear()
            names = range(start, min(start + BATCH, self.n))
            submissions = await asyncio.gather(*(self.submit(harness, name) for name in names))
            first = first or submissions
            await self.batch_parked.wait()
        seconds = now() - began
        parked = await self.settled_memory()
        cpu = time.process_time()
        await asyncio.sleep(1)
        cpu, began = time.process_time() - cpu, now()
        await asyncio.gather(*(harness.signal(task_id, "go") for task_id in self.parked))
        await asyncio.gather(*(each.wait() for each in first))
        return {
            "seconds": seconds,
            "wake_seconds": round(now() - began, 4),
            "empty_rss_mb": round(empty / 1024, 1),
            "rss_kb_per_conversation": round((parked - empty) / self.n, 2),
            "parked_cpu_ms_per_second": round(1000 * cpu, 2),
        }

    async def settled_memory(self):
        for _ in range(2):
            gc.collect()
            await asyncio.sleep(0.25)
        return memory_kb("VmRSS")

    def crash_a_child(self):
        command = [sys.executable, __file__, "victim", str(self.n), "--store", self.store]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
            try:
                require(child.stdout.readline(), "ready\n", "the child's first line")
            finally:
                child.kill()

    async def measure(self):
        harness = self.harness()
        if self.workload == "recover":
            self.crash_a_child()
        began, cpu = now(), time.process_time()
        async with harness:
            if self.workload != "recover":
                began, cpu = now(), time.process_time()
            fields = await getattr(self, self.workload)(harness)
            seconds, cpu = fields.pop("seconds", now() - began), time.process_time() - cpu
            peak = memory_kb("VmHWM")
        files = [Path(self.store), Path(f"{self.store}-wal")]
        return {
            "peer": "repertory",
            "workload": self.workload,
            "n": self.n,
            "seconds": round(seconds, 4),
            "per_second": round(self.n / seconds, 1),
            "cpu_seconds": round(cpu, 4),
            "peak_rss_mb": round(peak / 1024, 1),
            "disk_bytes": sum(each.stat().st_size for each in files if each.exists()),
            **fields,
            **await self.check(),
        }

    async def check(self):
        counts = Counter()
        async with self.harness(resume=False) as harness:
            async for info in harness.conversations():
                entries = [entry async for entry in (await harness.conversation(info.id)).entries()]
                found = [entry.text for entry in entries]
                name = found[0].split(" ")[1].split(":")[0]
                if name == "parent":
                    answers = [text("answer", f"{each}:0") for each in [*range(self.n), "parent"]]
                    require(sorted(found), sorted([text("input", "parent:0"), "", *answers]), "the parent")
                else:
                    keys = [f"{name}:{index}" for index in range(math.ceil(len(found) / 4))]
                    wanted = [word and text(word, key) for key in keys for word in ("input", "", "result", "answer")]
                    require(found, wanted[:2] if self.workload == "idle" and len(found) == 2 else wanted, name)
                counts["conversations"] += 1
                counts["answers"] += sum(entry.kind == "assistant" and bool(entry.text) for entry in entries)
                counts["tool_results"] += sum(entry.kind == "tool_result" for entry in entries)
            parked = len([each async for each in harness.sleeping("go")])
        n, woken = self.n, min(self.n, BATCH)
        wanted = {
            "long": (1, n, n, 2 * n, n, 0),
            "tree": (n + 1, n + 1, 2 * n, 2 * n + 2, n, 0),
            "recover": (n, n, n, n, n, 0),
            "idle": (n, woken, woken, n + woken, woken, n - woken),
        }.get(self.workload, (n, n, n, 2 * n, n, 0))
        found = (*counts.values(), self.calls["model"], self.calls["tool"], parked)
        require(found, wanted, "conversations, answers, results, model calls, tool calls, parked calls")
        return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[*SIZES, "victim"])
    parser.add_argument("n", type=int, nargs="?")
    parser.add_argument("--store", help="an empty store; by default, a new SQLite file")
    parser.add_argument("--durability", choices=["process", "power"], default="process")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        store = options.store or f"{folder}/store.db"
        bench = Bench(options.workload, options.n or SIZES[options.workload], store, options.durability)
        print(json.dumps(asyncio.run(bench.measure())))


if __name__ == "__main__":
    main()
