"""Migrates a SQLite store of format 1, made of copies of the kept store's rows. Prints one JSON line."""

import argparse
import asyncio
import base64
import itertools
import json
import random
import re
import resource
import shutil
import tempfile
import time
from contextlib import closing
from pathlib import Path

import apsw

from repertory.storage import SqliteStorage, keys, opened
from repertory.storage.backend import checksum
from repertory.storage.values import pack

KEPT = Path(__file__).parents[1] / "formats/v1"
ID = re.compile(r"(?<![0-9A-Za-z])([cest]0_)[1-9a-f]([0-9a-f]+)")


def rows_of_copy(lines, copy):
    """The kept store's conversations under new ids and names."""
    renumbered = ID.sub(lambda found: found[1] + keys.ordinal(copy << 16 | int(found[2], 16)), lines)
    for row in map(json.loads, renumbered.split("\n")):
        yield row["key"] + f".{copy}" * row["key"].startswith("name/"), pack(row["value"])


def rows_with_an_image(copy, size):
    entry = keys.member_id("e", keys.conversation_id(0, copy << 16), 1)
    image = {"media_type": "image/png", "data": base64.b64encode(random.randbytes(size)).decode()}
    yield keys.entry(entry), pack({"id": entry, "seq": 1, "time": 0, "kind": "user", "data": {"images": [image]}})


def grow(path, size, image_bytes):
    lines = (KEPT / "export.jsonl").read_text().split("\n")[1:-2]
    own = "\n".join(line for line in lines if re.match(r'{"key":"name/|{"key":"[^"]*/[cest]0_', line))
    with closing(apsw.Connection(str(path))) as database:
        database.execute("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF").fetchall()
        for copy in itertools.takewhile(lambda _: path.stat().st_size < size, itertools.count(1)):
            new = rows_with_an_image(copy, image_bytes) if image_bytes else rows_of_copy(own, copy)
            with database:
                database.executemany("INSERT INTO rows VALUES (?, ?, ?)", ((k, checksum(k, b), b) for k, b in new))
        database.pragma("journal_mode", "wal")
        return database.execute("SELECT count(*) FROM rows").get


async def migrate(path):
    started, cpu = time.perf_counter(), time.process_time()
    async with opened(SqliteStorage(path)) as store:
        times = {"seconds": round(time.perf_counter() - started, 1), "cpu_seconds": round(time.process_time() - cpu, 1)}
        async with store.snapshot() as snapshot:
            return {**times, "rows_after": await snapshot.count()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=int, nargs="?", default=1000)
    parser.add_argument("--images", type=int, default=0, metavar="BYTES", help="fill it with images of this size")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copyfile(KEPT / "store.sqlite", Path(folder, "store.db"))
        rows = grow(path, options.megabytes * 1_000_000, options.images)
        figures = {"rows_before": rows, "bytes_before": path.stat().st_size, **asyncio.run(migrate(path))}
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(json.dumps({**figures, "bytes_after": path.stat().st_size, "peak_rss_mb": peak}))


if __name__ == "__main__":
    main()
