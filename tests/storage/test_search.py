import asyncio
import random

import pytest

from repertory.storage import (
    Entry,
    MemoryStorage,
    SqliteStorage,
    keys,
    opened,
    search_entries,
    storage_for,
)
from repertory.storage.records import encode
from repertory.storage.sqlite import word_index

TEXTS = [
    "Order ORD-1234 ships to the Café on Straße 5",
    "1234 ord, cats AND dogs",
    "明日の東京は雨です",
    "ΟΔΟΣ नमस्ते snake_case a\0b",
    "",
    "x" * 40_000,
]


def rows(texts, conversation=1, first=2):
    ids = [keys.member_id("e", keys.conversation_id(0, conversation), first + number) for number in range(len(texts))]
    return {keys.entry(id): encode(Entry(id, 1, 0.0, "user", text)) for id, text in zip(ids, texts, strict=True)}


def entries_of(conversation):
    prefix = keys.members("entry", "e", keys.conversation_id(0, conversation))
    return prefix, keys.end_of(prefix)


async def find(store, *arguments, **options):
    return [entry.text async for entry in search_entries(store, *arguments, **options)]


@pytest.fixture(params=["indexed", "scanned"])
async def store(request, tmp_path):
    async with opened(SqliteStorage(tmp_path / "a.db") if request.param == "indexed" else MemoryStorage()) as store:
        yield store


async def test_a_query_is_words_and_never_syntax(store):
    await store.commit(rows(TEXTS))
    wanted = {
        "1234 ORD": [0, 1],
        "ord-1234": [0],
        "cafe STRASSE": [0],
        "cafe\u0301": [0],
        "caf": [],
        "caf*": [],
        "cats OR ships": [],
        "AND": [1],
        'text:"cats': [],
        '("cats" ^dogs': [1],
        "'; DROP TABLE rows; --": [],
        "東京": [2],
        "京東": [],
        "οδος नमस्ते": [3],
        "snake": [3],
        "a\0b \ud800": [3],
        "x" * 40_000: [5],
        "x" * 39_999: [],
        "* ": [],
        "": [],
    }
    assert {query: [TEXTS.index(text) for text in await find(store, query)] for query in wanted} == wanted


async def test_ranges_bound_and_order_the_results(store):
    await store.commit(rows(["a 1", "a 2"], 1) | rows(["a 3"], 2) | rows(["a 4"], 3) | {"task/a": encode("a")})
    assert await find(store, "a", [entries_of(3), entries_of(1)]) == ["a 4", "a 1", "a 2"]
    assert await find(store, "a", [entries_of(3), entries_of(1)], reverse=True) == ["a 2", "a 1", "a 4"]
    assert await find(store, "a", [("", "~")]) == ["a 1", "a 2", "a 3", "a 4"]
    assert await find(store, "a", []) == []


async def test_the_index_agrees_with_a_scan_under_concurrent_searches_and_commits(tmp_path):
    chance, words = random.Random(3), ["rain", "Sun", "fog", "雨", "é", "7"]
    async with opened(SqliteStorage(tmp_path / "a.db")) as store, opened(MemoryStorage()) as model:
        for _ in range(6):
            batch = rows([" ".join(chance.sample(words, 3)) for _ in range(250)], first=chance.randrange(2, 200))
            batch |= dict.fromkeys(chance.sample(sorted(batch), 40))
            await asyncio.gather(find(store, "rain"), find(store, "fog"), store.commit(batch), model.commit(batch))
            query = " ".join(chance.sample(words, 2))
            assert await find(store, query) == await find(model, query) != []
        assert await store.check() == []


async def test_a_search_indexes_only_what_is_new_in_its_ranges(tmp_path, monkeypatch):
    indexed = []
    monkeypatch.setattr(word_index, "words_of", lambda text: indexed.append(text) or text.split())
    store = SqliteStorage(tmp_path / "a.db")
    async with opened(store):
        await store.commit(rows(["a 1"], 1) | rows(["a 2"], 2))
        assert await find(store, "a", [entries_of(1)]) == indexed == ["a 1"]
    async with opened(store), opened(SqliteStorage(tmp_path / "a.db", read_only=True)) as reader:
        await store.commit(rows(["a 3"], 3))
        assert await find(reader, "3") == ["a 3"]
        assert indexed == ["a 1"]
        assert await find(store, "a") == indexed == ["a 1", "a 2", "a 3"]


async def test_reclaiming_shrinks_the_files_and_leaves_no_deleted_word_in_them(file_address, tmp_path):
    def content():
        return b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    doomed = rows([f"xyzzyplugh {number} " + "padding " * 100 for number in range(500)], 1)
    async with opened(storage_for(file_address)) as store:
        await store.commit(doomed | rows(["kept"], 2))
        assert len(await find(store, "xyzzyplugh")) == 500
    async with opened(store):
        before = content()
        await store.commit(dict.fromkeys(doomed))
        await store.reclaim()
        assert b"yzzyplug" in before
        assert b"yzzyplug" not in content()
        assert len(content()) < len(before) / 4
        assert (await find(store, "kept"), await find(store, "padding")) == (["kept"], [])
