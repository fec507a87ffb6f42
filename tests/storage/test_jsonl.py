import json
import os
import random
import shutil
from itertools import pairwise

import pytest

from repertory.storage import JsonlStorage, StorageCorrupt, StorageError, StorageFormatError, StorageRejected, opened
from repertory.storage.lines import seal
from repertory.storage.values import pack

BATCHES = [
    {"entry/1": pack({"text": "Olá"}), "task/1": pack("running")},
    {"entry/2": pack("é😀"), "task/1": pack("done"), "document/1": pack([1])},
    {"task/1": None, "task/2": pack(2)},
]


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


async def rows_of(store):
    return await store.scan("", "~", 100)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.jsonl")}


def put_files(folder, files):
    for name, content in files.items():
        # In place, since ext4 syncs a file that is emptied and written again.
        with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.write(content)
            file.truncate()


@pytest.fixture
async def history(tmp_path):
    """The rows and the files after each commit."""
    async with opened(JsonlStorage(tmp_path)) as store:
        states = [([], files_of(tmp_path))]
        for batch in BATCHES:
            await store.commit(batch)
            states.append((await rows_of(store), files_of(tmp_path)))
    return states


def test_a_person_can_read_the_files(history, tmp_path):
    assert '{"key":"entry/1","value":{"text":"Olá"},' in (tmp_path / "entries.1.jsonl").read_text()
    markers = [json.loads(line) for line in (tmp_path / "commits.jsonl").read_text().splitlines()[1:]]
    assert [(marker["commit"], marker["delete"]) for marker in markers] == [(1, []), (2, []), (3, ["task/1"])]


async def test_a_crash_at_any_byte_leaves_the_commit_before(history, tmp_path):
    for (rows, before), (_, after) in pairwise(history[1:]):
        files = dict(before)
        for name in sorted(after, key=lambda name: name == "commits.jsonl"):
            # A marker that lacks only its newline is whole.
            for size in range(len(before[name]), len(after[name]) - (name == "commits.jsonl")):
                put_files(tmp_path, files | {name: after[name][:size]})
                async with opened(JsonlStorage(tmp_path)) as store:
                    assert await rows_of(store) == rows
                assert files_of(tmp_path) == before
            files[name] = after[name]


async def test_markers_cut_at_any_byte_open_at_a_commit_boundary(history, tmp_path):
    files = history[-1][1]
    for size in range(len(history[0][1]["commits.jsonl"]), len(files["commits.jsonl"]) + 1):
        cut = files | {"commits.jsonl": files["commits.jsonl"][:size]}
        rows = history[files["commits.jsonl"][: size + 1].count(b"\n") - 1][0]
        put_files(tmp_path, cut)
        async with opened(JsonlStorage(tmp_path, read_only=True)) as reader:
            assert await rows_of(reader) == rows
            assert files_of(tmp_path) == cut
            async with opened(JsonlStorage(tmp_path)) as store:
                await store.commit({"task/9": pack(9)})
            assert await rows_of(reader) == [*rows, ("task/9", pack(9))]


@pytest.mark.parametrize("commits", range(len(BATCHES) + 1))
@pytest.mark.parametrize("pattern", ["commits", "state", ""])
async def test_a_stripped_final_newline_loses_nothing_and_is_put_back(history, tmp_path, commits, pattern):
    rows, files = history[commits]
    put_files(tmp_path, files | {name: text.rstrip() for name, text in files.items() if pattern in name})
    async with opened(JsonlStorage(tmp_path, read_only=True)) as reader:
        assert await rows_of(reader) == rows
        async with opened(JsonlStorage(tmp_path)) as store:
            assert files_of(tmp_path) == files
            await store.commit({"task/9": pack(9)})
        assert await rows_of(reader) == [*rows, ("task/9", pack(9))]


async def test_blank_lines_at_the_ends_are_dropped(history, tmp_path):
    rows, files = history[-1]
    put_files(tmp_path, {name: text + b"\n \n" for name, text in files.items()})
    async with opened(JsonlStorage(tmp_path)) as store:
        assert (await rows_of(store), files_of(tmp_path)) == (rows, files)


async def test_rows_are_written_before_their_marker(tmp_path, monkeypatch):
    async with opened(JsonlStorage(tmp_path)) as store:
        names = {path.stat().st_ino: path.name for path in tmp_path.iterdir()}
        written, write = [], os.pwrite
        monkeypatch.setattr(
            os, "pwrite", lambda fd, *rest: written.append(names[os.fstat(fd).st_ino]) or write(fd, *rest)
        )
        await store.commit(BATCHES[1])
    assert written == ["entries.1.jsonl", "state.1.jsonl", "documents.1.jsonl", "commits.jsonl"]


async def test_fuzzed_files_give_the_same_rows_or_a_named_error(history, tmp_path):
    rows, files = history[-1]
    chance, noticed = random.Random(1), 0
    for _ in range(300):
        name = chance.choice(sorted(files))
        content = bytearray(files[name])
        at = chance.randrange(len(content) - 8)
        content[at : at + chance.choice([0, 1, 1, 5])] = chance.choice(
            [chance.randbytes(1), b"", b"\n", b"9", b"[" * 2000]
        )
        put_files(tmp_path, files | {name: bytes(content)})
        try:
            async with opened(JsonlStorage(tmp_path)) as store:
                assert await rows_of(store) == rows
        except (StorageCorrupt, StorageFormatError):
            noticed += 1
            assert (tmp_path / name).read_bytes() == content
    assert noticed > 200


async def test_a_damaged_last_marker_is_not_taken_for_a_torn_one(history, tmp_path):
    whole = history[-1][1]["commits.jsonl"]
    for damaged in (whole[:-1] + b"x", whole[:-5] + b"xxxx\n"):
        (tmp_path / "commits.jsonl").write_bytes(damaged)
        with pytest.raises(StorageCorrupt, match="Line 4 of"):
            await JsonlStorage(tmp_path).open()


async def test_a_missing_marker_is_damage(history, tmp_path):
    lines = history[-1][1]["commits.jsonl"].splitlines(keepends=True)
    (tmp_path / "commits.jsonl").write_bytes(b"".join(lines[:2] + lines[3:]))
    with pytest.raises(StorageCorrupt, match="not the marker of commit 2"):
        await JsonlStorage(tmp_path).open()


async def test_a_short_sidecar_names_the_commit_to_go_back_to(history, tmp_path):
    put_files(tmp_path, {"entries.1.jsonl": history[1][1]["entries.1.jsonl"]})
    with pytest.raises(StorageCorrupt, match="only the first 2 lines"):
        await JsonlStorage(tmp_path).open()
    put_files(tmp_path, {"commits.jsonl": b"".join(history[-1][1]["commits.jsonl"].splitlines(keepends=True)[:2])})
    async with opened(JsonlStorage(tmp_path)) as store:
        assert await rows_of(store) == history[1][0]


@pytest.mark.parametrize("name", ["commits.jsonl", "entries.1.jsonl"])
async def test_a_missing_file_is_damage(history, tmp_path, name):
    (tmp_path / name).unlink()
    before = files_of(tmp_path)
    with pytest.raises(StorageCorrupt, match="is missing"):
        await JsonlStorage(tmp_path).open()
    assert files_of(tmp_path) == before


async def test_converted_line_ends_are_named(history, tmp_path):
    put_files(tmp_path, {name: content.replace(b"\n", b"\r\n") for name, content in history[-1][1].items()})
    with pytest.raises(StorageCorrupt, match="line ends"):
        await JsonlStorage(tmp_path).open()


async def test_damage_to_a_replaced_row_shows_in_the_check_until_space_is_reclaimed(history, tmp_path):
    put_files(tmp_path, {"state.1.jsonl": history[-1][1]["state.1.jsonl"].replace(b"running", b"runnimg")})
    async with opened(JsonlStorage(tmp_path)) as store:
        [fault] = await store.check()
        assert "task/1" in fault
        await store.reclaim()
        assert await store.check() == []
        assert await rows_of(store) == history[-1][0]


async def test_a_crash_while_reclaiming_leaves_the_old_files_or_the_new(
    history, tmp_path, tmp_path_factory, monkeypatch
):
    copies = []
    async with opened(JsonlStorage(tmp_path)) as store:
        with monkeypatch.context() as patch:
            patch.setattr(
                os, "fsync", lambda _: copies.append(shutil.copytree(tmp_path, tmp_path_factory.mktemp("crash") / "s"))
            )
            await store.reclaim()
    generations = set()
    for copy in copies:
        async with opened(JsonlStorage(copy)) as store:
            assert await rows_of(store) == history[-1][0]
        [entries] = copy.glob("entries.*")
        generations.add(entries.name)
    assert generations == {"entries.1.jsonl", "entries.2.jsonl"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.txt", b"mine", "not a Repertory store"),
        ("commits.jsonl", b'{"sha": "abc"}\n', "not a Repertory store"),
        ("commits.jsonl", seal({"repertory": "jsonl", "format": 99}), "has format 99"),
    ],
)
async def test_what_is_not_ours_to_read_is_refused_untouched(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StorageFormatError, match=message):
        await JsonlStorage(tmp_path).open()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {name: content}


async def test_a_body_that_is_not_json_data_is_rejected(tmp_path):
    async with opened(JsonlStorage(tmp_path)) as store:
        for body in (b"\xc1", pack(b"bytes"), pack(float("nan"))):
            with pytest.raises(StorageRejected, match="not JSON data"):
                await store.commit({"a": pack(1), "b": body})
        assert await rows_of(store) == []


async def test_a_failed_sync_is_uncertain_and_stops_further_commits(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(5, "Input/output error")

    async with opened(JsonlStorage(tmp_path, durability="power")) as store:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fail)
            with pytest.raises(StorageError) as raised:
                await store.commit(BATCHES[0])
        assert type(raised.value) is StorageError
        with pytest.raises(StorageError, match="uncertain"):
            await store.commit(BATCHES[1])
