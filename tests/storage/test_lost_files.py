"""Files that are deleted or replaced under an open store."""

import os
import shutil

import pytest

from repertory.actors import HarnessPoisoned
from repertory.storage import StorageError, opened, storage_for, verify
from repertory.storage.values import pack
from support.office import office

ONE, TWO = pack(1), pack(2)
FILES = [
    *(("", f"store{suffix}") for suffix in ("", "-wal", "-shm", "-lock")),
    *(("jsonl:", f"store/{name}") for name in ("commits.jsonl", "entries.1.jsonl", "documents.1.jsonl", "lock")),
    ("", "."),
    ("jsonl:", "."),
]


def delete(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def replace(path):
    aside = path.rename(path.with_name("aside"))
    shutil.copytree(aside, path) if aside.is_dir() else shutil.copy(aside, path)


async def texts(harness):
    return [entry.text async for entry in (await harness.root()).entries()]


async def store_with(address, batch):
    async with opened(storage_for(address)) as store:
        await store.commit(batch)
    return address


async def rows_at(address):
    async with opened(storage_for(address)) as store:
        assert await store.check() == []
        return dict(await store.scan("", "~", 1000))


@pytest.mark.parametrize("durability", ["power", "process"])
@pytest.mark.parametrize(("mishap", "word"), [(delete, "deleted"), (replace, "replaced")])
@pytest.mark.parametrize(("scheme", "name"), FILES)
async def test_the_harness_stops_and_names_the_file(tmp_path, scheme, name, mishap, word, durability):
    async with office(f"{scheme}{tmp_path}/folder/store", durability=durability) as harness:
        chat = await harness.root()
        mishap(path := tmp_path / "folder" / name)
        with pytest.raises(HarnessPoisoned, match=rf"{path}\S* was {word}"):
            await chat.submit("Order 1")
        assert not harness.is_open


async def test_a_commit_whose_file_goes_while_it_is_written_is_not_acknowledged(disk):
    async with opened(disk.store()) as store:
        victims = {"store.db-wal": "store.db-wal", "commits.jsonl": "state.1.jsonl"}
        disk.before_sync = lambda name: name in victims and delete(disk.folder / victims[name])
        with pytest.raises(StorageError, match="was deleted"):
            await store.commit({"a": ONE})
        disk.before_sync = lambda name: None


@pytest.mark.parametrize("names", [["-wal"], ["-shm"], ["-lock"], ["-wal", "-shm", "-lock"]])
async def test_deleting_sqlites_side_files_loses_nothing(tmp_path, names):
    async with office(path := tmp_path / "store") as harness:
        chat = await harness.root()
        await chat.write("Acknowledged")
        for name in names:
            os.unlink(f"{path}{name}")
        with pytest.raises(HarnessPoisoned):
            await chat.write("Refused")
    async with harness:
        assert await texts(harness) == ["Acknowledged"]
    async with opened(storage_for(path)) as store:
        assert await verify(store) == []


@pytest.mark.parametrize("scheme", ["", "jsonl:"])
async def test_opening_again_does_not_put_an_empty_store_in_place_of_a_lost_one(tmp_path, scheme):
    async with office(f"{scheme}{tmp_path}/folder/store") as harness:
        chat = await harness.root()
        await chat.write("Acknowledged")
        (tmp_path / "folder").rename(tmp_path / "moved")
        with pytest.raises(HarnessPoisoned):
            await chat.write("Refused")
    with pytest.raises(StorageError, match="deleted or moved"):
        await harness.open()
    (tmp_path / "moved").rename(tmp_path / "folder")
    async with harness:
        assert await texts(harness) == ["Acknowledged"]


@pytest.mark.parametrize("scheme", ["", "jsonl:"])
@pytest.mark.parametrize("lost", ["*lock", "*"])
async def test_a_writer_that_lost_its_lock_leaves_its_successor_alone(tmp_path, scheme, lost):
    address = f"{scheme}{tmp_path}/store"
    former, successor = storage_for(address), storage_for(address)
    await former.open()
    await former.commit({"a": ONE})
    for path in [each for each in tmp_path.rglob(lost) if each.is_file()]:
        path.unlink()
    async with opened(successor):
        await successor.commit({"a": TWO})
        for refused in (former.commit({"b": ONE}), former.reclaim()):
            with pytest.raises(StorageError, match="was replaced"):
                await refused
        await former.close()
        await successor.commit({"c": TWO})
    assert await rows_at(address) == {"a": TWO, "c": TWO}


async def test_a_backup_moved_over_an_open_database_gets_none_of_its_log(tmp_path):
    backup = await store_with(tmp_path / "backup", {"b": TWO})
    async with opened(storage_for(tmp_path / "store")) as store:
        await store.commit({f"a/{number}": pack("x" * 500) for number in range(100)})
        backup.replace(tmp_path / "store")
    assert await rows_at(tmp_path / "store") == {"b": TWO}


async def test_a_backup_copied_over_an_open_database_is_left_as_it_is(tmp_path):
    backup = await store_with(tmp_path / "backup", {"b": pack("x" * 9000)})
    async with opened(store := storage_for(tmp_path / "store")):
        await store.commit({"a": ONE})
        shutil.copyfile(backup, tmp_path / "store")
        with pytest.raises(StorageError, match=r"changed by another program.* delete \S*store-wal"):
            await store.commit({"a": TWO})
    with pytest.raises(StorageError, match="store-wal"):
        await store.open()
    (tmp_path / "store-wal").unlink()
    async with opened(store):
        assert await store.get(["a", "b"]) == [None, pack("x" * 9000)]


@pytest.mark.parametrize(("scheme", "name"), [("", "store-wal"), ("jsonl:", "store/commits.jsonl")])
async def test_a_log_that_is_emptied_in_place_takes_no_more_commits(tmp_path, scheme, name):
    async with opened(storage_for(f"{scheme}{tmp_path}/store")) as store:
        await store.commit({"a": ONE})
        os.truncate(tmp_path / name, 0)
        with pytest.raises(StorageError, match=f"{name} was (cut short|changed)"):
            await store.commit({"a": TWO})


@pytest.mark.parametrize("scheme", ["", "jsonl:"])
async def test_a_reader_follows_a_replaced_store_and_reports_a_deleted_one(tmp_path, scheme):
    address = await store_with(f"{scheme}{tmp_path}/folder/store", {"a": ONE})
    async with opened(storage_for(address, read_only=True)) as reader:
        assert await reader.get(["a"]) == [ONE]
        shutil.rmtree(tmp_path / "folder")
        with pytest.raises(StorageError):
            await reader.get(["a"])
        await store_with(address, {"a": TWO})
        assert await reader.get(["a"]) == [TWO]
