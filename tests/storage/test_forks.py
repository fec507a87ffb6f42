"""A process that forks with a harness at hand, as gunicorn does with --preload."""

import subprocess
import sys
from pathlib import Path

import pytest

PRELUDE = """
import asyncio, gc, os, sys
from repertory.actors import HarnessClosed
from repertory.storage import StorageError, StorageLocked, opened, storage_for, verify
from support.office import office

address = sys.argv[1]
harness = office(address)

async def ask(text):
    assert (await (await harness.root()).ask(text)).text == text

async def refused(call, error=HarnessClosed, words=("forked", "after the fork")):
    try:
        await call()
    except error as raised:
        assert all(word in str(raised) for word in words), raised
    else:
        raise AssertionError(f"{call} went through")

def reap(child):
    assert os.waitpid(child, 0)[1] == 0

async def show():
    async with office(address) as again:
        print(*[each.text async for each in (await again.root()).entries() if each.kind == "user"])
    async with opened(storage_for(address, read_only=True)) as store:
        assert await verify(store) == []
"""

USED_IN_THE_CHILD = """
loop = asyncio.new_event_loop()
loop.run_until_complete(harness.open())
chat = loop.run_until_complete(harness.root())
loop.run_until_complete(ask("before"))

async def use():
    for call in (harness.root, harness.open, harness.wait_closed, lambda: chat.ask("child"), chat.info):
        await refused(call)
    assert not harness.is_open
    await harness.close()

for runner in (asyncio.run, loop.run_until_complete):
    if not (child := os.fork()):
        runner(use())
        asyncio.run(refused(office(address).open, StorageLocked, ()))
        del harness, chat, loop, runner
        gc.collect()
        sys.exit()
    reap(child)
    loop.run_until_complete(refused(office(address).open, StorageLocked, ()))
    loop.run_until_complete(ask("after"))
loop.run_until_complete(harness.close())
asyncio.run(show())
"""

CHILD_OUTLIVES_THE_OPENING = """
loop = asyncio.new_event_loop()
store = storage_for(address)
harness = office(store)
loop.run_until_complete(harness.open())
loop.run_until_complete(ask("first"))
wait, go = os.pipe()

async def use():
    for call in (lambda: store.commit({"clock": None}), lambda: store.get(["clock"]), store.open):
        await refused(call, StorageError)
    if ":" not in address:
        await refused(storage_for(address, read_only=True).open, StorageError)
    await store.close()

if not (child := os.fork()):
    os.read(wait, 1)
    asyncio.run(use())
    sys.exit()
for text in ("second", "third"):
    loop.run_until_complete(harness.close())
    loop.run_until_complete(harness.open())
    loop.run_until_complete(ask(text))
loop.run_until_complete(harness.close())
os.write(go, b"!")
reap(child)
asyncio.run(show())
"""

CHILD_UNWINDS = """
async def main():
    async with harness:
        await ask("before")
        if not (child := os.fork()):
            sys.exit()
        reap(child)
        await ask("after")
    await show()

asyncio.run(main())
"""

NOT_OPEN_AT_THE_FORK = """
async def visit(text):
    async with harness:
        await ask(text)

for text in ("made", "closed"):
    if not (child := os.fork()):
        asyncio.run(visit(text))
        sys.exit()
    reap(child)
    asyncio.run(visit("parent"))
asyncio.run(show())
"""

UNWINDS = pytest.mark.skipif(sys.version_info >= (3, 14), reason="No forked child can leave asyncio.run there")


@pytest.mark.parametrize(
    ("program", "stored"),
    [
        pytest.param(USED_IN_THE_CHILD, "before after after", id="any use in the child raises"),
        pytest.param(CHILD_OUTLIVES_THE_OPENING, "first second third", id="a late exit undoes nothing"),
        pytest.param(CHILD_UNWINDS, "before after", id="the child exits through the parent's blocks", marks=UNWINDS),
        pytest.param(NOT_OPEN_AT_THE_FORK, "made parent closed parent", id="a harness that was not open works"),
    ],
)
def test_a_store_has_one_writer_across_a_fork(address, program, stored):
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + program, address],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stderr, done.stdout.strip()) == (0, "", stored)
