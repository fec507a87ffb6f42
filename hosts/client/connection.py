"""Requests and streams that outlast a restart of the server."""

import asyncio
import json
import random
import ssl
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from functools import cache, cached_property
from typing import Any, Final, TypeVar
from urllib.parse import quote

import httpx
from httpx_sse import EventSource
from pydantic import TypeAdapter

from ... import actors
from ...actors import ConversationEvent, Frame, InvalidInput, Json, RepertoryError, Watch, apply_ops
from ...actors.hosting import checked_name, pausing, require_number
from ...storage.values import freeze
from .. import wire

Value = TypeVar("Value")

LONGEST_POLL: Final = 25.0
"""Below the idle limits of common proxies."""

_ERRORS: Final[Mapping[str, type[RepertoryError]]] = {
    name: each
    for name, each in (vars(actors) | vars(wire)).items()
    if isinstance(each, type) and issubclass(each, RepertoryError)
}
_LOOPBACK: Final = ("localhost", "127.0.0.1", "::1")
_AWAY: Final = (502, 503, 504)


class ServerUnreachable(RepertoryError, ConnectionError):
    """The server stayed away for longer than the client's patience, or left during a call that cannot be repeated."""


class _Away(Exception):
    """The server, or a proxy for it, says that it cannot answer just now."""


class _Outage:
    """Paces the tries of one call."""

    def __init__(self, server: "ServerConnection", patience: float, note: str = "") -> None:
        self._server, self._patience, self._note = server, patience, note
        self._since: float | None = None
        self._delay = 0.05

    def end(self) -> None:
        self._server.away, self._since, self._delay = False, None, 0.05

    async def pause(self, cause: Exception) -> None:
        self._server.away = True
        self._since = self._since or time.monotonic()
        left = self._since + self._patience - time.monotonic()
        if left <= 0:
            raise ServerUnreachable(
                f"The server at {self._server.url} has not answered for {self._patience:g} s "
                f"({str(cause) or type(cause).__name__}). Is `repertory serve` running there? {self._note}".strip()
            ) from cause
        await asyncio.sleep(min(left, self._delay * random.uniform(0.5, 1)))
        self._delay = min(2 * self._delay, 1.0)


class ServerConnection:
    def __init__(self, url: str, token: str, patience: float) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise InvalidInput(f"A server's URL is written as http://127.0.0.1:{wire.PORT}, not {url!r:.80}.")
        self.url, self.away = address, False
        self._patience = patience
        self._token = token
        self._pools: dict[asyncio.AbstractEventLoop, tuple[httpx.AsyncClient, AsyncGenerator[Any, None]]] = {}

    async def close(self) -> None:
        """Closes this loop's connections. Those of another close when it ends."""
        if (pool := self._pools.get(asyncio.get_running_loop())) is not None:
            await pool[1].aclose()

    async def _http(self) -> httpx.AsyncClient:
        """A connection belongs to one event loop, so each has a pool of its own."""
        if (loop := asyncio.get_running_loop()) not in self._pools:
            life = self._pool_for(loop)
            self._pools[loop] = (await anext(life), life)
        return self._pools[loop][0]

    async def _pool_for(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[httpx.AsyncClient, None]:
        """A generator, since a loop closes its generators before it ends, and gives no other notice."""
        http = httpx.AsyncClient(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self._token}"},
            timeout=httpx.Timeout(10, read=3 * wire.HEARTBEAT),
            # Each watch and wait holds a connection. Idle ones are dropped before the server would drop them.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=3),
            trust_env=self.url.host not in _LOOPBACK,
            verify=self._certificates,
        )
        try:
            yield http
        finally:
            del self._pools[loop]
            await http.aclose()

    @cached_property
    def _certificates(self) -> ssl.SSLContext:
        """Slow to load, and some frameworks make a loop for each request."""
        return httpx.create_ssl_context(trust_env=self.url.host not in _LOOPBACK)

    async def call(
        self,
        method: str,
        path: str,
        body: Mapping[str, Json] | None = None,
        *,
        repeatable: bool = True,
        patience: float | None = None,
        **query: Any,
    ) -> Json:
        """A call that is not `repeatable` is tried again only if it surely never arrived."""
        content = None if body is None else json.dumps(freeze(body, "The request"), ensure_ascii=False)
        request_id = body and body.get("request_id")
        note = f"It is safe to repeat the call with request_id={request_id!r}." if request_id else ""
        outage = _Outage(self, self._patience if patience is None else patience, note)
        while True:
            try:
                response = await (await self._http()).request(method, path, content=content, params=_given(query))
                _check(response)
                outage.end()
                return response.json() if response.content else None
            except (httpx.TransportError, _Away) as error:
                if not (repeatable or isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)):
                    raise ServerUnreachable(
                        f"The server went away during {method} {path}, which may or may not have taken effect. "
                        "Look before you repeat it."
                    ) from error
                await outage.pause(error)

    async def poll(
        self, path: str, is_over: Callable[[Json], object], timeout: float | None, method: str = "GET", **request: Any
    ) -> Json:
        """Asks with `wait=` until the answer `is_over`. A `request` that changes anything must have a request id."""
        require_number("A timeout", timeout, 0, optional=True)
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            left = max(0.0, deadline - time.monotonic())
            state = await self.call(
                method, path, wait=min(left, LONGEST_POLL), patience=min(left, self._patience), **request
            )
            if is_over(state):
                return state
            if time.monotonic() >= deadline:
                raise TimeoutError(f"The wait ended after {timeout:g} s. The work goes on; wait again for it.")

    async def items(self, kind: type[Value], path: str, cursor: str, /, **query: Any) -> AsyncGenerator[Value, None]:
        """All of a listing. `cursor` is the parameter that takes a page's `next`."""
        while True:
            page = await self.call("GET", path, **query)
            for item in page["items"]:
                yield parse(kind, item)
            if page["next"] is None:
                return
            query[cursor] = page["next"]

    def frames(self, path: str, **query: Any) -> Watch[Frame]:
        return Watch(pausing(self._frames(path, query)))

    def events(self, path: str, **query: Any) -> Watch[ConversationEvent]:
        return Watch(pausing(self._events(path, query)))

    async def _frames(self, path: str, query: Mapping[str, Any]) -> AsyncGenerator[Frame, None]:
        view = None
        async with aclosing(self._stream(path, query)) as stream:
            async for _, data in stream:
                view = apply_ops(view, data["ops"]) if "ops" in data else data["view"]
                yield Frame(data["seq"], view, data.get("ops"))

    async def _events(self, path: str, query: Mapping[str, Any]) -> AsyncGenerator[ConversationEvent, None]:
        async with aclosing(self._stream(path, query)) as stream:
            async for name, data in stream:
                if name in wire.EVENTS:  # A newer server may know more.
                    yield parse(wire.EVENTS[name], data)

    async def _stream(self, path: str, query: Mapping[str, Any]) -> AsyncGenerator[tuple[str, Json], None]:
        """Each connection starts with a whole view, so nothing has to be remembered from the last."""
        outage = _Outage(self, self._patience)
        while True:
            try:
                async with (await self._http()).stream("GET", path, params=_given(query)) as response:
                    if not response.is_success:
                        await response.aread()
                        _check(response)
                    async for event in EventSource(response).aiter_sse():
                        if event.event == "error":
                            error = _error_in(event.json())
                            gone = isinstance(error, actors.HarnessClosed | actors.HarnessPoisoned)
                            raise _Away(error) if gone else error
                        outage.end()
                        yield event.event, event.json()
                raise _Away("It ended the stream")
            except (httpx.TransportError, _Away) as error:
                await outage.pause(error)


def segment(name: str, what: str) -> str:
    """Any name as one part of a path. Dots are encoded too, or ".." would climb."""
    return quote(checked_name(name, what), safe="").replace(".", "%2E")


def parse(kind: type[Value], data: Json) -> Value:
    parsed: Value = _adapter(kind).validate_python(data)  # type: ignore[arg-type]
    return parsed


@cache
def _adapter(kind: type[Any]) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _given(query: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in query.items() if value is not None}


def _check(response: httpx.Response) -> None:
    if response.is_success and "html" not in response.headers.get("content-type", ""):
        return
    try:
        error = _error_in(response.json())
    except (ValueError, LookupError, TypeError):
        error = RepertoryError(
            f"{response.url} answered {response.status_code}, unlike a Repertory server: {response.text!r:.200}"
        )
    raise _Away(error) if response.status_code in _AWAY else error


def _error_in(body: Json) -> RepertoryError:
    return _ERRORS.get(body["error"]["type"], RepertoryError)(body["error"]["message"])
