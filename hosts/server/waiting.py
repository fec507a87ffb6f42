"""Waits and streams last only while their client stays and the web server runs."""

import asyncio
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Final

import uvicorn
from starlette.types import Receive

_LOOK_EVERY: Final = 1.0


async def unwanted(receive: Receive) -> None:
    """Returns when the client has left, or the uvicorn that runs a mounting app has begun to stop.

    uvicorn tells an app of its end only once all responses are whole. But it can be found by its signal handler.
    """
    web = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    hang_up = asyncio.create_task(_hang_up(receive))
    try:
        while isinstance(web, uvicorn.Server) and not hang_up.done():
            if web.started and not all(listener.is_serving() for listener in web.servers):
                return
            await asyncio.wait([hang_up], timeout=_LOOK_EVERY)
        await hang_up
    finally:
        hang_up.cancel()


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def first_of(*jobs: Coroutine[Any, Any, object]) -> int:
    """Runs them until one ends. Gives that one's position, or raises what it raised."""
    tasks = list(map(asyncio.create_task, jobs))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    first = min(map(tasks.index, done))
    tasks[first].result()
    return first


async def while_wanted(receive: Receive, wait: Coroutine[Any, Any, object]) -> bool:
    """Whether the wait came to its end, before its timeout and while it was wanted."""
    with suppress(TimeoutError):
        return await first_of(wait, unwanted(receive)) == 0
    return False
