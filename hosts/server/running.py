"""Running a server in this process, from taking the port to a graceful end."""

import asyncio
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Final

import uvicorn

from ..listening import listen, url_of
from ..wire import PORT
from .app import Server

_LAST_RESPONSES: Final = 2
"""Seconds for responses to leave once the harness has closed. Only a stalled reader needs them all."""


async def serve(
    server: Server,
    *,
    host: str = "127.0.0.1",
    port: int = PORT,
    listener: socket.socket | None = None,
    on_ready: Callable[[str], object] | None = None,
    stop: asyncio.Event | None = None,
) -> None:
    """Serves until `stop` is set or, without one, until SIGTERM or SIGINT. `on_ready` gets the server's URL.

    A `listener` stands in for `host` and `port`.
    """
    with ExitStack() as stack:
        # The port comes first, so that no work is resumed by a server that then cannot start.
        listener = stack.enter_context(listener or listen(host, port))
        stop = stop or stack.enter_context(_set_by_signals())
        config = uvicorn.Config(
            server, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=_LAST_RESPONSES
        )
        web = _Uvicorn(config)
        serving: asyncio.Task[None] | None = None
        try:
            # The harness closes before the connections do, which ends every stream and wait with a reason.
            async with server.lifespan():
                serving = asyncio.create_task(web.serve([listener]))
                serving.add_done_callback(lambda _: stop.set())
                if on_ready is not None:
                    on_ready(url_of(listener))
                await stop.wait()
        finally:
            web.should_exit = True
            if serving is not None:
                await serving


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()


@contextmanager
def _set_by_signals() -> Iterator[asyncio.Event]:
    """A second signal ends the process at once, which loses nothing that was acknowledged."""
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def on_signal(number: int, frame: object) -> None:
        for each in before:
            signal.signal(each, signal.SIG_DFL)
        loop.call_soon_threadsafe(stop.set)

    before = {number: signal.signal(number, on_signal) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
