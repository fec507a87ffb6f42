"""The ASGI app."""

import re
import sys
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Final

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from starlette.types import Message, Receive, Scope, Send

from ...actors import Harness, InvalidInput, NotFound
from ...actors.hosting import installed_actors, require_number
from ..reopening import keep_open
from ..wire import Forbidden, Unauthorized
from . import actors, conversations, errors, finding, histories, markdown, on_call, views, work
from .access import Access, RequestAccess
from .actor_schemas import with_actors
from .bodies import Error
from .callers import Authenticate, Authorize, Caller, Tokens
from .front_ends import ag_ui, chats, vercel
from .metrics import Metrics
from .request_checks import AllowedSites, read_body, route_of
from .streams import Streams

CONSOLE: Final = Path(__file__).with_name("console")

_CONSOLE_FILE: Final = re.compile(r"/((?:core/|chat/|pages/)?[\w-]{1,64}\.(?:html|js|css|svg|png|ico))?")
_SAFETY_HEADERS: Final = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Server:
    """A harness as an ASGI app, to run or to mount. Making one does no I/O.

    Args:
        token: May do everything. By default REPERTORY_TOKEN; with no token of any kind, one is made and printed.
        tokens: More tokens, each with its `Caller`.
        authenticate: `authenticate(token)` gives the `Caller` of any other token, or None. Plain or async.
        authorize: `authorize(attempt)` may refuse what a `Caller`'s metadata and rights allow. Plain or async.
        allowed_hosts: The names that the server answers to, besides localhost and IP addresses.
        allowed_origins: The sites whose pages may call it, besides its own.
    """

    def __init__(
        self,
        harness: Harness[Any],
        *,
        token: str | None = None,
        tokens: Mapping[str, Caller] | None = None,
        authenticate: Authenticate | None = None,
        authorize: Authorize | None = None,
        allowed_hosts: Iterable[str] = (),
        allowed_origins: Iterable[str] = (),
        max_body_bytes: int = 8 * 1024 * 1024,
        max_watchers: int = 1000,
    ) -> None:
        if not isinstance(harness, Harness):
            raise InvalidInput(f"A Server takes a Harness, not {harness!r:.80}.")
        require_number("max_body_bytes", max_body_bytes, 1, whole=True)
        require_number("max_watchers", max_watchers, 0, whole=True)
        self.harness = harness
        self._tokens = Tokens(token, tokens or {}, authenticate)
        self.token = self._tokens.token
        self._token_is_generated = self._tokens.generated
        self._authorize = authorize
        self._sites = AllowedSites(allowed_hosts, allowed_origins)
        self._max_body_bytes = max_body_bytes
        self._streams = Streams(harness, max_watchers)
        self._metrics = Metrics(self._streams)
        self._metrics.follow(harness)
        self._api = self._build_api()
        self._entrance = errors.answering_errors(self._admit, harness)
        if self._sites.origins:
            self._entrance = CORSMiddleware(
                self._entrance, self._sites.origins, ["*"], ["Authorization", "Content-Type", "Last-Event-ID"]
            )
        if self._token_is_generated:
            print(f"REPERTORY_TOKEN is not set, so this run's token is: {self.token}", file=sys.stderr, flush=True)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Keeps the harness open, also after it is poisoned. An app that mounts this one passes it as `lifespan=`."""
        async with keep_open(self.harness, on_reopen=self._metrics.reopenings.inc):
            yield

    def _is_healthy(self) -> bool:
        return self.harness.is_open

    async def _dispatch(self, caller: Caller, scope: Scope, receive: Receive, send: Send) -> None:
        """Takes a request that has passed the checks to its harness. `route_of(scope)` is its path."""
        await self._run_routes(self.harness, caller, scope, receive, send)

    async def _run_routes(
        self, harness: Harness[Any], caller: Caller, scope: Scope, receive: Receive, send: Send
    ) -> None:
        # The token travels in a header, so no form can be sent with it, and any body may be taken for JSON.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        scope["path"] = scope.get("root_path", "") + route_of(scope)
        identify = partial(self._tokens.caller, Headers(scope=scope).get("authorization", ""))
        scope["repertory.access"] = Access(harness, caller, identify, self._authorize, self._streams)
        await self._api(scope, receive, send)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._api(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await self._measured(dict(scope), receive, send)

    async def _measured(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()
        scope.pop("route", None)  # The mounting app's.

        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SAFETY_HEADERS.items():
                    headers.setdefault(name, value)
                operation = getattr(scope.get("route"), "name", "other")
                self._metrics.requests.labels(operation, message["status"]).inc()
                self._metrics.durations.labels(operation).observe(time.perf_counter() - began)
            await send(message)

        await self._entrance(scope, receive, send_marked)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        self._sites.check(headers)
        if scope["method"] in ("GET", "HEAD") and (response := await self._public(route_of(scope), headers)):
            await response(scope, receive, send)
        else:
            caller = await self._tokens.caller(headers.get("authorization", ""))
            await self._dispatch(caller, scope, await read_body(scope, receive, self._max_body_bytes), send)

    async def _public(self, route: str, headers: Headers) -> Response | None:
        """All that needs no token."""
        if route == "/health":
            return await self._health(headers)
        if (match := _CONSOLE_FILE.fullmatch(route)) is None:
            return None
        if not (file := CONSOLE / (match[1] or "index.html")).is_file():
            raise NotFound(f"The console has no file {file.name}.")
        return FileResponse(file)

    async def _health(self, headers: Headers) -> Response:
        """Failed work leaves the status at 200, or a load balancer would take a sound host away for it."""
        if not self._is_healthy():
            return JSONResponse({"status": "unavailable"}, 503)
        work, body = await self._metrics.vitals.read(), dict[str, Any](status="ok")
        if work.attention:
            body["attention"] = work.attention
        if (work.attention or work.approvals) and await self._is_operator(headers.get("authorization", "")):
            body["work"] = asdict(work)
        return JSONResponse(body)

    async def _is_operator(self, authorization: str) -> bool:
        identify = partial(self._tokens.caller, authorization)
        with suppress(Unauthorized, Forbidden, errors.HookFailed):
            return await Access(self.harness, await identify(), identify, self._authorize, self._streams).oversees()
        return False

    def _build_api(self) -> FastAPI:
        api = FastAPI(
            title="Repertory",
            version=version("repertory"),
            docs_url=None,  # Both pages load scripts from elsewhere.
            redoc_url=None,
            redirect_slashes=False,
            lifespan=self.lifespan,
            responses={status: {"model": Error, "description": "An error"} for status in ("4XX", "5XX")},
            generate_unique_id_function=lambda route: route.name,
            exception_handlers=dict.fromkeys(
                (RequestValidationError, HTTPException), partial(errors.handle, self.harness)
            ),
        )
        api.add_middleware(errors.answering_errors, self.harness)
        for module in (conversations, finding, histories, markdown, on_call, actors, views, work, chats, vercel, ag_ui):
            api.include_router(module.router)

        @api.get("/health")
        async def health(request: Request) -> Response:
            """200 while the harness is open, and otherwise 503. It needs no token. `attention` names any trouble."""
            return await self._health(request.headers)

        @api.get("/metrics", response_class=PlainTextResponse)
        async def metrics(access: RequestAccess) -> Response:
            await access.require("read")
            await self._metrics.vitals.read()
            return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

        general = api.openapi
        api.openapi = lambda: with_actors(general(), installed_actors(self.harness))  # type: ignore[method-assign]
        return api
