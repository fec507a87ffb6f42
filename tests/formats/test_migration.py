"""From format 1 to today's, on every back end."""

import asyncio
import itertools
import json
import multiprocessing
import os
import shutil
import signal
import stat
import sys
import threading
import tracemalloc
from contextlib import closing
from pathlib import Path

import apsw
import pytest

from repertory.storage import (
    StorageCorrupt,
    StorageError,
    backup,
    export_store,
    import_store,
    migration,
    opened,
    storage_for,
    verify,
)
from repertory.storage.backend import FORMAT, checksum
from repertory.storage.sqlite import migration as sqlite_migration
from repertory.storage.transfer import all_rows
from repertory.storage.values import pack
from support.postgres import run_sql

KEPT = Path(__file__).parent / "v1"
IN_FILES = pytest.mark.parametrize("old", ["sqlite", "jsonl"], indirect=True)
SQLITE = pytest.mark.parametrize("old", ["sqlite"], indirect=True)


class Old:
    """A copy of a kept store of format 1."""

    def __init__(self, kind, folder, url):
        self.kind, self.folder, self.path = kind, folder, folder / "store"
        self.address = url or {"sqlite": "", "jsonl": "jsonl:"}[kind] + str(self.path)
        self.partitions = [1, 0] if kind == "cluster" else [None]
        self.restore()

    def restore(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        if self.kind == "sqlite":
            shutil.copyfile(KEPT / "store.sqlite", self.path)
        elif self.kind == "jsonl":
            shutil.copytree(KEPT / "jsonl", self.path)
        else:
            self.sql("DROP SCHEMA IF EXISTS repertory CASCADE;" + (KEPT / f"{self.kind}.sql").read_text())

    def sql(self, statement):
        if self.kind != "sqlite":
            return run_sql(self.address, statement)
        with closing(apsw.Connection(str(self.path))) as database:
            return database.execute(statement).fetchall()

    def store(self, **options):
        return storage_for(self.address, **{"partition": self.partitions[0], "lock_timeout": 30, **options})

    def format(self):
        if self.kind == "jsonl":
            return json.loads((self.path / "commits.jsonl").read_bytes().splitlines()[0])["format"]
        return self.sql("PRAGMA user_version" if self.kind == "sqlite" else "TABLE repertory.repertory_format")[0][0]

    def files(self):
        found = [each for each in self.folder.rglob("*") if each.is_file()]
        return {each.name: each.read_bytes() for each in found if not each.name.endswith(("lock", "-wal", "-shm"))}

    async def rows(self, **options):
        rows = []
        for partition in self.partitions:
            async with opened(self.store(partition=partition, **options)) as store:
                rows.append(await rows_of(store))
        return rows


@pytest.fixture(params=["sqlite", "jsonl", "postgres", "cluster"])
def old(request, tmp_path):
    url = request.getfixturevalue("postgres_url") if request.param in ("postgres", "cluster") else None
    return Old(request.param, tmp_path / "old", url)


@pytest.fixture
def upper_case_keys(monkeypatch):
    """An upgrade that moves every row, so that one which is missed or met twice shows."""
    monkeypatch.setattr(migration, "PAGE_ROWS", 100)
    monkeypatch.setattr(migration, "upgrade", lambda rows: {f"~{key.upper()}": body for key, body in rows})


async def rows_of(store, on_damage=None):
    async with store.snapshot() as snapshot:
        return {key: body async for page in all_rows(snapshot, on_damage=on_damage) for key, body in page}


def upgraded_rows():
    return migration.upgrade(list(exported_rows().items()))


def exported_rows():
    lines = map(json.loads, (KEPT / "export.jsonl").read_bytes().splitlines())
    return {each["key"]: pack(each["value"]) for each in lines if "key" in each}


@pytest.mark.parametrize("old", ["sqlite", "jsonl", "postgres"], indirect=True)
async def test_every_row_goes_through_the_upgrade_once(old, upper_case_keys, tmp_path, caplog):
    wanted = {f"~{key.upper()}": body for key, body in exported_rows().items()}
    assert await old.rows(read_only=True) == [wanted]
    caplog.clear()
    assert await old.rows() == await old.rows() == await old.rows(read_only=True) == [wanted]
    assert f"Migrating it: 0 of {len(wanted)} rows" in caplog.text
    assert caplog.text.count(f"is migrated to format {FORMAT}") == 1

    async with opened(storage_for("memory:")) as first, opened(storage_for("memory:")) as second:
        await import_store(KEPT / "export.jsonl", first)
        await export_store(first, tmp_path / "new.jsonl")
        await import_store(tmp_path / "new.jsonl", second)
        assert await rows_of(first) == await rows_of(second) == wanted


async def test_a_reader_checks_and_backs_up_an_old_store_and_leaves_it_alone(old, tmp_path):
    before = old.files()
    async with opened(old.store(read_only=True)) as reader, opened(storage_for(tmp_path / "backup.db")) as copy:
        assert await verify(reader) == []
        await backup(reader, copy)
        assert (old.format(), old.files()) == (1, before)
        async with opened(old.store()) as writer:
            assert await rows_of(copy) == await rows_of(writer) != {}
            await writer.commit({"new": pack(1)})
            assert await reader.get(["new"]) == [pack(1)]


def open_and_die(old, step):
    """Dies on first reaching the `step`th line of the code that migrates."""
    seen = set()

    def trace(frame, event, _):
        code = frame.f_code
        if not (code.co_filename.endswith("/migration.py") or code.co_name in ("_migrate", "_next_generation")):
            return None
        seen.add((code.co_filename, frame.f_lineno))
        if len(seen) == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    threading.settrace(trace)
    sys.settrace(trace)
    asyncio.run(old.store().open())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.timeout(600)
def test_a_kill_at_any_line_leaves_a_whole_store_of_either_format(old, upper_case_keys):
    wanted, names, formats = asyncio.run(old.rows()), set(old.files()), set()
    for step in itertools.count(1):
        old.restore()
        process = multiprocessing.get_context("fork").Process(target=open_and_die, args=(old, step))
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        formats.add(old.format())
        assert asyncio.run(old.rows()) == wanted
        assert (old.format(), set(old.files())) == (FORMAT, names)
    assert formats == {1, FORMAT}


async def test_a_damaged_row_is_carried_over_as_damage(old):
    sound = (await old.rows(read_only=True))[0]
    del sound["clock"]
    if old.kind == "jsonl":
        state = old.path / "state.1.jsonl"
        state.write_bytes(state.read_bytes().replace(b'"next":', b'"nest":'))
    else:
        old.sql(f"UPDATE {'' if old.kind == 'sqlite' else 'repertory.'}rows SET body = 'x' WHERE key = 'clock'")
    for read_only in (True, False):
        async with opened(old.store(read_only=read_only)) as store:
            damage = []
            assert await rows_of(store, damage.append) == sound
            assert [each.key for each in damage] == ["clock"]
    assert old.format() == FORMAT


@SQLITE
@pytest.mark.parametrize("change", ["key = CAST(x'636cff' AS TEXT)", "body = NULL, checksum = NULL"])
async def test_damage_of_any_type_is_carried_over(old, change):
    old.sql(f"UPDATE rows SET {change} WHERE key = 'clock'")
    async with opened(old.store()) as store:
        damage = []
        assert set(await rows_of(store, damage.append)) == set(upgraded_rows()) - {"clock"}
        assert len(damage) == 1


@SQLITE
async def test_a_damaged_page_stops_it_and_no_row_is_given_up(old):
    [(root,)] = old.sql("SELECT rootpage FROM sqlite_schema WHERE name = 'rows'")
    with old.path.open("rb+") as file:
        file.seek((root - 1) * 2048)
        file.write(bytes(2048))
    with pytest.raises(StorageCorrupt):
        await old.store().open()
    assert (old.format(), set(old.files())) == (1, {"store"})


@IN_FILES
async def test_without_room_it_does_not_begin(old, monkeypatch):
    before, usage = old.files(), shutil.disk_usage(old.folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=50_000))
    with pytest.raises(StorageError, match=r"0\.1 MB free.*Make room"):
        await old.store().open()
    assert old.files() == before


@IN_FILES
async def test_the_room_that_it_asks_for_is_enough(old, monkeypatch):
    usage = shutil.disk_usage(old.folder)
    await old.rows()
    taken = sum(map(len, old.files().values()))
    old.restore()
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=taken - 1))
    with pytest.raises(StorageError, match="Make room"):
        await old.store().open()


@IN_FILES
async def test_a_copy_that_reads_back_otherwise_is_not_swapped_in(old, monkeypatch):
    names, numbers = set(old.files()), itertools.count()
    monkeypatch.setattr(migration, "upgrade", lambda rows: {key: pack(next(numbers)) for key, _ in rows})
    with pytest.raises(StorageError, match="does not read back"):
        await old.store().open()
    assert (old.format(), set(old.files())) == (1, names)


@IN_FILES
async def test_a_cancelled_migration_leaves_the_old_store_and_frees_the_lock(old, monkeypatch):
    names = set(old.files())
    with monkeypatch.context() as patch:
        patch.setattr(migration, "upgrade", lambda rows: opening.cancel() and dict(rows))
        await asyncio.wait([opening := asyncio.create_task(old.store().open())])
    assert (opening.cancelled(), old.format(), set(old.files())) == (True, 1, names)
    assert await old.rows(lock_timeout=0) == [upgraded_rows()]


@IN_FILES
async def test_the_migrated_files_are_private(old):
    for path in old.folder.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    await old.rows()
    assert {stat.S_IMODE(each.stat().st_mode) for each in old.folder.rglob("*") if each.is_file()} == {0o600}


@SQLITE
async def test_commits_that_a_crash_left_in_the_log_are_migrated(old):
    with closing(apsw.Connection(str(old.path))) as database:
        database.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
        database.execute("INSERT INTO rows VALUES ('late', ?, ?)", (checksum("late", pack(1)), pack(1)))
    assert (old.folder / "store-wal").stat().st_size > 0
    assert await old.rows() == [upgraded_rows() | {"late": pack(1)}]


@SQLITE
async def test_it_does_not_swap_the_file_under_another_program(old, monkeypatch):
    monkeypatch.setattr(sqlite_migration.Connection, "set_busy_timeout", lambda *_: None)
    with closing(apsw.Connection(str(old.path))) as browser:
        browser.execute("SELECT count(*) FROM rows").fetchall()
        with pytest.raises(StorageError, match="Close that program"):
            await old.store().open()
    assert old.format() == 1


@pytest.mark.parametrize("old", ["sqlite", "postgres"], indirect=True)
async def test_large_rows_are_migrated_a_few_at_a_time(old):
    table, body = ("rows", "zeroblob(1000000)") if old.kind == "sqlite" else ("repertory.rows", "repeat('x', 1000000)")
    values = f"'big/' || key, 0, {body}" if old.kind == "sqlite" else f"0, 'big/' || key, 0, {body}::bytea"
    old.sql(f"INSERT INTO {table} SELECT {values} FROM {table} LIMIT 60")
    tracemalloc.start()
    try:
        async with opened(old.store()):
            assert tracemalloc.get_traced_memory()[1] < 25_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("old", ["cluster"], indirect=True)
async def test_writers_of_the_old_format_are_stopped_in_every_partition(old):
    [(before,)] = old.sql("SELECT epoch FROM repertory.writers WHERE partition = 0")
    async with opened(old.store(partition=1)):
        assert old.sql("SELECT epoch FROM repertory.writers WHERE partition = 0") == [(before + 1,)]
    with pytest.raises(Exception, match="not-null"):  # How format 1 claimed a partition.
        old.sql("INSERT INTO repertory.writers VALUES (1, 1) ON CONFLICT (partition) DO UPDATE SET epoch = 99")
