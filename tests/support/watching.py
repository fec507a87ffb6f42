"""Waiting for a task's state, for which subscribers get no event."""

import asyncio
import inspect

from support.internals import engine_of


async def until(harness, look):
    """Asks `look`, which is plain or async, again after each commit, and returns its first true answer."""
    committed = asyncio.Event()
    unsubscribe = engine_of(harness).ledger.feed.subscribe(lambda commit: committed.set())
    try:
        async with asyncio.timeout(60):
            while True:
                committed.clear()
                if found := (await seen if inspect.isawaitable(seen := look()) else seen):
                    return found
                await committed.wait()
    finally:
        unsubscribe()


async def in_status(harness, handle, status):
    async def look():
        info = await handle.info()
        return info if info.status == status else None

    return await until(harness, look)


async def sleepers(harness, signal, count=1):
    async def look():
        found = [each async for each in harness.sleeping(signal)]
        return found if len(found) == count else None

    return await until(harness, look)


async def at_rest(harness):
    async def look():
        return not await harness.inspect()

    await until(harness, look)


class Reports(list):
    """An `on_report` that keeps what it gets."""

    def __init__(self):
        self._arrived = asyncio.Event()

    def __call__(self, report):
        self.append(report)
        self._arrived.set()

    async def first(self, kind):
        while not (found := [each for each in self if each.kind == kind]):
            self._arrived.clear()
            await self._arrived.wait()
        return found[0]
