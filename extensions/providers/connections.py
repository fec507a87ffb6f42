"""Kept-alive connections at a constant cost per request."""

import asyncio
import os
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cache
from typing import Final
from urllib.request import getproxies

import httpx

from .transport import AsyncioTransport

KEEP_ALIVE: Final = 30.0
CONNECT_TIMEOUT: Final = 20.0
_DROPPED: Final = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)


@cache
def _ssl_context(*certificates: str | None) -> ssl.SSLContext:
    """Slow to make, so there is one for each setting of the variables that httpx reads."""
    return httpx.create_ssl_context()


class Connections:
    """One httpx client for each request in flight, since a client's pool scans all its connections on each request."""

    def __init__(self) -> None:
        self._idle: deque[tuple[httpx.AsyncClient, float]] = deque()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._proxied = False

    @asynccontextmanager
    async def open(
        self, url: httpx.URL, headers: Mapping[str, str], body: bytes | None
    ) -> AsyncIterator[httpx.Response]:
        """POSTs `body`, or GETs if there is none. The response is not yet read."""
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop, self._idle = loop, deque()
            self._proxied = bool(getproxies().keys() & {"http", "https", "all"})
        idle = self._idle
        reused = bool(idle)
        client = idle.pop()[0] if reused else _new_client(self._proxied)
        try:
            request = client.build_request("GET" if body is None else "POST", url, headers=headers, content=body)
            try:
                response = await client.send(request, stream=True)
            except _DROPPED:
                if not reused:
                    raise
                # The server closed a kept-alive connection as we took it, which llama.cpp does after each stream.
                response = await client.send(request, stream=True)
            try:
                yield response
            finally:
                await response.aclose()
        except BaseException:
            await client.aclose()
            raise
        now = time.monotonic()
        idle.append((client, now))
        while idle and (idle is not self._idle or idle[0][1] < now - KEEP_ALIVE):
            await idle.popleft()[0].aclose()

    async def close(self) -> None:
        """Closes idle connections now, and busy ones as their requests end."""
        idle, self._idle = self._idle, deque()
        while idle and self._loop is asyncio.get_running_loop():
            await idle.pop()[0].aclose()


def _new_client(proxied: bool) -> httpx.AsyncClient:
    context = _ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
    return httpx.AsyncClient(
        # httpx follows the proxy variables only with its own transport.
        transport=None if proxied else AsyncioTransport(context, KEEP_ALIVE),
        verify=context,
        timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT),
    )
