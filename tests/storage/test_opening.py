import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from repertory.storage import (
    JsonlStorage,
    MemoryStorage,
    PostgresStorage,
    SqliteStorage,
    StorageError,
    StorageLocked,
    StorageRejected,
    opened,
    storage_for,
)
from repertory.storage.values import pack

ONE, TWO = pack(1), pack(2)


@pytest.mark.parametrize(
    ("address", "backend"),
    [
        ("agents.db", SqliteStorage),
        (Path("jsonl:odd.db"), SqliteStorage),
        ("./redis:odd.db", SqliteStorage),
        ("memory:", MemoryStorage),
        ("jsonl:agents", JsonlStorage),
        ("postgresql://127.0.0.1:1/agents", PostgresStorage),
        (" Postgres://127.0.0.1:1/agents\n", PostgresStorage),
    ],
)
def test_an_address_picks_its_back_end_without_touching_anything(address, backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert type(storage_for(address)) is backend
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("store", "options", "message"),
    [
        ("", {}, "empty"),
        (":memory:", {}, '"memory:"'),
        ("memory:a", {}, "no name"),
        ("agents.db\r", {}, "line break"),
        ("postgresql://user:hunter2@127.0.0.1:1/a\0?schema=b", {}, "NUL"),
        ("jsonl:", {}, "needs a directory"),
        ("redis://user:hunter2@127.0.0.1", {}, 'scheme "redis:"'),
        ("host=127.0.0.1 password=hunter2", {}, "as a URL"),
        ("postgresql://user:hunter2@x@127.0.0.1:1/a", {}, "%40"),
        ("postgresql://user:a/hunter2@127.0.0.1:1/a", {}, "percent-encode"),
        ("postgresql://user:hunter2%zz@127.0.0.1:1/a", {}, "percent-encode"),
        ("postgresql://127.0.0.1:1/a?schema=a%22b", {}, "schema's name"),
        ("memory:", {"durability": "power"}, "cannot apply"),
        ("memory:", {"read_only": True}, "cannot apply"),
        ("a.db", {"durability": "full"}, '"process" or "power"'),
        ("a.db", {"lock_timeout": -1}, "zero or more"),
        ("a.db", {"partition": 1}, "Only PostgreSQL"),
        (MemoryStorage(), {"durability": "power"}, "already made"),
        (None, {}, "not a store"),
        (MemoryStorage, {}, "not a store"),
    ],
)
def test_a_bad_address_or_option_is_explained_without_its_password(store, options, message):
    with pytest.raises((ValueError, TypeError), match=message) as raised:
        storage_for(store, **options)
    assert "hunter2" not in f"{raised.value} {raised.value.__context__}"


async def test_a_path_may_hold_any_character(tmp_path):
    path = tmp_path / "new folder" / "a?mode=memory #%41 é.db"
    async with opened(storage_for(path)) as store:
        await store.commit({"a": ONE})
    assert path.stat().st_size > 0


@pytest.mark.parametrize("scheme", ["", "jsonl:"])
async def test_the_lock_holds_through_links_and_relative_paths(scheme, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with opened(storage_for(f"{scheme}{tmp_path}/folder/store")):
        os.symlink("folder/store", "link")
        os.symlink("folder", "linked-folder")
        for path in ["folder/store", "link", "linked-folder/store", "folder/../folder/store"]:
            with pytest.raises(StorageLocked):
                await storage_for(scheme + path).open()


HOLDER = """
import asyncio, os, subprocess, sys
from repertory.storage import storage_for

async def main():
    store = storage_for(sys.argv[1])
    await store.open()
    await store.commit({"a": b"\\x01"})
    subprocess.Popen(["cat"], close_fds=False)
    if os.fork() == 0:
        print("forked", flush=True)
    sys.stdin.read()
    os._exit(0)

asyncio.run(main())
"""


async def test_the_lock_dies_with_its_process_though_its_children_live(address):
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, address], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline() == b"forked\n"
        with pytest.raises(StorageLocked):
            await storage_for(address).open()
        holder.send_signal(signal.SIGKILL)
        async with opened(storage_for(address, lock_timeout=20)) as store:
            assert await store.get(["a"]) == [ONE]


async def test_a_standby_waits_for_the_lock(address):
    standby = storage_for(address, lock_timeout=30)
    async with opened(storage_for(address)) as first:
        waiting = asyncio.create_task(standby.open())
        with pytest.raises(StorageLocked):
            await storage_for(address, lock_timeout=0.1).open()
        await first.commit({"a": ONE})
        assert not waiting.done()
    await waiting
    assert await standby.get(["a"]) == [ONE]
    await standby.close()


@pytest.mark.parametrize("loop_turns", [1, 3, 10, 100])
async def test_a_cancelled_opening_frees_the_lock(address, loop_turns):
    store = storage_for(address)
    opening = asyncio.create_task(store.open())
    for _ in range(loop_turns):
        await asyncio.sleep(0)
    opening.cancel()
    await asyncio.wait([opening])
    await store.close()
    async with opened(storage_for(address, lock_timeout=10)) as again:
        await again.commit({"a": ONE})


async def test_a_reader_follows_a_live_writer_and_cannot_write(address):
    async with opened(storage_for(address)) as writer, opened(storage_for(address, read_only=True)) as reader:
        await writer.commit({"a": ONE, "b": ONE})
        assert await reader.get(["a"]) == [ONE]
        async with reader.snapshot() as snapshot:
            await writer.commit({"a": TWO, "b": None})
            assert await reader.scan("a", "z", 9) == [("a", TWO)]
            assert await snapshot.scan("a", "z", 9) == [("a", ONE), ("b", ONE)]
        await writer.reclaim()
        await writer.commit({"c": ONE})
        assert await reader.scan("a", "z", 9) == [("a", TWO), ("c", ONE)]
        for refused in (reader.commit({"d": ONE}), reader.reclaim()):
            with pytest.raises(StorageRejected, match="read_only"):
                await refused


async def test_reading_creates_no_store(address, tmp_path):
    for _ in range(2):
        with pytest.raises(StorageError, match="There is no store"):
            await storage_for(address, read_only=True).open()
    assert not list(tmp_path.iterdir())


async def test_a_directory_and_a_file_are_not_mistaken_for_each_other(tmp_path):
    (tmp_path / "file").write_text("text")
    with pytest.raises(StorageError, match="is a directory"):
        await storage_for(tmp_path).open()
    with pytest.raises(StorageError, match="is a file"):
        await storage_for(f"jsonl:{tmp_path}/file").open()
