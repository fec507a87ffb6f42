"""Does a long conversation cost more to open and answer than a short one? Exits with 1 if it does, by over 1.5x.

python tests/benchmarks/history.py                 # 1,000 entries against 100,000, on SQLite
python tests/benchmarks/history.py --long 20000    # quicker

Both are grown by asking, with compaction on. Each sample is a new process on a copy of the store.
"""

import argparse
import asyncio
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table

from repertory.actors import Agent, Entry, Harness
from repertory.extensions import Scripted

WINDOW = 16_000
LATER_ANSWERS = 300
LIMIT = 1.5
TEXT = "Some words of the length that a chat message has, with nothing in them that matters. " * 2


def harness_on(path):
    provider = Scripted(lambda request: TEXT, context_window=WINDOW)
    return Harness(path, providers={"scripted": provider}, agent=Agent("scripted/model", "Be brief."))


async def grow(path, entries):
    kinds = []
    async with harness_on(path) as harness:
        harness.subscribe(lambda event: isinstance(event, Entry) and kinds.append(event.kind))
        chat = await harness.root()
        while len(kinds) < entries:
            await chat.ask(TEXT)
        # Both end just before a compaction would begin, so that each has as much context to load.
        while (await anext(chat.entries(reverse=True))).data.get("usage", {}).get("input_tokens", 0) < 0.65 * WINDOW:
            await chat.ask(TEXT)
    return f"{len(kinds):,} entries, {kinds.count('compaction'):,} compactions, {path.stat().st_size / 1e6:.1f} MB"


def peak_megabytes():
    # Not getrusage, whose peak a child inherits from its parent.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


async def sample(path):
    figures, start, wall, cpu = {}, peak_megabytes(), time.perf_counter(), time.process_time()

    def note(what, count):
        figures[f"{what}, ms"] = (time.perf_counter() - wall) * 1000 / count
        figures[f"{what}, CPU ms"] = (time.process_time() - cpu) * 1000 / count

    async with harness_on(path) as harness:
        chat = await harness.root()
        await chat.ask(TEXT)
        note("Open and answer", 1)
        wall, cpu = time.perf_counter(), time.process_time()
        for _ in range(LATER_ANSWERS):
            await chat.ask(TEXT)
        note("Each later answer", LATER_ANSWERS)
    return figures | {"Peak memory, MB": peak_megabytes(), "Of it since the imports, MB": peak_megabytes() - start}


def sample_in_new_process(store):
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy(store, folder)
        subprocess.run(["sync", copy], check=True)  # Or the store's first fsync would pay for the copying.
        return json.loads(subprocess.check_output([sys.executable, __file__, "--sample", copy]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--short", type=int, default=1000)
    parser.add_argument("--long", type=int, default=100_000)
    parser.add_argument("--samples", type=int, default=9)
    parser.add_argument("--sample", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.sample:
        print(json.dumps(asyncio.run(sample(options.sample))))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        stores = [Path(folder, "short.db"), Path(folder, "long.db")]
        for store, entries in zip(stores, (options.short, options.long), strict=True):
            print(asyncio.run(grow(store, entries)), flush=True)
        pairs = [[sample_in_new_process(store) for store in stores] for _ in range(options.samples)]
    table, ratios = Table("Median", f"{options.short:,}", f"{options.long:,}", "Ratio"), []
    for name in pairs[0][0]:
        short, long = (statistics.median(pair[side][name] for pair in pairs) for side in (0, 1))
        ratios.append(long / short)
        table.add_row(name, f"{short:.2f}", f"{long:.2f}", f"{long / short:.2f}")
    Console().print(table)
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
