"""Helpers for tests of isolated tools."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from repertory.actors import Streamed


class Printed:
    """What tools print, as it is committed."""

    def __init__(self, harness):
        self._pieces = asyncio.Queue()
        harness.subscribe(lambda event: type(event) is Streamed and event.text and self._pieces.put_nowait(event))

    async def next(self):
        return (await asyncio.wait_for(self._pieces.get(), 60)).text

    async def pid(self):
        return int((await self.next()).split()[0])


async def result_of(harness, words):
    """The last tool result of a new conversation that is asked these words."""
    chat = await harness.conversation()
    await chat.ask(words, timeout=90)
    return await last_result(chat)


async def last_result(chat):
    return [entry async for entry in chat.entries() if entry.kind == "tool_result"][-1]


async def until_shown(harness, words):
    """Why a call waits is not committed state, so no event tells of it."""
    async with asyncio.timeout(60):
        while words not in str(await harness.inspect()):
            await asyncio.sleep(0.01)


def marked_processes(mark):
    """The live processes whose environment has this text, which are those that a test's host started."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark.encode() in (entry / "environ").read_bytes() and int(entry.name) != os.getpid():
                found.append(int(entry.name))
    return found


def descriptors(pid):
    found = []
    for each in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.append(os.readlink(each))
    return found


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
