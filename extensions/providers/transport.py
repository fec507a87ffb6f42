"""Sends requests through httpx, on aiohttp's connections: httpx's own pool scans all of them for each request."""

import asyncio
import os
import ssl
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import cache
from importlib.util import find_spec
from typing import Final
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx
from aiohttp.http import HttpProcessingError
from httpx_aiohttp import AiohttpTransport

from ...actors import ModelError

_LIMITS: Final = httpx.Limits(max_connections=None, keepalive_expiry=30)
# Reads and writes have no timeouts of their own, since the whole exchange has a deadline.
_TIMEOUT: Final = httpx.Timeout(None, connect=20)


class Transport:
    """One server's client, made on first use for the running loop."""

    def __init__(self, server: httpx.URL, *, is_local: bool) -> None:
        self._server, self._is_local = server, is_local
        self._client: httpx.AsyncClient | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._in_flight: Counter[httpx.AsyncClient] = Counter()
        self._kept_alive = False

    @asynccontextmanager
    async def open(self, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        """The response is not yet read."""
        if self._client is None or self._loop is not asyncio.get_running_loop():
            self._client, self._loop, self._kept_alive = self._new_client(), asyncio.get_running_loop(), False
        client = self._client
        self._in_flight[client] += 1
        try:
            async with aclosing(await self._send(client, request, again=self._kept_alive)) as response:
                yield response
            self._kept_alive = True
        except (aiohttp.ClientError, HttpProcessingError) as error:  # Those that httpx-aiohttp does not translate.
            raise httpx.RemoteProtocolError(str(error)) from error
        finally:
            self._in_flight[client] -= 1
            await self._close_if_unused(client)

    async def close(self) -> None:
        """Closes the connections, once the requests in flight have ended."""
        client, self._client = self._client, None
        if client and self._loop is asyncio.get_running_loop():
            await self._close_if_unused(client)

    async def _close_if_unused(self, client: httpx.AsyncClient) -> None:
        if not self._in_flight[client]:
            del self._in_flight[client]
            if client is not self._client:
                await client.aclose()

    async def _send(self, client: httpx.AsyncClient, request: httpx.Request, *, again: bool) -> httpx.Response:
        try:
            return await client.send(request, stream=True)
        except httpx.ConnectError as error:
            cause = error.__cause__  # httpx-aiohttp reports a connection that was lost as one that was never made.
            if not isinstance(cause, aiohttp.ClientError) or isinstance(cause, aiohttp.ClientConnectorError):
                raise
            if not again:
                raise httpx.ReadError(str(error)) from error
        # The server closed a kept-alive connection as we took it, which llama.cpp does after each stream.
        return await self._send(client, request, again=False)

    def _new_client(self) -> httpx.AsyncClient:
        proxy = _proxy_for(self._server, self._is_local)
        # aiohttp does not speak SOCKS.
        kind = httpx.AsyncHTTPTransport if proxy and proxy.url.scheme.startswith("socks") else AiohttpTransport
        context = _ssl_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
        return httpx.AsyncClient(transport=kind(context, limits=_LIMITS, proxy=proxy), timeout=_TIMEOUT)


@cache
def _ssl_context(*certificates: str | None) -> ssl.SSLContext:
    """Slow to make, so there is one for each setting of the variables that httpx reads."""
    context = httpx.create_ssl_context()
    if not any(certificates):
        context.load_default_certs()  # httpx trusts only certifi's, and a company's own authority is in the system's.
    return context


def _proxy_for(server: httpx.URL, is_local: bool) -> httpx.Proxy | None:
    proxies = getproxies()
    if is_local and "<-loopback>" not in proxies.get("no", ""):  # Chromium's word for sending these through too.
        return None
    scheme = server.scheme if proxies.get(server.scheme) else "all"
    if not (address := proxies.get(scheme)) or proxy_bypass(server.netloc.decode()):
        return None
    variable = f"{scheme.upper()}_PROXY"
    try:
        proxy = httpx.Proxy(address if "://" in address else f"http://{address}")
    except (ValueError, httpx.InvalidURL):
        raise ModelError(f"{variable} must be an http://, https:// or socks5:// address.") from None
    if proxy.url.scheme.startswith("socks") and not find_spec("socksio"):
        raise ModelError(f"{variable} names a SOCKS proxy. Run `pip install socksio`, or list the host in NO_PROXY.")
    return proxy
