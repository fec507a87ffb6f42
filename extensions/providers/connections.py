"""Kept-alive connections at a constant cost per request."""

import asyncio
import os
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Final
from urllib.request import getproxies, proxy_bypass

import httpcore
import httpx

from ...actors import ModelError
from .sockets import AsyncioBackend

UNREACHABLE: Final = (httpcore.ConnectError, httpcore.ConnectTimeout, httpcore.ProxyError)
BROKEN: Final = (httpcore.NetworkError, httpcore.ProtocolError, httpx.DecodingError, OSError)

_KEEP_ALIVE: Final = 30.0
_TIMEOUTS: Final = {"timeout": {"connect": 20.0}}
_DROPPED: Final = (httpcore.RemoteProtocolError, httpcore.ReadError, httpcore.WriteError)


@cache
def _ssl_context(*certificates: str | None) -> ssl.SSLContext:
    """Slow to make, so there is one for each setting of the variables that httpx reads."""
    return httpx.create_ssl_context()


class Connections:
    """One pool for each request in flight, since a shared pool scans all its connections each time."""

    def __init__(self, server: httpx.URL) -> None:
        self._server = server
        self._idle: deque[tuple[httpcore.AsyncConnectionPool, float]] = deque()
        self._loop: asyncio.AbstractEventLoop | None = None

    @asynccontextmanager
    async def open(self, path: str, headers: Mapping[str, str], body: bytes | None) -> AsyncIterator[httpx.Response]:
        """POSTs `body`, or GETs if there is none. The response is not yet read."""
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop, self._idle = loop, deque()
        request = self._request(path, headers, body)
        idle = self._idle
        reused = bool(idle)
        pool = idle.pop()[0] if reused else self._new_pool()
        try:
            try:
                response = await pool.handle_async_request(request)
            except _DROPPED:
                if not reused:
                    raise
                # The server closed a kept-alive connection as we took it, which llama.cpp does after each stream.
                response = await pool.handle_async_request(request)
            try:
                yield httpx.Response(response.status, headers=response.headers, content=response.aiter_stream())
            finally:
                await response.aclose()
        except BaseException:
            await pool.aclose()
            raise
        now = time.monotonic()
        idle.append((pool, now))
        while idle and (idle is not self._idle or idle[0][1] < now - _KEEP_ALIVE):
            await idle.popleft()[0].aclose()

    async def close(self) -> None:
        """Closes idle connections now, and busy ones as their requests end."""
        idle, self._idle = self._idle, deque()
        while idle and self._loop is asyncio.get_running_loop():
            await idle.pop()[0].aclose()

    def _request(self, path: str, headers: Mapping[str, str], body: bytes | None) -> httpcore.Request:
        server = self._server
        prefix, mark, query = server.raw_path.partition(b"?")
        target = prefix.rstrip(b"/") + path.encode() + mark + query
        url = httpcore.URL(scheme=server.scheme, host=server.raw_host, port=server.port, target=target)
        length = {} if body is None else {"content-length": str(len(body))}
        fields = list({"host": server.netloc.decode(), **headers, **length}.items())
        return httpcore.Request(
            "GET" if body is None else "POST", url, headers=fields, content=body, extensions=_TIMEOUTS
        )

    def _new_pool(self) -> httpcore.AsyncConnectionPool:
        return httpcore.AsyncConnectionPool(
            _ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")),
            proxy=self._proxy,
            keepalive_expiry=_KEEP_ALIVE,
            network_backend=None if self._proxy else AsyncioBackend(),
        )

    @cached_property
    def _proxy(self) -> httpcore.Proxy | None:
        proxies = getproxies()
        scheme = self._server.scheme if proxies.get(self._server.scheme) else "all"
        if not (address := proxies.get(scheme)) or proxy_bypass(self._server.netloc.decode()):
            return None
        variable = f"{scheme.upper()}_PROXY"
        try:
            proxy = httpx.Proxy(address if "://" in address else f"http://{address}")
        except (ValueError, httpx.InvalidURL):
            raise ModelError(f"{variable} must be an http://, https:// or socks5:// address.") from None
        if proxy.url.scheme.startswith("socks") and not find_spec("socksio"):
            raise ModelError(
                f"{variable} names a SOCKS proxy. Run `pip install socksio`, or list the host in NO_PROXY."
            )
        return httpcore.Proxy(str(proxy.url), proxy.auth)
