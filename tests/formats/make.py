"""Writes a set of stores for tests/formats/ to keep: PYTHONPATH=tests python -m formats.make v2

A released set is never written again, since it stands for what users have on their disks.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import shutil
import subprocess
import tempfile
from pathlib import Path

from repertory.extensions.testing import FaultyStorage
from repertory.storage import StorageError, export_store, import_store, opened, search_entries, storage_for
from repertory.storage.backend import FORMAT
from support.postgres import find_binaries, running_server

from .story import tell, tell_in_a_cluster

HERE = Path(__file__).parent
SETS = sorted(HERE.glob("v*"))


def format_numbers():
    return dict.fromkeys(["sqlite", "jsonl", "postgres", "export"], FORMAT)


class Mirrored:
    """Commits to several stores, so that each has the same rows by the same history."""

    def __init__(self, *stores):
        self.stores = stores
        self.get, self.scan = stores[0].get, stores[0].scan

    async def open(self):
        for each in self.stores:
            await each.open()

    async def commit(self, batch):
        for each in self.stores:
            await each.commit(batch)

    async def close(self):
        for each in self.stores:
            await each.close()


async def write_set(folder, server):
    postgres_url, cluster_url = server.new_database(), server.new_database()
    database = storage_for(folder / "store.sqlite")
    known = await tell(Mirrored(database, storage_for(f"jsonl:{folder}/jsonl"), storage_for(postgres_url)))
    async with opened(database):
        await anext(search_entries(database, "cafe"))  # The first search adds the tables of the word index.
        await export_store(database, folder / "export.jsonl")
    await write_unfinished_import(folder)
    (folder / "postgres.sql").write_text(dump(postgres_url))
    await tell_in_a_cluster(cluster_url)
    (folder / "cluster.sql").write_text(dump(cluster_url))
    (folder / "expected.json").write_text(json.dumps({"formats": format_numbers(), **known}, indent=1) + "\n")
    for lock in folder.rglob("*lock"):
        lock.unlink()


async def write_unfinished_import(folder):
    target = FaultyStorage(storage_for(f"jsonl:{folder}/unfinished-import"))
    target.fail("before", skip=1)
    async with opened(target):
        with contextlib.suppress(StorageError):
            await import_store(folder / "export.jsonl", target)


def dump(url):
    """Plain statements, with nothing that only psql or this version of the server would take."""
    options = ["--schema=repertory", "--rows-per-insert=1000", "--no-owner", "--no-privileges"]
    options.append("--no-unlogged-table-data")  # The members of a cluster, and their addresses.
    text = subprocess.check_output([find_binaries() / "pg_dump", *options, url], text=True)
    return "".join(line for line in text.splitlines(True) if not line.startswith(("\n", "--", "\\", "SET ", "SELECT ")))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the set's folder: v and its format, as in v2, or v1-2 for a second set")
    parser.add_argument("--overwrite", action="store_true", help="replace a set that no release has written")
    options = parser.parse_args(arguments)
    target = HERE / options.name
    if not options.name.startswith("v") or target.parent != HERE:
        parser.error("a set's name starts with v and has no slash")
    if target.exists() and not options.overwrite:
        parser.error(f"{options.name} exists and was left as it is. Give a new name or, if unreleased, --overwrite")
    logging.disable(logging.ERROR)  # The story has faults and crashes on purpose.
    with tempfile.TemporaryDirectory() as scratch, running_server() as server:
        (folder := Path(scratch, "set")).mkdir()
        asyncio.run(write_set(folder, server))
        if target.exists():
            shutil.rmtree(target)
        shutil.copytree(folder, target, copy_function=shutil.copyfile)


if __name__ == "__main__":
    main()
