"""Measures back ends on commits shaped like a run's.

python tests/benchmarks/storage.py                       # memory, SQLite and JSONL, in a temporary folder
python tests/benchmarks/storage.py postgresql://…        # any empty store; its rows are deleted afterwards
python tests/benchmarks/storage.py --factory my_app:make # a function that returns your own Storage
"""

import argparse
import asyncio
import pkgutil
import random
import tempfile
import time

from rich.console import Console
from rich.table import Table

from repertory.storage import keys, opened, storage_for
from repertory.storage.protocol import pages
from repertory.storage.values import pack

STEPS = 5
RECORD, INDEX = pack({"text": "x" * 140}), pack(True)


def conversation_of(run):
    return keys.conversation_id(0, run + 1)


def batch_of(run, step):
    """One of a run's commits: an entry is added, and one task hands over to the next."""
    conversation = conversation_of(run)
    task, last = (keys.member_id("t", conversation, number) for number in (step + 1, step))
    batch = {
        keys.CLOCK: pack([run, step]),
        keys.conversation(conversation): pack({"step": step, "text": "x" * 100}),
        keys.entry(keys.member_id("e", conversation, step)): RECORD,
    }
    if step > 0:
        batch |= {keys.task(last): pack("terminal"), keys.live(conversation) + last: None, keys.READY + last: None}
    if step < STEPS - 1:
        batch |= {keys.task(task): RECORD, keys.live(conversation) + task: INDEX, keys.READY + task: INDEX}
    return batch


def group_of(runs, step):
    return {key: body for run in runs for key, body in batch_of(run, step).items()}


async def per_second(work, items):
    start = time.perf_counter()
    for item in items:
        await work(item)
        await asyncio.sleep(0)
    return len(items) / (time.perf_counter() - start)


async def measure(store, runs):
    async def get(run):
        assert (await store.get([keys.conversation(conversation_of(run))]))[0]

    async def scan(run):
        prefix = keys.members("entry", "e", conversation_of(run))
        assert len(await store.scan(prefix, keys.end_of(prefix), 100)) == STEPS

    single = [batch_of(run, step) for run in range(runs) for step in range(STEPS)]
    groups = [group_of(range(run, run + 250), step) for run in range(runs, 11 * runs, 250) for step in range(STEPS)]
    sample = random.Random(0).choices(range(11 * runs), k=2 * runs)
    async with opened(store):
        if await store.scan("", keys.end_of(""), 1):
            raise SystemExit(f"{store!r} has rows. Give an empty store.")
        figures = {
            "commits/s": await per_second(store.commit, single),
            "rows/s in groups": await per_second(store.commit, groups) * sum(map(len, groups)) / len(groups),
            "gets/s": await per_second(get, sample),
            "scans/s": await per_second(scan, sample),
        }
    start = time.perf_counter()
    async with opened(store):
        figures["ms to open"] = 1000 * (time.perf_counter() - start)
        async for page in pages(store, ""):
            await store.commit({key: None for key, _ in page})
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("addresses", nargs="*")
    parser.add_argument("--factory", action="append", default=[], metavar="MODULE:FUNCTION")
    parser.add_argument("--durability", choices=["process", "power"], default="process")
    parser.add_argument("--runs", type=int, default=1000, help="runs one at a time; ten times as many go in groups")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        usual = ["memory:"] * (options.durability == "process") + [f"{folder}/store.db", f"jsonl:{folder}/store"]
        addresses = options.addresses or ([] if options.factory else usual)
        stores = [storage_for(address, durability=options.durability) for address in addresses]
        stores += [pkgutil.resolve_name(factory)() for factory in options.factory]
        results = [asyncio.run(measure(store, options.runs)) for store in stores]
    table = Table("back end", *results[0])
    for store, figures in zip(stores, results, strict=True):
        table.add_row(type(store).__name__, *(f"{figure:,.0f}" for figure in figures.values()))
    Console().print(table)


if __name__ == "__main__":
    main()
