"""Long output is kept in the store, for its conversation alone."""

import base64
import random
import re
import subprocess
import sys
import tracemalloc
import zlib

import pytest

from repertory.extensions import Coding
from support.obedient import call, obedient_harness

both_kinds = pytest.mark.parametrize("kind", ["local", "like-ssh"])


async def saved(chat, command="seq 10000"):
    return (await call(chat, "bash", command=command)).data["details"]["output_file"]


@both_kinds
async def test_long_output_keeps_its_end_and_can_be_read_whole(chat, tmp_path, folder):
    result = await call(chat, "bash", command="seq 10000; exit 1")
    path = result.data["details"]["output_file"]
    assert result.text.startswith("8011\n8012\n")
    assert result.text.endswith(
        f"10000\n[This is the end of 48,894 bytes of output. `read` shows all of it at {path}]\n[Exit status 1.]"
    )
    pages = [(await call(chat, "read", path=path, offset=offset)).text for offset in range(1, 10001, 1990)]
    assert re.findall(r"^\d+$", "\n".join(pages), re.MULTILINE) == [str(number) for number in range(1, 10001)]
    assert list(tmp_path.rglob("*")) == [folder]


@both_kinds
async def test_a_hundred_megabytes_take_little_memory(chat):
    tracemalloc.start()
    try:
        result = await call(chat, "bash", command="head -c 100000000 /dev/zero | tr '\\0' x; echo END")
        found = await call(chat, "read", path=result.data["details"]["output_file"], find="END")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "xxxEND\n[This is the end of 100,000,004 bytes of output. `read` shows all of it" in result.text
    assert found.text.endswith("xxxEND\n")
    assert peak < 10_000_000


async def test_output_that_does_not_compress_is_saved_in_part_and_says_so(chat, folder):
    content = base64.encodebytes(random.Random(1).randbytes(6_000_000))
    (folder / "noise").write_bytes(content)
    result = await call(chat, "bash", command="cat noise")
    kept = int(re.search(r"shows the first ([\d,]+) at", result.text)[1].replace(",", ""))
    assert 4 * 2**20 < kept < len(content)
    last = await call(chat, "read", path=result.data["details"]["output_file"], offset=kept // 77, limit=1)
    assert last.text.startswith(content.splitlines()[kept // 77 - 1].decode())


async def test_binary_output_can_be_read(chat):
    path = await saved(chat, "printf 'a\\0\\377\\n'; seq 3000")
    assert (await call(chat, "read", path=path, limit=1)).text.startswith("a\0\ufffd\n")


async def test_no_other_conversation_reads_it(harness, chat):
    path = await saved(chat)
    for other in (await harness.conversation("other"), await chat.fork()):
        for asked in (path, "output:nonsense"):
            assert "has no saved output" in (await call(other, "read", path=asked)).text


@pytest.mark.parametrize("how", ["delete", "prune", "prune offline"])
async def test_it_outlasts_a_restart_and_goes_with_its_conversation(folder, tmp_path, how):
    store = tmp_path / "agents.db"
    harness = obedient_harness(Coding(), store=store, directory=folder)
    async with harness:
        path = await saved(await harness.conversation("chat"))
    start = base64.b64encode(zlib.compress("".join(f"{number}\n" for number in range(1, 10001)).encode(), 1))[:60]
    assert start in store.read_bytes()
    async with harness:
        chat = await harness.conversation("chat")
        assert (await call(chat, "read", path=path, limit=1)).text.startswith("1\n")
        if how == "delete":
            await chat.delete(erase=True)
        elif how == "prune":
            await harness.prune(conversations=0)
    if how == "prune offline":
        subprocess.run(
            [sys.executable, "-m", "repertory.hosts.cli", "prune", store, "--conversations", "0s"], check=True
        )
    assert not any(start in each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())
