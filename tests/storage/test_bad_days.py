"""Failing disks and servers, as a harness meets them."""

import asyncio
import json
import shutil
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest

from repertory.actors import HarnessPoisoned, RepertoryError, ToolError, ToolResult, tool
from repertory.storage import StorageCorrupt, opened, storage_for, verify
from repertory.storage.values import pack
from support.office import office
from support.postgres import run_sql


async def texts(chat, kind=None):
    return [entry.text async for entry in chat.entries() if kind in (None, entry.kind)]


async def problems_of(address):
    async with opened(storage_for(address, read_only=True)) as store:
        return await verify(store)


@pytest.mark.parametrize("durability", ["power", "process"])
async def test_only_power_durability_keeps_its_promises_through_a_power_cut(disk, tmp_path, durability):
    charges, acknowledged, cuts = Counter(), [], []

    @tool
    async def charge(text: str) -> str:
        """Charge a card."""
        charges[text] += 1
        if len(cuts) < 4:
            cuts.append((disk.after_power_cut(tmp_path / f"cut-{len(cuts)}"), Counter(charges), list(acknowledged)))
        return "charged"

    async def order(harness, name):
        submission = await (await harness.conversation(name)).submit(f"charge {name}", request_id="order")
        acknowledged.append(name)
        await submission.wait()

    async with office(disk.store(durability=durability), charge) as harness:
        for name in "abcd":
            await order(harness, name)

    lost = repeated = 0
    for address, charges, known in cuts:
        assert await problems_of(address) == []
        async with office(address, charge) as harness:
            for name in known:
                lost += f"charge {name}" not in await texts(await harness.conversation(name))
            await asyncio.gather(*(order(harness, name) for name in "abcd"))
        repeated += charges.total() - len(charges)
        assert len(charges) == 4
    if durability == "power":
        assert (lost, repeated) == (0, 0)
    else:
        assert lost > 0
        assert repeated > 0


async def test_by_default_a_tools_start_is_on_the_disk_before_it_runs(disk, tmp_path):
    cuts = []

    @tool
    async def charge(text: str) -> str:
        """Charge a card."""
        cuts.append(disk.after_power_cut(tmp_path / f"cut-{len(cuts)}"))
        return "charged"

    async with office(disk.store(), charge) as harness:
        await (await harness.root()).ask("charge card", request_id="order")
    async with office(cuts[0], charge) as harness:
        assert "interrupted" in (await (await harness.root()).ask("charge card", request_id="order")).text
    assert len(cuts) == 1


def test_every_lasting_store_survives_a_power_cut_by_default(address):
    assert storage_for(address).durability == "power"


async def test_a_commit_that_waits_for_the_disk_is_unseen_and_stalls_nothing(disk):
    loop, syncing, released = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    def hold(name):
        if name in ("store.db-wal", "commits.jsonl"):
            loop.call_soon_threadsafe(syncing.set)
            assert released.wait(30)

    async with opened(disk.store(durability="power")) as store:
        await store.commit({"a": pack(1)})
        disk.before_sync = hold
        committing = asyncio.create_task(store.commit({"a": pack(2), "b": pack(2)}))
        try:
            await syncing.wait()
            async with store.snapshot() as snapshot:
                assert await store.scan("a", "z", 9) == await snapshot.scan("a", "z", 9) == [("a", pack(1))]
        finally:
            released.set()
        await committing
        assert await store.get(["a", "b"]) == [pack(2)] * 2


ON_A_SMALL_DISK = """
import asyncio, itertools, json, subprocess, sys
from repertory.actors import RepertoryError
from support.internals import ledger_actor as actor
from repertory.storage import opened, storage_for, verify
from support.office import office

folder, address, durability = sys.argv[1:]
actor.RETRY_DELAYS = [delay / 100 for delay in actor.RETRY_DELAYS]

def mount(options):
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)

async def main():
    seen, submitted = {}, []
    mount("size=600k")
    async with office(address, durability=durability) as harness:
        chat = await harness.conversation("chat")
        try:
            for number in itertools.count():
                submission = await chat.submit(text := f"{number} " + "x" * 30_000)
                submitted.append(text)
                await submission.wait()
        except RepertoryError as error:
            seen["full"] = type(error).__name__

    mount("remount,size=20m")
    async with office(address) as harness:
        chat = await harness.conversation("chat")
        await chat.ask("again")
        answers = [entry.text async for entry in chat.entries() if entry.kind == "assistant"]
        seen["all answered"] = answers == [*submitted, "again"] and len(submitted) > 1

    mount("remount,ro")
    try:
        async with office(address):
            pass
    except RepertoryError as error:
        seen["read-only"] = [type(error).__name__, "Read-only file system" in str(error)]
    async with opened(storage_for(address, read_only=True)) as store:
        seen["problems"] = [str(problem) for problem in await verify(store)]

    mount("remount,rw")
    async with office(address) as harness:
        seen["at last"] = (await (await harness.conversation("chat")).ask("hello")).text
    print(json.dumps(seen))

asyncio.run(main())
"""


def on_a_disk_of_its_own(program, folder, *arguments):
    """What the program prints, as JSON. It may mount on the folder."""
    private = ["unshare", "--map-root-user", "--mount"]
    trial = [*private, "mount", "-t", "tmpfs", "tmpfs", folder]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("a small disk of the test's own needs a Linux mount namespace")
    command = [*private, sys.executable, "-c", program, folder, *arguments]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


@pytest.mark.parametrize(("scheme", "durability"), [("", "process"), ("jsonl:", "power")])
def test_a_full_then_read_only_disk_is_a_named_error_and_loses_nothing(tmp_path, scheme, durability):
    seen = on_a_disk_of_its_own(ON_A_SMALL_DISK, tmp_path, f"{scheme}{tmp_path}/store", durability)
    assert seen.pop("full") in ("StorageRejected", "HarnessPoisoned")
    assert seen == {"all answered": True, "read-only": ["StorageError", True], "problems": [], "at last": "hello"}


PRUNING_WITHOUT_ROOM = """
import asyncio, json, os, shutil, subprocess, sys
folder, address, megabytes = sys.argv[1:]
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=60m", "tmpfs", folder], check=True)
os.environ["SQLITE_TMPDIR"] = folder
from repertory.actors import Harness, RepertoryError

async def main():
    async with Harness(address) as harness:
        chats = [await harness.conversation() for _ in range(int(megabytes) * 2)]
        for chat in chats:
            await chat.write("x" * 500_000)
        free, refusal = shutil.disk_usage(folder).free, None
        try:
            await harness.prune(tasks=0)
        except RepertoryError as error:
            refusal = type(error).__name__
        lost = free - shutil.disk_usage(folder).free
        await chats[0].delete()
    async with harness:
        print(json.dumps([refusal, lost < 100_000, len(chats) - len([each async for each in harness.conversations()])]))

asyncio.run(main())
"""


@pytest.mark.parametrize(("scheme", "megabytes"), [("", "35"), ("", "26"), ("jsonl:", "35")])
def test_a_prune_without_room_says_so_and_leaves_the_free_space_and_a_working_store(tmp_path, scheme, megabytes):
    seen = on_a_disk_of_its_own(PRUNING_WITHOUT_ROOM, tmp_path, f"{scheme}{tmp_path}/store", megabytes)
    assert seen == ["StorageError" if scheme else "StorageRejected", True, 1]


async def test_a_restart_of_the_database_poisons_the_harness_and_repeats_nothing(postgres_server, postgres_url):
    charges = []

    @tool
    def charge(text: str) -> str:
        """Charge a card."""
        charges.append(text)
        postgres_server.restart("fast")
        return "charged"

    async with office(postgres_url, charge) as harness:
        chat = await harness.conversation("chat")
        await chat.ask("hello")
        with pytest.raises(HarnessPoisoned):
            await chat.ask("charge card", request_id="order")
    async with office(postgres_url, charge, lock_timeout=20) as harness:
        chat = await harness.conversation("chat")
        assert "interrupted" in (await chat.ask("charge card", request_id="order")).text
        assert await texts(chat, "user") == ["hello", "charge card"]
    assert charges == ["card"]
    assert await problems_of(postgres_url) == []


async def test_nul_comes_back_wherever_it_was_put(address):
    nul = "a\0b"

    @tool
    def echo(text: str) -> str:
        """Return the text."""
        return text

    @tool
    def fail(text: str) -> str:
        """Raise with the text."""
        raise ToolError(text)

    async with office(address, echo, fail) as harness:
        chat = await harness.conversation(nul, metadata={nul: nul})
        first = await chat.submit(f"echo {nul}", request_id=nul)
        await chat.ask(f"fail {nul}")
    async with office(address) as harness:
        chat = await harness.conversation(nul, create=False)
        asked, call, result, answer, _, _, failure, _ = [entry async for entry in chat.entries()]
        assert (asked.text, result.text, answer.text) == (f"echo {nul}", nul, nul)
        assert call.data["calls"][0]["arguments"] == {"text": nul}
        assert failure.text.endswith(nul)
        assert (await chat.submit(f"echo {nul}", request_id=nul)).id == first.id
        assert (await harness.conversation("a")).id != chat.id
    assert await problems_of(address) == []


async def test_data_shaped_like_our_own_stays_plain_data(address):
    lookalike = {"key": "clock", "value": {"__class__": "os.system"}, "checksum": 1, "commit": 1, "put": {}, "rows": 0}

    @tool
    def fetch(text: str) -> ToolResult:
        """Return odd data."""
        return ToolResult("\n" + json.dumps(lookalike) + "\n", details=lookalike)

    async with office(address, fetch) as harness:
        await (await harness.conversation("chat")).ask("fetch it")
    async with office(address) as harness:
        [result] = [entry async for entry in (await harness.conversation("chat")).entries() if "call" in entry.data]
        assert json.loads(result.text) == result.data["details"] == lookalike


def flip_a_letter(address):
    """Damages each row that holds "Lisbon"."""
    if address.startswith("postgresql:"):
        url, schema = address.split("?schema=")
        at = "position('Lisbon' in body)"
        run_sql(url, f'UPDATE "{schema}".rows SET body = set_byte(body, {at}, 97) WHERE {at} > 0')
        return
    path = Path(address.removeprefix("jsonl:"))
    for file in path.glob("*.jsonl") if path.is_dir() else [path]:
        file.write_bytes(file.read_bytes().replace(b"Lisbon", b"Lasbon"))


async def test_a_damaged_row_fails_its_own_conversation_and_no_other(address):
    @tool
    def forget(text: str) -> str:
        """Return nothing of the text."""
        return "done"

    async with office(address, forget) as harness:
        hurt, whole = await harness.conversation("hurt"), await harness.conversation("whole")
        await hurt.ask("forget Lisbon")
        await whole.ask("Porto")
    flip_a_letter(address)
    async with office(address) as harness:
        hurt, whole = await harness.conversation("hurt"), await harness.conversation("whole")
        with pytest.raises(StorageCorrupt):
            await texts(hurt)
        with pytest.raises(RepertoryError, match="checksum"):
            await asyncio.wait_for(hurt.ask("more"), 20)
        assert (await whole.ask("Faro")).text == "Faro"
        assert await texts(whole, "user") == ["Porto", "Faro"]
    assert {problem.conversation for problem in await problems_of(address) if problem.key} == {hurt.id}
