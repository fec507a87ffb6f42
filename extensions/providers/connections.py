"""Kept-alive connections at a constant cost per request."""

import asyncio
import os
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cache, cached_property
from typing import Final
from urllib.request import getproxies, proxy_bypass

import httpx

from .transport import AsyncioTransport

KEEP_ALIVE: Final = 30.0
_TIMEOUTS: Final = {"timeout": {"connect": 20.0}}
_DROPPED: Final = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)


@cache
def _ssl_context(*certificates: str | None) -> ssl.SSLContext:
    """Slow to make, so there is one for each setting of the variables that httpx reads."""
    return httpx.create_ssl_context()


class Connections:
    """One httpx transport for each request in flight, since a shared pool scans all its connections each time."""

    def __init__(self, server: httpx.URL) -> None:
        self._server = server
        self._idle: deque[tuple[httpx.AsyncHTTPTransport, float]] = deque()
        self._loop: asyncio.AbstractEventLoop | None = None

    @asynccontextmanager
    async def open(self, path: str, headers: Mapping[str, str], body: bytes | None) -> AsyncIterator[httpx.Response]:
        """POSTs `body`, or GETs if there is none. The response is not yet read."""
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop, self._idle = loop, deque()
        url = self._server.copy_with(path=self._server.path.rstrip("/") + path)
        method = "GET" if body is None else "POST"
        request = httpx.Request(method, url, headers=headers, content=body, extensions=_TIMEOUTS)
        idle = self._idle
        reused = bool(idle)
        transport = idle.pop()[0] if reused else self._new_transport()
        try:
            try:
                response = await transport.handle_async_request(request)
            except _DROPPED:
                if not reused:
                    raise
                # The server closed a kept-alive connection as we took it, which llama.cpp does after each stream.
                response = await transport.handle_async_request(request)
            try:
                yield response
            finally:
                await response.aclose()
        except BaseException:
            await transport.aclose()
            raise
        now = time.monotonic()
        idle.append((transport, now))
        while idle and (idle is not self._idle or idle[0][1] < now - KEEP_ALIVE):
            await idle.popleft()[0].aclose()

    async def close(self) -> None:
        """Closes idle connections now, and busy ones as their requests end."""
        idle, self._idle = self._idle, deque()
        while idle and self._loop is asyncio.get_running_loop():
            await idle.pop()[0].aclose()

    def _new_transport(self) -> httpx.AsyncHTTPTransport:
        context = _ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        if self._proxy:
            return httpx.AsyncHTTPTransport(context, proxy=self._proxy)
        return AsyncioTransport(context, KEEP_ALIVE)

    @cached_property
    def _proxy(self) -> str | None:
        proxies = getproxies()
        proxy = proxies.get(self._server.scheme) or proxies.get("all")
        if not proxy or proxy_bypass(self._server.netloc.decode()):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"
