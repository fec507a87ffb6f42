"""Our own parsers give a right result or a named error. Lines are sealed anew, so that no checksum shields them."""

import json
import os
import random
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from repertory.actors import InvalidInput, LimitExceeded, NotFound, Workers
from repertory.storage import (
    JsonlStorage,
    StorageError,
    export_store,
    import_store,
    keys,
    opened,
    storage_for,
    verify,
)
from repertory.storage.lines import seal
from repertory.storage.values import pack
from support.agents import make_harness

OLD_EXPORT = Path(__file__).parents[1] / "formats/v1/export.jsonl"
ODD_TEXTS = ["", " ", "/", "\0", "\n", "é", "\x7f", "٣", "²", "%", "%00", "%ff", "_", "..", "x" * 5000, "9" * 5000]
ODD_VALUES = [None, True, -1, 0, 1, 2, 2**63 - 1, 1.5, [], [[]], [None], {}, {"": {}}, "c0_11", *ODD_TEXTS]


def mutated(chance, value):
    """With one part, or one name, changed or dropped."""
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.15:
        return chance.choice(ODD_VALUES)
    value = value.copy()
    place = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (how := chance.random()) < 0.8:
        value[place] = mutated(chance, value[place])
    elif (dropped := value.pop(place)) and how < 0.9 and isinstance(value, dict):
        value[chance.choice(ODD_TEXTS)] = dropped
    return value


def with_a_mutated_line(chance, content):
    lines = content.splitlines(keepends=True)
    fields = json.loads(lines[at := chance.randrange(len(lines))])
    del fields["checksum"]
    changed = mutated(chance, fields)
    lines[at] = seal(changed) if isinstance(changed, dict) else json.dumps(changed).encode() + b"\n"
    return b"".join(lines)


def misspelt(chance, text, parts=()):
    for _ in range(chance.randint(1, 3)):
        at = chance.randint(0, len(text))
        text = text[:at] + chance.choice([*ODD_TEXTS, "\ud800", *parts]) + text[at + chance.choice([0, 0, 1, 4]) :]
    return text


async def test_the_files_of_a_jsonl_store(tmp_path):
    async with opened(JsonlStorage(sound := tmp_path / "sound")) as store:
        await store.commit({"a": pack(1), "entry/b": pack({"text": "hi"})})
        await store.commit({"a": None, "c": pack([2]), "document/d": pack({})})
    chance, outcomes = random.Random(3), Counter()
    for _ in range(250):
        shutil.rmtree(folder := tmp_path / "fuzzed", ignore_errors=True)
        file = shutil.copytree(sound, folder) / chance.choice(["commits.jsonl"] * 3 + ["state.1.jsonl"])
        file.write_bytes(with_a_mutated_line(chance, file.read_bytes()))
        try:
            async with opened(JsonlStorage(folder, read_only=chance.random() < 0.7)) as store:
                await verify(store)
                await store.scan("", keys.end_of(""), 10)
            outcomes["read"] += 1
        except StorageError:
            outcomes["refused"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 10


async def test_an_export_of_the_old_format(tmp_path):
    header, *rows, _ = OLD_EXPORT.read_bytes().splitlines(keepends=True)
    chance, outcomes = random.Random(4), Counter()
    for number in range(500):
        few = [rows[at] for at in sorted(chance.sample(range(len(rows)), 4))]
        content = with_a_mutated_line(chance, b"".join([header, *few, seal({"rows": 4})]))
        (file := tmp_path / "export.jsonl").write_bytes(content)
        async with opened(storage_for("memory:")) as store:
            try:
                await import_store(file, store)
            except StorageError:
                outcomes["refused"] += 1
                continue
            await verify(store)
            if not number % 10:
                await export_store(store, tmp_path / f"{number}.jsonl")
            outcomes["imported"] += 1
    assert min(outcomes["imported"], outcomes["refused"]) > 50


@pytest.mark.parametrize(
    "address", ["agents.db", "~/agents.db", "jsonl:agents", "memory:", "postgresql://ada:hunter2@db:5432/app?schema=s"]
)
def test_addresses_of_stores(address):
    """None is opened. Its name and its errors may be logged, so neither may hold the password."""
    chance = random.Random(5)
    for _ in range(1500):
        text = misspelt(chance, address, [*":@?&=[],#~", "://", "schema=", "port=", "host="])
        try:
            shown = getattr(storage_for(text), "name", "")
        except ValueError as error:
            assert type(error) is ValueError and str(error).endswith("."), text
            shown = str(error)
        assert not (text.startswith("postgresql://ada:hunter2@") and "hunter2" in shown), text
        assert b"\0" not in os.fsencode(shown)


def test_addresses_of_workers():
    chance = random.Random(6)
    for _ in range(1500):
        with suppress(InvalidInput):
            listen = Workers(listen=misspelt(chance, "10.0.0.5:7420", ":[]-+")).listen
            assert listen.strip().isprintable() and listen.rpartition(":")[0].encode("idna")


def test_any_text_is_one_printable_part_of_a_key_of_its_own():
    chance = random.Random(7)
    texts = {misspelt(chance, "a", "#%2F:") for _ in range(3000)}
    parts = {keys.segment(each) for each in texts}
    assert len(parts) == len(texts)
    assert all(each.isascii() and each.isprintable() and "/" not in each and len(each) <= 200 for each in parts)


async def test_ids_and_cursors(file_address):
    async def first(items):
        await anext(items, None)

    async with make_harness(file_address) as harness:
        chat = await harness.conversation()
        sent = await chat.submit("hi")
        await sent.wait()
        entry = await anext(chat.entries())
        uses = [
            harness.submission,
            harness.task,
            chat.fork,
            harness.inspect,
            lambda text: harness.conversation(text, create=False),
            lambda text: harness.inspect(after=text, limit=1),
            lambda text: first(harness.conversations(after=text)),
            lambda text: first(harness.conversations(parent=text)),
            lambda text: first(chat.entries(after=text)),
            lambda text: first(chat.search("hi", before=text)),
        ]
        chance, refused = random.Random(8), 0
        for _ in range(2000):
            text = misspelt(chance, chance.choice([chat.id, sent.id, entry.id, f"t{sent.id[1:]}"]), "0f1")
            try:
                await chance.choice(uses)(text)
            except (InvalidInput, LimitExceeded, NotFound):
                refused += 1
        assert refused > 1500
        assert (await chat.ask("still there?")).status == "done"
