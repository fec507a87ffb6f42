"""Waiting for functions to park, and moving a fake clock past their sleeps."""

import asyncio


async def parked(harness, handle):
    async with harness.watch_tasks() as frames:
        async for _ in frames:
            if (info := await handle.info()).status == "sleeping":
                return info
    return None


async def run_through(harness, clock, work):
    """Awaits `work`, and jumps the clock whenever the harness has nothing else to do."""
    running = asyncio.ensure_future(work)
    while not running.done():
        if (due := await harness.run_until_idle()) is not None and not running.done():
            clock.advance(max(0, due.timestamp() - clock.now()) + 0.001)
    return running.result()


async def started(harness, task, input=None, **options):
    return await (await harness.root()).start(task, input, **options)
