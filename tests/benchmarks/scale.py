"""Benchmarks of size and endurance, through the public API on SQLite. Each prints JSON lines."""

import argparse
import asyncio
import gc
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import memory_kb, now, require

from repertory.actors import Agent, Call, Extension, Harness, Sleep, ToolContext, ToolResult, tool
from repertory.extensions import Scripted
from repertory.storage import SqliteStorage


@tool(replay="safe")
async def lookup() -> str:
    return "." * 200


@tool(replay="safe")
async def hang() -> str:
    await asyncio.Event().wait()


@tool(replay="safe")
async def nap(ctx: ToolContext) -> str | Sleep:
    return "rested" if ctx.wake else Sleep(0.2)


@tool(replay="safe")
async def delegate(ctx: ToolContext) -> str:
    return (await (await ctx.conversation()).ask("lookup", request_id=ctx.idempotency_key)).text


@tool
def blocking(ctx: ToolContext) -> None:
    ctx.print("." * 2000)
    time.sleep(0.02)


@tool
async def flood(ctx: ToolContext, megabytes: int) -> ToolResult:
    for _ in range(megabytes * 16):
        ctx.print(("." * 127 + "\n") * 512)
        await asyncio.sleep(0.001)
    return ToolResult()


async def stream(kilobytes):
    for _ in range(kilobytes * 4):
        yield "." * 256
        await asyncio.sleep(0.001)


def reply(request):
    last = request.messages[-1]
    if last.role == "tool" or last.text.startswith("<conversation>"):
        return "done"
    word, _, amount = last.text.partition(" ")
    if word == "stream":
        return stream(int(amount))
    return Call(word, {"megabytes": int(amount)} if amount else {})


class MeteredSqlite(SqliteStorage):
    written = 0

    async def commit(self, batch):
        self.written += sum(len(key) + len(body or b"") for key, body in batch.items())
        await super().commit(batch)


def harness_on(store, context_window=None):
    return Harness(
        store,
        providers={"bench": Scripted(reply, context_window=context_window)},
        extensions=[Extension("bench", tools=[lookup, hang, nap, delegate, blocking, flood])],
        agent=Agent(model="bench/model"),
        close_grace=0,
    )


def show(**figures):
    print(json.dumps({name: round(value, 4) if isinstance(value, float) else value for name, value in figures.items()}))
    sys.stdout.flush()


async def ask(harness, name, content="lookup"):
    return await (await harness.conversation(name)).ask(content)


async def first_answer(store, _):
    began = now()
    async with harness_on(store) as harness:
        require((await ask(harness, f"new-{os.getpid()}")).text, "done", "the answer")
        show(open_and_answer_ms=1000 * (now() - began), peak_rss_mb=memory_kb("VmHWM") / 1024)


async def large_store(store, count):
    """Opening and answering, in new processes, on an empty store and on many conversations of an entry each."""

    async def fill(harness, number):
        await (await harness.conversation(f"chat-{number}")).write("." * 100, kind="user")

    for total in (0, count or 1_000_000):
        async with harness_on(store) as harness:
            for start in range(0, total, 500):
                await asyncio.gather(*(fill(harness, number) for number in range(start, min(start + 500, total))))
        command = [sys.executable, __file__, "first-answer", "--store", store]
        lines = [json.loads(subprocess.check_output(command)) for _ in range(5)]
        middle = sorted(lines, key=lambda line: line["open_and_answer_ms"])[2]
        show(conversations=total, disk_mb=os.path.getsize(store) / 2**20, **middle)


async def volume(store, _):
    """Long streamed answers and long tool output."""
    storage = MeteredSqlite(store)
    async with harness_on(storage) as harness:
        for content in ("flood 25", "flood 50", "flood 100", "stream 256", "stream 512", "stream 1024"):
            began, cpu, storage.written = now(), time.process_time(), 0
            answer = await ask(harness, content, content)
            word, amount = content.split()
            require(len(answer.text), int(amount) * 1024 if word == "stream" else 4, "the answer's length")
            figures = {"seconds": now() - began, "cpu_seconds": time.process_time() - cpu}
            what = f"{amount} KiB answer" if word == "stream" else f"{amount} MiB output"
            show(what=what, **figures, written_kb=storage.written // 1024, peak_rss_mb=memory_kb("VmHWM") / 1024)


async def burst(store, count):
    """An abort and a watcher on another conversation while a burst is served, and the loop's worst stall."""
    stalls, collections = [], []

    async def tick():
        while True:
            began = now()
            await asyncio.sleep(0.001)
            stalls.append(now() - began - 0.001)

    def note_collection(phase, _):
        collections.append(now() if phase == "start" else now() - collections.pop())

    async with harness_on(store) as harness:
        chats = await asyncio.gather(*(harness.conversation(str(number)) for number in range(count or 10_000)))
        other = await harness.conversation("other")
        stuck = await other.submit("hang")
        async with other.watch() as frames:
            await anext(frames)
            gc.callbacks.append(note_collection)
            ticker, began = asyncio.create_task(tick()), now()
            await asyncio.sleep(0)
            asks = asyncio.gather(*(chat.ask("lookup") for chat in chats))
            await asyncio.sleep(0.01)
            submitted, stalled_by_submitting = now(), len(stalls)
            aborting = asyncio.create_task(other.abort())
            await anext(frames)
            seen = now()
            await aborting
            aborted = now()
            require((await stuck.wait()).reason, "aborted", "the aborted input")
        require({answer.text for answer in await asks}, {"done"}, "the answers")
        ticker.cancel()
        show(
            submissions=len(chats),
            seconds=now() - began,
            abort_ms=1000 * (aborted - submitted),
            watcher_ms=1000 * (seen - submitted),
            stall_while_submitting_ms=1000 * max(stalls[:stalled_by_submitting], default=0.0),
            worst_later_stall_ms=1000 * max(stalls[stalled_by_submitting:]),
            longest_garbage_collection_ms=1000 * max(collections),
        )


async def soak(store, minutes):
    """Mixed load at a steady pace: tools, threads, sleeps, subagents, streams, aborts, forks and compactions."""
    runs, end = 0, now() + 60 * (minutes or 30)

    async def user(harness, chance):
        nonlocal runs
        chat = await harness.conversation()
        while now() < end:
            roll = chance.random()
            if roll < 0.02:
                chat = await (chat.fork() if roll < 0.005 else harness.conversation())
            elif roll < 0.07:
                await chat.submit("hang")
                await asyncio.sleep(0.01)
                await chat.abort()
            else:
                async with chat.watch():
                    await chat.ask(chance.choice(["lookup", "lookup", "nap", "delegate", "blocking", "stream 1"]))
            runs += 1
            await asyncio.sleep(chance.random())

    async with harness_on(store, context_window=4000) as harness:
        began, users = now(), asyncio.gather(*(user(harness, random.Random(seed)) for seed in range(40)))
        while not (await asyncio.wait([users], timeout=(end - began) / 10))[0]:
            show(
                minute=round((now() - began) / 60, 1),
                runs=runs,
                rss_mb=memory_kb("VmRSS") / 1024,
                open_files=len(os.listdir("/proc/self/fd")),
                wal_mb=Path(f"{store}-wal").stat().st_size / 2**20,
            )
        await users


def main():
    benchmarks = {each.__name__.replace("_", "-"): each for each in (large_store, first_answer, volume, burst, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("amount", type=int, nargs="?", help="conversations, submissions or minutes")
    parser.add_argument("--store", help="by default, a new SQLite file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(benchmarks[options.benchmark](options.store or f"{folder}/store.db", options.amount))


if __name__ == "__main__":
    main()
