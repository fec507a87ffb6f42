"""Waiting for a task's state, for which subscribers get no event."""

import asyncio


async def until(harness, look):
    """Asks `look` again after each commit, and returns its first true answer."""
    committed = asyncio.Event()
    unsubscribe = harness._kernel().line.feed.subscribe(lambda commit: committed.set())
    try:
        async with asyncio.timeout(60):
            while True:
                committed.clear()
                if found := await look():
                    return found
                await committed.wait()
    finally:
        unsubscribe()


async def in_status(harness, handle, status):
    async def look():
        info = await handle.state()
        return info if info.status == status else None

    return await until(harness, look)


async def sleepers(harness, signal, count=1):
    async def look():
        found = [each async for each in harness.sleeping(signal)]
        return found if len(found) == count else None

    return await until(harness, look)
