import asyncio
import random

import msgpack
import pytest
import typer
from typer.testing import CliRunner

from repertory.hosts.cli import store as commands
from repertory.storage import MemoryStorage, StorageError, opened, storage_for, verify
from repertory.storage.records import decode, encode
from support.office import office, parked, rows_of


async def fill(store):
    """Finished and unfinished work: an approval in a subagent, with a message queued behind it."""
    asked = asyncio.Queue()
    async with office(store, asked=asked) as harness:
        chat = await harness.conversation("chat", metadata={"tenant": "acme"})
        await chat.ask("delegate hello", request_id="first")
        await chat.fork("fork")
        await chat.submit("delegate approve refund", request_id="second")
        await parked(store, task_id := await asked.get())
        await chat.submit("later", request_id="third")
    return task_id


async def finish(store, task_id):
    async with office(store) as harness:
        chat = await harness.conversation("chat")
        await harness.signal(task_id, "reply", "yes")
        answer = await chat.ask("delegate approve refund", request_id="second")
        return answer.text, (await chat.ask("later", request_id="third")).text


async def problems_in(rows):
    async with opened(MemoryStorage()) as store:
        await store.commit(rows)
        return await verify(store)


@pytest.fixture
async def rows():
    await fill(store := MemoryStorage())
    async with opened(store):
        return await rows_of(store)


async def test_a_store_is_sound_after_every_commit():
    class Verified(MemoryStorage):
        async def commit(self, batch):
            await super().commit(batch)
            found.append(await verify(self))

    found, store = [], Verified()
    assert await finish(store, await fill(store)) == ("refund: yes", "later")
    assert len(found) > 15
    assert not any(found)


async def test_the_loss_of_any_row_that_matters_is_found(rows):
    def may_be_pruned(key):
        return key.startswith(("memo/", "usage/")) or (
            key.startswith("task/") and decode(key, rows[key]).status == "terminal"
        )

    unnoticed = [key for key in rows if not may_be_pruned(key) and not await problems_in(rows | {key: None})]
    assert unnoticed == []


async def test_a_row_of_the_wrong_shape_is_a_problem_and_never_a_crash(rows):
    for key in rows:
        for body in (b"\xc1", encode([7])):
            if not key.startswith(
                ("memo/", "live/", "run/", "ready/", "signal/", "child/", "fork/", "tag/", "active/", "ended/")
            ):
                assert key in [problem.key for problem in await problems_in(rows | {key: body})]


@pytest.mark.parametrize(
    ("family", "which", "changes", "message"),
    [
        ("conversation", lambda it: it.live, {"live": 2}, "counts 2 unfinished"),
        ("conversation", lambda it: it.holds_owner, {"holds_owner": False}, "counts 1 unfinished"),
        ("conversation", lambda it: it.inbox, {"inbox": {}}, "in the lane follow_up"),
        ("conversation", lambda it: it.run, {"run": None}, "no run will answer"),
        ("conversation", lambda it: it.name, {"name": "other"}, "name/other, is missing"),
        ("task", lambda it: it.live, {"live": 0}, "counts 0 unfinished"),
        ("task", lambda it: it.child_wait, {"child_wait": {"left": 2}}, "counts 2 awaited"),
        ("task", lambda it: it.sleep, {"sleep": {"signal": "other"}}, "does not agree"),
        ("task", lambda it: it.sleep, {"input": {"id": "other"}}, "has no result"),
        ("task", lambda it: it.sleep, {"owner": "t0_11_3fff"}, "older than its owner"),
        ("task", lambda it: it.outcome, {"outcome": None}, "with the outcome None"),
        ("entry", lambda it: "call" in it.data, {"data": {"call": "other"}}, "never made"),
        ("entry", lambda it: True, {"id": "e0_11_11"}, "holds the record of"),
        ("entry", lambda it: True, {"seq": 10_000}, "behind the rows"),
    ],
)
async def test_records_that_disagree_are_found(rows, family, which, changes, message):
    records = {key: decode(key, body) for key, body in rows.items() if key.startswith(family + "/")}
    key = next(key for key, record in records.items() if which(record))
    problems = await problems_in(rows | {key: encode(msgpack.unpackb(rows[key]) | changes)})
    assert message in " ".join(map(str, problems))


def command(*arguments):
    app = typer.Typer()
    commands.register(app)
    result = CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False)
    return result.exit_code, result.output


async def read(address):
    async with opened(storage_for(address, read_only=True)) as store:
        return await rows_of(store)


def test_a_store_moves_through_every_back_end_with_its_parked_work(new_address, tmp_path):
    first, *others = map(new_address, ["sqlite", "jsonl", "postgres", "sqlite"])
    task_id = asyncio.run(fill(storage_for(first)))
    rows = asyncio.run(read(first))
    for number, (source, target) in enumerate(zip([first, *others], others, strict=False)):
        assert command("export", source, tmp_path / f"{number}.jsonl")[0] == 0
        assert command("import", tmp_path / f"{number}.jsonl", target) == (0, f"Imported {len(rows)} rows.\n")
        assert command("verify", target) == (0, "The store is sound.\n")
        assert asyncio.run(read(target)) == rows
    backup = new_address("sqlite")
    assert command("backup", others[1], backup)[0] == 0
    for address in (*others, backup):
        assert asyncio.run(finish(address, task_id)) == ("refund: yes", "later")


def test_the_commands_report_damage_and_can_copy_around_it(tmp_path):
    asyncio.run(fill(storage_for(path := tmp_path / "store.db")))
    path.write_bytes(path.read_bytes().replace(b"delegate hello", b"delegate HELLO"))
    code, output = command("verify", path)
    assert (code, output.count("entry/"), "1 problem." in output) == (1, 1, True)
    copy = tmp_path / "copy.db"
    assert command("backup", path, copy)[0] == 1
    assert "did not finish" in command("verify", copy)[1]

    async def run_the_copy():
        async with office(copy):
            pass

    with pytest.raises(StorageError, match="did not finish"):
        asyncio.run(run_the_copy())
    code, output = command("backup", path, copy, "--skip-damaged")
    assert (code, output.count("Left out the damaged row entry/")) == (0, 1)
    assert "is missing" in command("verify", copy)[1]


def test_damaged_pages_are_damage_and_a_missing_store_is_not(tmp_path):
    asyncio.run(fill(storage_for(path := tmp_path / "store.db")))
    whole = path.read_bytes()
    for damaged in (whole[:4096] + b"\xff" * 2048 + whole[6144:], whole[:4096]):
        path.write_bytes(damaged)
        code, output = command("verify", path)
        assert (code, "repertory verify" in output) == (1, False)
    assert command("verify", tmp_path / "typo\x1b[2J.db") == (
        2,
        f"There is no store at {tmp_path}/typo\\x1b[2J.db. Check the address: opening to read creates none.\n",
    )


def test_no_partition_is_passed_over_in_silence(postgres_url, tmp_path):
    async def write(partition):
        async with opened(storage_for(postgres_url, partition=partition)) as store:
            await store.commit({"clock": encode({"seq": partition, "next": 1})})

    for partition in (0, 3):
        asyncio.run(write(partition))
    code, output = command("backup", postgres_url, tmp_path / "copy.db")
    assert (code, "[0, 3]" in output) == (2, True)
    assert command("backup", postgres_url, tmp_path / "copy.db", "--partition", 3) == (0, "Copied 1 row.\n")
    assert asyncio.run(read(tmp_path / "copy.db")) == {"clock": encode({"seq": 3, "next": 1})}


async def test_a_fuzzed_database_gives_the_same_rows_or_is_found_damaged(tmp_path):
    await fill(storage_for(path := tmp_path / "store.db"))
    whole, rows, chance, noticed = path.read_bytes(), await read(path), random.Random(4), 0
    for _ in range(100):
        content = bytearray(whole)
        content[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        path.write_bytes(content)
        try:
            async with opened(storage_for(path, read_only=True)) as store:
                if await verify(store):
                    noticed += 1
                else:
                    assert await rows_of(store) == rows
        except StorageError:
            noticed += 1
    assert noticed > 20


def test_a_refused_source_leaves_no_target_to_pass_for_a_copy(tmp_path):
    async def cut_off():
        async with opened(storage_for(tmp_path / "half.db")) as store:
            await store.commit({"importing": encode(True)})

    asyncio.run(cut_off())
    assert "not a Repertory export" in command("import", tmp_path / "half.db", tmp_path / "copy.db")[1]
    assert "did not finish" in command("backup", tmp_path / "half.db", tmp_path / "copy.db")[1]
    assert not list(tmp_path.glob("copy*"))


@pytest.mark.parametrize(
    ("address", "message"),
    [("x" * 300, "name too long"), ("~draft.db", "no store at"), ("jsonl:~draft", "no store"), ("memory:", "lasting")],
    ids=["long", "tilde", "tilde-jsonl", "memory"],
)
def test_an_unusable_address_is_not_reported_as_damage(address, message):
    code, output = command("verify", address)
    assert (code, message in output) == (2, True)


def test_a_partition_is_restored_under_its_own_number_only(new_address, tmp_path):
    source, target, copy = new_address("postgres"), new_address("postgres"), tmp_path / "copy.db"

    async def ask(address, **options):
        async with office(address, **options) as harness:
            chat = await harness.conversation("chat")
            await chat.ask("hello")
            return chat.id[:3], len([entry async for entry in chat.entries() if entry.kind == "user"])

    asyncio.run(ask(source, partition=3))
    assert command("backup", source, copy, "--partition", 3)[0] == 0
    code, output = command("backup", copy, target)
    assert (code, "Give --partition 3." in output, asyncio.run(read(target))) == (2, True, {})
    assert command("backup", copy, target, "--partition", 3)[0] == 0
    assert asyncio.run(ask(target, partition=3)) == asyncio.run(ask(copy)) == ("c3_", 2)
