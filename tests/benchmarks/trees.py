"""Times deep and wide trees on SQLite: `PYTHONPATH=tests python tests/benchmarks/trees.py [DEPTH WIDTH]`."""

import asyncio
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from support.big_trees import big_harness, branch, until_parked, wake_all


@contextmanager
def timed(label):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(f"  {label}: {time.perf_counter() - wall:.2f} s ({time.process_time() - cpu:.2f} s of CPU)", flush=True)


async def measure(store, start, leaves):
    for ending in ("complete", "abort"):
        async with big_harness(store) as harness:
            chat = await harness.conversation()
            with timed("build"):
                root = await until_parked(harness, leaves, start(chat))
        with timed(f"reopen and {ending}"):
            async with harness:
                await (wake_all(harness) if ending == "complete" else chat.abort())
                ended = await root.wait()
        outcome = getattr(ended, "outcome", None) or ended.reason or "completed"
        assert outcome == {"complete": "completed", "abort": "aborted"}[ending], ended


async def main(depth=1000, width=10_000):
    shapes = {
        f"Tasks, {depth:,} deep": (lambda chat: chat.start(branch, [1] * depth), 1),
        f"Tasks, {width:,} wide": (lambda chat: chat.start(branch, [width]), width),
        f"Subagents, {depth:,} deep": (lambda chat: chat.submit(str(depth)), 1),
    }
    for label, (start, leaves) in shapes.items():
        print(label)
        with tempfile.TemporaryDirectory() as folder:
            await measure(Path(folder, "trees.db"), start, leaves)


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
