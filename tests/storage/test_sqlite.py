import asyncio
import shutil
import subprocess
import sys
import threading
from contextlib import closing

import apsw
import pytest

from repertory.storage import (
    SqliteStorage,
    StorageCorrupt,
    StorageError,
    StorageFormatError,
    StorageRejected,
    opened,
)
from repertory.storage.sqlite import store as sqlite
from repertory.storage.values import pack
from support.disks import SqliteDisk

ONE = pack(1)


def run_sql(path, sql):
    with closing(apsw.Connection(str(path))) as database:
        return database.execute(sql).fetchall()


@pytest.fixture
async def path(tmp_path):
    async with opened(SqliteStorage(tmp_path / "store.db")) as store:
        await store.commit({"a": ONE, "b": ONE, "c": ONE})
    return tmp_path / "store.db"


@pytest.mark.parametrize("change", ["body = x'02'", "body = 'text'", "body = NULL", "checksum = 7"])
async def test_a_damaged_row_fails_only_the_reads_that_reach_it(path, change):
    run_sql(path, f"UPDATE rows SET {change} WHERE key = 'b'")
    async with opened(SqliteStorage(path)) as store:
        assert await store.get(["a", "c"]) == [ONE, ONE]
        assert await store.scan("a", "z", 1) == [("a", ONE)]
        for read in (store.get(["b"]), store.get(["a", "b"]), store.scan("a", "z", 2)):
            with pytest.raises(StorageCorrupt) as raised:
                await read
            assert raised.value.key == "b"


async def test_the_checksum_covers_the_key(path):
    run_sql(path, "UPDATE rows SET key = 'd' WHERE key = 'b'")
    async with opened(SqliteStorage(path)) as store:
        with pytest.raises(StorageCorrupt):
            await store.get(["d"])


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("kind", ["text", "one byte", "another database", "newer"])
async def test_what_is_not_ours_to_read_is_refused_untouched(path, kind, read_only):
    if kind == "newer":
        run_sql(path, "PRAGMA user_version = 99")
    elif kind == "another database":
        path.unlink()
        run_sql(path, "CREATE TABLE rows (theirs)")
    else:
        path.write_text("x" if kind == "one byte" else "shopping list\n" * 100)
    before = path.read_bytes()
    with pytest.raises(StorageFormatError, match="format 99" if kind == "newer" else "not a Repertory store"):
        await SqliteStorage(path, read_only=read_only).open()
    assert path.read_bytes() == before


@pytest.mark.parametrize("durability", ["process", "power"])
async def test_the_log_stays_bounded_and_no_sync_runs_on_the_loop(tmp_path, monkeypatch, durability):
    monkeypatch.setattr(sqlite, "CHECKPOINT_PAGES", 20)
    disk = SqliteDisk(tmp_path)
    async with opened(disk.store(durability=durability)) as store:
        for number in range(400):
            await store.commit({f"row/{number % 50}": pack(f"{number:1000}")})
            assert (tmp_path / "store.db-wal").stat().st_size < 60 * sqlite.PAGE_BYTES
            if number > 200 and store._checkpoint:
                # The checkpoint ends, and copies the whole log, before the loop has heard of it.
                threading.Event().wait(0.005)
    assert disk.syncing_threads
    assert threading.current_thread() not in disk.syncing_threads


async def test_the_log_shrinks_again_after_a_long_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "CHECKPOINT_PAGES", 20)
    log = tmp_path / "store.db-wal"
    async with opened(SqliteStorage(tmp_path / "store.db")) as store:
        async with store.snapshot():
            for number in range(200):
                await store.commit({"a": pack(number)})
        assert log.stat().st_size > 200 * sqlite.PAGE_BYTES
        for number in range(100):
            await store.commit({"a": pack(number)})
        assert log.stat().st_size <= 60 * sqlite.PAGE_BYTES


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("durability", ["process", "power"])
@pytest.mark.parametrize(("fault", "outcome"), [(apsw.FullError, StorageRejected), (apsw.IOError, StorageError)])
async def test_a_full_disk_is_a_rejection_and_an_io_error_is_uncertain(tmp_path, durability, fault, outcome):
    def fail(name):
        raise fault

    disk = SqliteDisk(tmp_path)
    async with opened(disk.store(durability=durability)) as store:
        working, disk.before_write = disk.before_write, fail
        with pytest.raises(StorageError) as raised:
            await store.commit({"a": ONE})
        assert type(raised.value) is outcome
        disk.before_write = working
        await store.commit({"b": ONE})
        assert await store.get(["a", "b"]) == [None, ONE]


async def test_commits_go_on_while_a_checkpoint_waits_for_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "CHECKPOINT_PAGES", 20)
    disk, released = SqliteDisk(tmp_path), threading.Event()
    async with opened(disk.store(durability="process")) as store:
        disk.before_sync = lambda name: released.wait(30)
        try:
            async with asyncio.timeout(20):
                for number in range(30):
                    await store.commit({"a": pack(number)})
            assert store._checkpoint
        finally:
            released.set()


async def test_a_cancelled_count_lets_its_snapshot_close(path):
    loop, counting, released = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    def hold():
        loop.call_soon_threadsafe(counting.set)
        return not released.wait(30)

    async def count(store):
        async with store.snapshot() as snapshot:
            snapshot.connection.set_progress_handler(hold, 1)
            await snapshot.count()

    async with opened(SqliteStorage(path)) as store:
        task = asyncio.create_task(count(store))
        await counting.wait()
        task.cancel()
        loop.call_soon(released.set)  # After the task has heard of it.
        with pytest.raises(asyncio.CancelledError):
            await task


async def test_a_commit_kept_out_by_another_program_says_so(path):
    async with opened(SqliteStorage(path)) as store:
        with closing(apsw.Connection(str(path))) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(StorageRejected, match="Another program"):
                await store.commit({"d": ONE})
        assert await store.get(["d"]) == [None]


async def test_closing_syncs_although_a_reader_has_the_store_open(tmp_path):
    disk = SqliteDisk(tmp_path)
    writer = disk.store()
    await writer.open()
    async with opened(disk.store(read_only=True)) as reader:
        await writer.commit({"a": ONE})
        assert await reader.get(["a"]) == [ONE]
        await writer.close()
        survivor = disk.after_power_cut(tmp_path / "after")
    async with opened(SqliteStorage(survivor)) as store:
        assert await store.get(["a"]) == [ONE]


async def test_a_file_system_that_cannot_hold_a_log_is_refused(tmp_path):
    with pytest.raises(StorageError, match="cannot keep a write-ahead log"):
        await SqliteStorage(tmp_path / "store.db", vfs="unix-dotfile").open()


async def test_an_apps_connection_hooks_reach_only_its_own_connections(path, monkeypatch):
    def as_dictionaries(connection):
        hooked.append(connection)
        connection.row_trace = lambda cursor, row: dict(enumerate(row))

    hooked, hooks = [], [as_dictionaries]
    monkeypatch.setattr(apsw, "connection_hooks", hooks)
    async with opened(SqliteStorage(path)) as store, store.snapshot() as snapshot:
        await store.commit({"d": ONE})
        assert (await snapshot.get(["a"]), await store.check(), hooked) == ([ONE], [], [])
        hooks.append(hooked.append)
        apsw.connection_hooks.append(hooked.append)
        assert run_sql(":memory:", "SELECT 7") == [{0: 7}]
        assert len(hooked) == 3


WITHOUT_WRITE_ACCESS = """
import asyncio, subprocess, sys
from repertory.storage import SqliteStorage, StorageError, opened

folder, view = sys.argv[1:]
subprocess.run(["mount", "--bind", "-o", "ro", folder, view], check=True)

async def main():
    writer = SqliteStorage(f"{folder}/store.db")
    async with opened(SqliteStorage(f"{view}/store.db", read_only=True)) as reader:
        assert await reader.get(["a"]) == [b"\\x01"]
        async with reader.snapshot() as snapshot:
            async with opened(writer):
                await writer.commit({"a": b"\\x02"})
            try:
                await snapshot.get(["a"])
            except StorageError as error:
                print(error)
        assert await reader.get(["a"]) == [b"\\x02"]
        async with opened(writer):
            await writer.commit({"a": b"\\x03"})
            assert await reader.get(["a"]) == [b"\\x03"]

asyncio.run(main())
"""


def test_a_reader_without_write_access_never_goes_stale(path, tmp_path_factory):
    private, view = ["unshare", "--map-root-user", "--mount"], tmp_path_factory.mktemp("view")
    trial = [*private, "mount", "--bind", "-o", "ro", path.parent, view]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("a read-only view of a folder needs a Linux mount namespace")
    printed = subprocess.check_output([*private, sys.executable, "-c", WITHOUT_WRITE_ACCESS, path.parent, view])
    assert b"A writer changed" in printed


async def test_finding_a_small_row_reads_no_large_neighbour(tmp_path):
    async with opened(store := SqliteStorage(tmp_path / "store.db")):
        await store.commit({f"row/{number:02}": pack("x" * (number % 2) * 500_000) for number in range(20)})
    async with opened(store), store.snapshot() as snapshot:
        assert await snapshot.get([f"row/{number:02}" for number in range(0, 20, 2)]) == [pack("")] * 10
        assert snapshot.connection.status(apsw.SQLITE_DBSTATUS_CACHE_MISS)[0] < 30
