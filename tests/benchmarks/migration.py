"""Migrates a SQLite store of format 1, made of copies of the kept store's rows. Prints one JSON line."""

import argparse
import asyncio
import json
import resource
import shutil
import tempfile
import time
from contextlib import closing
from pathlib import Path

import apsw

from repertory.storage import SqliteStorage, opened
from repertory.storage.backend import checksum


def grow(path, size):
    with closing(apsw.Connection(str(path))) as database:
        database.execute("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF").fetchall()
        rows, copies = database.execute("SELECT key, body FROM rows").fetchall(), 0
        while path.stat().st_size < size:
            new = ((f"{key}.{copies + each:08}", body) for key, body in rows for each in range(50))
            with database:
                database.executemany("INSERT INTO rows VALUES (?, ?, ?)", ((k, checksum(k, b), b) for k, b in new))
            copies += 50
        database.pragma("journal_mode", "wal")
    return len(rows) * (copies + 1)


async def migrate(path, rows):
    started, cpu = time.perf_counter(), time.process_time()
    async with opened(SqliteStorage(path)) as store:
        times = {"seconds": round(time.perf_counter() - started, 1), "cpu_seconds": round(time.process_time() - cpu, 1)}
        async with store.snapshot() as snapshot:
            assert await snapshot.count() == rows
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=int, nargs="?", default=1000)
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copyfile(Path(__file__).parents[1] / "formats/v1/store.sqlite", Path(folder, "store.db"))
        rows = grow(path, parser.parse_args().megabytes * 1_000_000)
        figures = {"rows": rows, "bytes_before": path.stat().st_size, **asyncio.run(migrate(path, rows))}
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(json.dumps({**figures, "bytes_after": path.stat().st_size, "peak_rss_mb": peak}))


if __name__ == "__main__":
    main()
