"""One workload of actors or workflows, through the public API with default settings. Prints one JSON line.

asks           N asks, one after another, over 100 keys. Each adds 1 to a stored counter.
asks-parallel  The same over 1,000 keys, from 500 callers.
steps          N workflows at once, of 10 steps each.
idle-actors    N actors get one message each. Then a new process opens the store, and asks 100 of them.
long-workflow  One workflow of N steps, each followed by a sleep.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass

from workloads import memory_kb, now, require

from repertory.actors import Actor, Extension, Harness, handler, task

SIZES = {"asks": 2000, "asks-parallel": 5000, "steps": 200, "idle-actors": 1000, "long-workflow": 500}
STEPS = 10
steps_run = Counter()


@dataclass
class Count:
    value: int = 0


class Tally(Actor[Count]):
    @handler
    async def add(self) -> int:
        self.state.value += 1
        return self.state.value


async def step(value: int) -> int:
    steps_run["step"] += 1
    return value + 1


@task
async def chain(ctx, value: int) -> int:
    for _ in range(STEPS):
        value = await ctx.step(step, value)
    return value


@task
async def marathon(ctx, length: int) -> int:
    value = 0
    for _ in range(length):
        value = await ctx.step(step, value)
        await ctx.sleep(0.001)
    return value


async def spread(call, total, callers):
    results = [None] * total

    async def caller(first):
        for number in range(first, total, callers):
            results[number] = await call(number)

    await asyncio.gather(*map(caller, range(callers)))
    return results


async def result_of(harness, definition, given, key):
    return (await (await (await harness.root()).start(definition, given, key=key)).wait()).result


async def timed(work):
    began, cpu = now(), time.process_time()
    result = await work
    return result, {"seconds": round(now() - began, 4), "cpu_seconds": round(time.process_time() - cpu, 4)}


async def asks(harness, n, keys, callers):
    replies, fields = await timed(spread(lambda i: harness.actor(Tally, f"key-{i % keys}").ask(Tally.add), n, callers))
    require(replies, [i // keys + 1 for i in range(n)], "the replies")
    stored = [(await harness.actor(Tally, f"key-{key}").state()).value for key in range(min(n, keys))]
    require(sum(stored), n, "the sum of the counters")
    return fields


async def steps(harness, n):
    results, fields = await timed(spread(lambda i: result_of(harness, chain, 100 * i, f"chain-{i}"), n, n))
    require((results, steps_run["step"]), ([100 * i + STEPS for i in range(n)], STEPS * (n + 1)), "results and steps")
    return fields


async def long_workflow(harness, n):
    result, fields = await timed(result_of(harness, marathon, n, "marathon"))
    require((result, steps_run["step"]), (n, n + STEPS), "the result and the steps")
    return fields | {"ms_per_step": round(1000 * fields["seconds"] / n, 3)}


async def idle_actors(harness, n):
    async def create(first):
        for number in range(first, n, 500):
            require(await harness.actor(Tally, f"key-{number}").ask(Tally.add), 1, "a first reply")

    return (await timed(asyncio.gather(*map(create, range(500)))))[1]


async def wake_some(harness, n):
    replies = [await harness.actor(Tally, f"key-{key}").ask(Tally.add) for key in range(0, n, n // 100)]
    require(set(replies), {2}, "the second replies")
    return {"reopened_rss_mb": round(memory_kb("VmRSS") / 1024, 1)}


WORKLOADS = {
    "asks": lambda harness, n: asks(harness, n, 100, 1),
    "asks-parallel": lambda harness, n: asks(harness, n, 1000, 500),
    "steps": steps,
    "long-workflow": long_workflow,
    "idle-actors": idle_actors,
    "wake-some": wake_some,
}


async def measure(workload, n, store, durability):
    counting = Extension("counting", actors=[Tally], tasks=[chain, marathon])
    async with Harness(store, extensions=[counting], durability=durability) as harness:
        await spread(lambda i: harness.actor(Tally, f"warm-{i}").ask(Tally.add), 100, 20)
        await result_of(harness, chain, 0, "warm")
        fields = await WORKLOADS[workload](harness, n)
    return fields | {"peak_rss_mb": round(memory_kb("VmHWM") / 1024, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("n", type=int, nargs="?")
    parser.add_argument("--store", help="by default, a new SQLite file")
    parser.add_argument("--durability", choices=["process", "power"], default="power")
    options = parser.parse_args()
    n = options.n or SIZES[options.workload]
    with tempfile.TemporaryDirectory() as folder:
        store = options.store or f"{folder}/store.db"
        fields = asyncio.run(measure(options.workload, n, store, options.durability))
        if options.workload == "idle-actors":
            command = [sys.executable, __file__, "wake-some", str(n), "--store", store]
            fields["reopened_rss_mb"] = json.loads(subprocess.check_output(command))["reopened_rss_mb"]
    rate = {"per_second": round(n / fields["seconds"], 1)} if "seconds" in fields else {}
    print(json.dumps({"peer": "repertory", "workload": options.workload, "n": n, **rate, **fields}))


if __name__ == "__main__":
    main()
