"""Does a page of failures take longer in a large store than in a small one? Exits with 1 if it does, by over 2x.

python tests/benchmarks/failures.py                  # 1,000 runs against 1,000,000, on SQLite. It needs 2 GB of disk
python tests/benchmarks/failures.py --large 100000   # quicker

One conversation has ten real runs, of which the last fails. A store is filled with copies of its rows, each under
another id and a second later. Each sample is a new opening, with an empty cache, and the two stores take turns.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

from repertory.actors import Agent, Harness, ModelError
from repertory.extensions import Scripted
from repertory.extensions.testing import FakeClock
from repertory.storage import MemoryStorage, keys, opened, storage_for, verify
from repertory.storage.values import pack

RUNS_EACH, PAGE, SAMPLES, LIMIT = 10, 100, 15, 2
FIRST = 0x1000000
"""Numbers from here on have one length, so that a copy needs no decoding."""
FILTERS = {
    "status": {"status": "failed"},
    "status and metadata": {"status": "failed", "metadata": {"tenant": "acme"}},
    "reason": {"reason": "model_error"},
}


def reply(request):
    if request.messages[-1].text == "fail":
        raise ModelError("The model is down.")
    return "Dry."


async def template(clock):
    store = MemoryStorage()
    async with opened(store):
        await store.commit({keys.CLOCK: pack({"seq": 0, "next": FIRST})})
    async with Harness(store, providers={"test": Scripted(reply)}, agent=Agent("test/any"), clock=clock) as harness:
        chat = await harness.conversation(metadata={"tenant": "acme"})
        for text in ["Rain?"] * (RUNS_EACH - 1) + ["fail"]:
            await (await chat.submit(text)).wait()
        return chat.id[1:], dict(await store.scan("", "~", 1000))


async def fill(path, runs):
    number, rows = await template(clock := FakeClock())
    own, then = {key: body for key, body in rows.items() if number in key}, clock.now()
    batch = {key: body for key, body in rows.items() if key not in own} | {
        keys.CLOCK: pack({"seq": 99, "next": 2 * FIRST})
    }
    async with opened(storage_for(path, durability="process")) as store:
        for copy in range(runs // RUNS_EACH):
            new = keys.conversation_id(0, FIRST + copy)[1:]
            in_keys = keys.millisecond(then), keys.millisecond(then + copy)
            in_bodies = pack(then), pack(then + copy)
            for key, body in own.items():
                changed = body.replace(number.encode(), new.encode()).replace(*in_bodies)
                batch[key.replace(number, new).replace(*in_keys)] = changed
            if len(batch) > 50_000:
                await store.commit(batch)
                batch = {}
        await store.commit(batch)
        if runs <= 1000:
            assert await verify(store) == []


async def page(path, wanted):
    async with Harness(path) as harness:
        began, cpu, runs = time.perf_counter(), time.process_time(), harness.runs(**wanted)
        found = [await anext(runs) for _ in range(PAGE)]
        took = time.perf_counter() - began, time.process_time() - cpu
    assert all(each.status == "failed" and each.retryable for each in found)
    return took


async def main(small, large, folder):
    paths = {runs: Path(folder) / f"{runs}.db" for runs in (small, large)}
    for runs, path in paths.items():
        await fill(path, runs)
        print(f"{runs:,} runs take {path.stat().st_size / 1e6:,.1f} MB.", flush=True)
    worst = 0
    for name, wanted in FILTERS.items():
        samples = [[await page(path, wanted) for path in paths.values()] for _ in range(SAMPLES)]
        for place, measure in enumerate(("elapsed", "CPU")):
            few, many = (1000 * statistics.median(each[which][place] for each in samples) for which in (0, 1))
            print(f"{PAGE} failures by {name}, {measure}: {few:.1f} ms and {many:.1f} ms, {many / few:.2f}x")
            worst = max(worst, many / few)
    return int(worst > LIMIT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--small", type=int, default=1000)
    parser.add_argument("--large", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(asyncio.run(main(arguments.small, arguments.large, scratch)))
