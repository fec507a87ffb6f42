"""Where workers connect to their host."""

import asyncio
import contextlib
import logging
import secrets
import socket
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from typing import Final

from .link import VERSION, BadSignature, Kind, Link, Refused

log = logging.getLogger("repertory")

_HELLO_SECONDS: Final = 30


class Listener:
    def __init__(self, secret: str, on_machine: Callable[[Link], Awaitable[None]] | None = None) -> None:
        self.secret = secret
        self._on_machine = on_machine
        self._expected: dict[str, asyncio.Future[Link]] = {}
        self._handshakes: set[asyncio.Task[None]] = set()
        self._resources = contextlib.ExitStack()

    async def open_locally(self) -> str:
        """Listens on a Unix socket. On Linux it has no file, so a killed host leaves none."""
        if sys.platform == "linux":
            path = f"\0repertory-{secrets.token_hex(8)}"
        else:
            path = f"{self._resources.enter_context(tempfile.TemporaryDirectory())}/socket"
        self._resources.callback((await asyncio.start_unix_server(self._arrived, path)).close)
        return path

    async def open(self, host: str, port: int) -> str:
        """Listens on the network, and returns the address that `host` stands for."""
        server = await asyncio.start_server(self._arrived, host, port, family=socket.AF_INET)
        self._resources.callback(server.close)
        return str(server.sockets[0].getsockname()[0])

    @contextlib.contextmanager
    def expecting(self) -> Iterator[tuple[str, "asyncio.Future[Link]"]]:
        """A ticket that lets one worker in, and the link that it will come with."""
        ticket = secrets.token_hex(16)
        arrival = self._expected[ticket] = asyncio.get_running_loop().create_future()
        try:
            yield ticket, arrival
        finally:
            del self._expected[ticket]

    async def close(self) -> None:
        self._resources.close()
        for handshake in self._handshakes:
            handshake.cancel()
        await asyncio.gather(*self._handshakes, return_exceptions=True)

    def _arrived(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        handshake = asyncio.create_task(self._admit(Link(reader, writer), writer.get_extra_info("peername")))
        self._handshakes.add(handshake)
        handshake.add_done_callback(self._handshakes.discard)

    async def _admit(self, link: Link, peer: object) -> None:
        try:
            async with asyncio.timeout(_HELLO_SECONDS):
                await link.greet(self.secret, as_host=True)
                _, hello = await link.receive_json()
            if hello["version"] != VERSION:
                link.send_json(Kind.REFUSED, f"The host runs {VERSION}, and this is {hello['version']}. Use the same.")
            elif "ticket" not in hello and self._on_machine is not None:
                await self._on_machine(link)
            elif (arrival := self._expected.get(hello.get("ticket"))) is not None and not arrival.done():
                link.send_json(Kind.WELCOME, None)
                arrival.set_result(link)
                return
        except BadSignature:
            log.warning("A worker at %s was refused: it has another secret.", peer)
            link.send_json(Kind.REFUSED, "")  # It cannot check this either, which tells it why.
        except (OSError, Refused):
            pass
        except BaseException:
            link.abort()
            raise
        link.abort()
