import asyncio
import gzip
import random
import tracemalloc
from contextlib import suppress

import pytest

from repertory.storage import (
    MemoryStorage,
    StorageCorrupt,
    StorageError,
    StorageFormatError,
    backup,
    export_store,
    import_store,
    opened,
    storage_for,
    transfer,
    verify,
)
from repertory.storage.jsonl import files as jsonl_files
from repertory.storage.lines import seal
from repertory.storage.values import pack
from support.agents import make_harness

ROWS = {
    f"row/{number}": pack(value) for number, value in enumerate(["a\0\r\n\u2028é", {"rows": 1}, None, 1.0, [2**63]])
}


async def rows_of(store):
    return dict(await store.scan("", "~", 100_000))


async def memory(rows=None):
    store = MemoryStorage()
    await store.open()
    await store.commit(rows or {})
    return store


@pytest.fixture
async def export(tmp_path):
    assert await export_store(await memory(ROWS), tmp_path / "export.jsonl") == len(ROWS)
    return tmp_path / "export.jsonl"


async def test_a_backup_beside_a_busy_writer_holds_one_commit(address):
    keys = [f"row/{number:03}" for number in range(100)]
    async with opened(storage_for(address)) as writer, opened(storage_for(address, read_only=True)) as reader:
        await writer.commit(dict.fromkeys(keys, pack(0)))

        class Meddling(MemoryStorage):
            commits = 0

            async def commit(self, batch):
                await super().commit(batch)
                self.commits += 1
                await writer.commit(dict.fromkeys(keys, pack(self.commits)))

        progress = []
        async with opened(Meddling()) as copy:
            assert await backup(reader, copy, progress=lambda *counts: progress.append(counts)) == 100
            assert copy.commits > 3
            assert await rows_of(copy) == dict.fromkeys(keys, pack(0))
        assert progress[-1] == (100, 100)


async def test_nothing_is_overwritten(export):
    before, full = export.read_bytes(), await memory({"mine": pack(1)})
    for copying in (import_store(export, full), backup(await memory(ROWS), full), export_store(full, export)):
        with pytest.raises(StorageError, match="left as it is"):
            await copying
    assert (export.read_bytes(), await rows_of(full)) == (before, {"mine": pack(1)})


async def test_a_copy_that_was_cut_off_is_marked_and_starts_over(export, tmp_path):
    target = await memory()
    copying = asyncio.create_task(
        backup(await memory({f"other/{n}": pack(n) for n in range(99)}), target, progress=lambda *_: copying.cancel())
    )
    await asyncio.wait([copying])
    assert "other/0" in await rows_of(target)
    with pytest.raises(StorageError, match="did not finish"):
        await export_store(target, tmp_path / "half.jsonl")
    assert list(tmp_path.iterdir()) == [export]
    await import_store(export, target)
    assert await rows_of(target) == ROWS


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace(b"\n", b" \n\n"),
    ],
)
async def test_an_export_survives_a_text_editor(export, saved):
    export.write_bytes(saved(export.read_bytes()))
    await import_store(export, target := await memory())
    assert await rows_of(target) == ROWS


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda text: b"", "not a Repertory export"),
        (gzip.compress, "uncompressed"),
        (lambda text: text.decode().encode("utf-16"), "UTF-8"),
        (lambda text: seal({"repertory": "export", "format": 99}), "has format 99"),
    ],
)
async def test_what_is_not_an_export_is_refused_before_any_write(export, saved, message):
    export.write_bytes(saved(export.read_bytes()))
    with pytest.raises(StorageFormatError, match=message):
        await import_store(export, target := await memory())
    assert await rows_of(target) == {}


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ([0, 1, 2, 3], "cut off after 3 rows"),
        ([0, 1, 3, 4, 5, 6], "counts 5 rows, and 4"),
        ([0, 1, 1, 3, 4, 5, 6], "Line 3 .* repeated"),
        ([0, 1, 2, 3, 4, 5, 6, 0], "more follows"),
        ([0, 0], "not a row"),
    ],
)
async def test_missing_or_extra_lines_are_named(export, order, message):
    lines = export.read_bytes().splitlines(keepends=True)
    export.write_bytes(b"".join(lines[number] for number in order))
    with pytest.raises(StorageCorrupt, match=message):
        await import_store(export, await memory())


async def test_a_fuzzed_export_gives_the_same_rows_or_a_named_error(export):
    whole, chance, noticed = export.read_bytes(), random.Random(2), 0
    insertions = [b"", b"\n", b"9" * 30, b"[" * 2000, b"\\ud800", b"NaN", b"1e999", b"\xff", b'"', b" "]
    for _ in range(600):
        content, at = bytearray(whole), chance.randrange(len(whole))
        content[at : at + chance.choice([0, 1, 1, 5, 9999])] = chance.choice([*insertions, chance.randbytes(1)])
        export.write_bytes(content)
        try:
            await import_store(export, target := await memory())
        except (StorageCorrupt, StorageFormatError):
            noticed += 1
        else:
            assert await rows_of(target) == ROWS
    assert noticed > 500


async def test_skipping_a_damaged_key_skips_no_other_row_in_silence(tmp_path):
    rows = {f"row/{number:02}": pack(number) for number in range(20)}
    async with opened(storage_for(path := tmp_path / "store.db")) as store:
        await store.commit(rows)
    whole = path.read_bytes()
    for key in rows:
        for misspelt in (b"row/17", b"row/02", b"sow/00"):
            path.write_bytes(whole.replace(key.encode(), misspelt))
            listed = []
            with suppress(StorageCorrupt):
                async with opened(storage_for(path, read_only=True)) as store:
                    await backup(store, copy := await memory(), on_damage=listed.append)
                assert rows.keys() - await rows_of(copy) <= {key, *(damage.key for damage in listed)}


@pytest.mark.parametrize("count", [10, 100])
async def test_verifying_and_copying_hold_a_page_however_many_large_rows_follow_small_ones(
    address, count, tmp_path, monkeypatch
):
    monkeypatch.setattr(transfer, "_PAGE_BYTES", size := 100_000)
    async with make_harness(storage_for(address, durability="process")) as harness:
        for _ in range(count):
            await (await harness.conversation()).write("x" * size)
    async with (
        opened(storage_for(address)) as store,
        opened(storage_for(tmp_path / "b.db", durability="process")) as copy,
    ):
        tracemalloc.start()
        try:
            assert await verify(store) == []
            assert await backup(store, copy) == await export_store(store, tmp_path / "export.jsonl")
            assert tracemalloc.get_traced_memory()[1] < 15 * size
        finally:
            tracemalloc.stop()


async def test_reclaiming_a_jsonl_store_holds_a_page_of_large_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl_files, "PAGE_BYTES", size := 100_000)
    rows = {f"row/{number:03}": pack("x" * size) for number in range(100)}
    async with opened(storage_for(f"jsonl:{tmp_path}")) as store:
        await store.commit(rows)
        tracemalloc.start()
        try:
            await store.reclaim()
            assert tracemalloc.get_traced_memory()[1] < 15 * size
        finally:
            tracemalloc.stop()
        assert await rows_of(store) == rows
