"""Who can read a store's files, and what stays in them after a deletion."""

import os
import random
import re
import stat
import subprocess

import pytest

from repertory.storage import backup, export_store, opened, storage_for
from support.office import office


@pytest.fixture(autouse=True)
def generous_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes_in(folder):
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in folder.rglob("*")}


def secrets_in(folder):
    # By another process, since closing a descriptor here would drop SQLite's locks.
    return set(re.findall(rb"zq[a-z]{6}", subprocess.check_output(["cat", *folder.iterdir()])))


@pytest.mark.parametrize("scheme", ["", "jsonl:"])
async def test_stores_side_files_backups_and_exports_are_for_their_owner_alone(tmp_path, scheme):
    async with office(address := f"{scheme}{tmp_path}/new/folders/store") as harness:
        await (await harness.root()).ask("private")
        await harness.prune(tasks=0)
        async with (
            opened(storage_for(address, read_only=True)) as source,
            opened(storage_for(f"{scheme}{tmp_path}/backups/copy")) as target,
        ):
            await backup(source, target)
            await export_store(source, tmp_path / "export.jsonl")
            assert modes_in(tmp_path) == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize(("before", "after"), [(0o640, 0o640), (0o644, 0o600)])
async def test_rewritten_files_keep_only_the_access_that_was_chosen(tmp_path, before, after):
    async with opened(storage_for(f"jsonl:{tmp_path}")) as store:
        for path in tmp_path.glob("*.jsonl"):
            path.chmod(before)
        await store.reclaim()
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*.jsonl")} == {after}


@pytest.mark.parametrize("searched", [False, True])
async def test_a_plain_delete_overwrites_the_text_in_sqlites_files(tmp_path, searched):
    chance = random.Random(1)
    async with office(tmp_path / "store") as harness:
        patient, other = await harness.conversation("patient"), await harness.conversation("other")
        for number in range(60):
            secret = "zq" + "".join(chance.choices("abcdefghijklmnop", k=6))
            await patient.ask(f"{secret} " + "and more " * chance.choice([0, 10, 100, 1000]))
            await other.ask(f"kept {number}")
            if searched and number % 10 == 9:
                assert len([each async for each in patient.search(secret)]) == 2
        assert len(secrets_in(tmp_path)) >= 60
        await patient.delete()
        assert secrets_in(tmp_path) == set()
        assert len([each async for each in other.search("kept")]) == 120


async def test_a_snapshot_delays_the_overwriting_only_until_the_next_commit_after_it(tmp_path):
    async with office(store := storage_for(tmp_path / "store")) as harness:
        patient = await harness.conversation("patient")
        await patient.ask("zqsecret")
        async with store.snapshot():
            await patient.delete()
            await (await harness.root()).ask("meanwhile")
            assert secrets_in(tmp_path) == {b"zqsecret"}
        await (await harness.root()).write("later")
        assert secrets_in(tmp_path) == set()
