"""Passing a request on to another member, and its response back."""

import asyncio
import socket
from collections import defaultdict
from typing import Final
from urllib.parse import quote, urlsplit

import httpcore
from starlette.types import Scope, Send

from ..server.request_checks import route_of

PARTITION_HEADER: Final = "repertory-partition"
"""Marks a request that was forwarded, and is to be answered from this partition or not at all."""

Unreachable: Final = (httpcore.ConnectError, httpcore.ConnectTimeout)
"""The request surely never arrived."""
Broken: Final = (httpcore.NetworkError, httpcore.ProtocolError, httpcore.TimeoutException)

# The owner checks the token and the Host again, and so trusts no member more than it does the caller.
_PASSED_ON: Final = (b"authorization", b"host")
_PASSED_BACK: Final = (
    b"content-type",
    b"content-length",
    b"cache-control",
    b"x-accel-buffering",
    b"retry-after",
    b"x-vercel-ai-ui-message-stream",
)
_CONNECT_SECONDS: Final = 1.0
_IDLE_SECONDS: Final = 3.0
"""Less than the other side keeps a connection for."""

# A wait may be silent for an hour, so only TCP can tell that the way to a member is gone. It does in about 10 seconds.
_PROBES: Final = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 10_000}
_SOCKET_OPTIONS: Final = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *((socket.IPPROTO_TCP, getattr(socket, name), value) for name, value in _PROBES.items() if hasattr(socket, name)),
]


class Peers:
    """Keeps its own stacks of idle connections: httpcore's pool looks at every open watch for each request."""

    def __init__(self) -> None:
        self._idle: defaultdict[str, list[httpcore.AsyncHTTPConnection]] = defaultdict(list)

    async def forward(self, url: str, partition: int, scope: Scope, body: bytes, send: Send) -> None:
        place = urlsplit(url)
        path = quote(place.path.rstrip("/") + route_of(scope), safe="/%").encode()
        target = httpcore.URL(
            scheme=place.scheme, host=place.hostname or "", port=place.port, target=path + b"?" + scope["query_string"]
        )
        headers = [(name, value) for name, value in scope["headers"] if name in _PASSED_ON]
        headers.append((PARTITION_HEADER.encode(), b"%d" % partition))
        await self._drop_expired()
        idle = self._idle[url]
        connection = idle.pop() if idle else _connection(target.origin)
        try:
            if connection.is_idle() and connection.is_available() and connection.has_expired():
                raise httpcore.ConnectError("The member has closed the connection.")
            async with connection.stream(
                scope["method"],
                target,
                headers=headers,
                content=body,
                extensions={"timeout": {"connect": _CONNECT_SECONDS}},
            ) as response:
                headers = [(name.lower(), value) for name, value in response.headers if name.lower() in _PASSED_BACK]
                await send({"type": "http.response.start", "status": response.status, "headers": headers})
                if any(name == b"content-length" for name, _ in headers):
                    last = await response.aread()
                else:
                    last = b""
                    async for piece in response.aiter_stream():
                        await send({"type": "http.response.body", "body": piece, "more_body": True})
        except BaseException:
            await asyncio.shield(connection.aclose())
            raise
        if connection.is_available():
            self._idle[url].append(connection)
        await send({"type": "http.response.body", "body": last})

    async def close(self) -> None:
        idle, self._idle = self._idle, defaultdict(list)
        for connection in (each for stack in idle.values() for each in stack):
            await connection.aclose()

    async def _drop_expired(self) -> None:
        for stack in list(self._idle.values()):
            while stack and stack[0].has_expired():
                await stack.pop(0).aclose()


def _connection(origin: httpcore.Origin) -> httpcore.AsyncHTTPConnection:
    return httpcore.AsyncHTTPConnection(origin, keepalive_expiry=_IDLE_SECONDS, socket_options=_SOCKET_OPTIONS)
