"""One request's way to an HTTP server and back, whatever the protocol."""

import asyncio
import json
import logging
import os
import re
import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import replace
from typing import ClassVar, Final, TypedDict, Unpack

import httpx

from ...actors import Deferred, Emit, Json, ModelError, ModelInfo, Provider, Request, Response, UnknownModel
from ...storage import clean_text
from .catalog import Price, listed_cost, listed_window, load_catalog
from .connections import Connections
from .events import DONE, EventDecoder, json_or_text
from .failures import EmptyReply, Rejection, presentable
from .gate import Gate
from .history import CUTS, NO_IMAGES, fitted, own_native
from .reader import Reader

log: Final = logging.getLogger("repertory.providers")

NO_OUTPUT_LIMIT: Final = "no_output_limit"
_LINGER: Final = 0.25
"""How long to wait, after a reply's last event, for the end of the body that lets its connection be reused."""
_MALFORMED: Final = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
_SECRET_NAME: Final = re.compile("auth|key|token|secret|cookie", re.IGNORECASE)


class Options(TypedDict, total=False):
    """What every HTTP provider takes besides `base_url` and `api_key`. docs/providers.md describes each."""

    key_variable: str
    headers: Mapping[str, str]
    extra_body: Mapping[str, Json]
    max_concurrency: int
    stall_timeout: float
    context_window: int | Mapping[str, int]
    prices: Mapping[str, Price]
    system_updates: bool


class HttpProvider(Provider):
    protocol: ClassVar[str]
    _path: ClassVar[str]
    _vendor: ClassVar[str] = "OPENAI"
    _vendor_url: ClassVar[str] = "https://api.openai.com/v1"

    def __init__(self, base_url: str | None = None, api_key: str | None = None, **options: Unpack[Options]) -> None:
        if unknown := options.keys() - Options.__annotations__:
            raise TypeError(
                f"{type(self).__name__} has no option {min(unknown)!r}. Pass fields of the request, such as "
                f"temperature, in extra_body. The options are: {', '.join(Options.__annotations__)}."
            )
        self._url = _checked_url(base_url or os.environ.get(f"{self._vendor}_BASE_URL") or self._vendor_url)
        self._key_variable = options.get("key_variable", f"{self._vendor}_API_KEY")
        self._key = (os.environ.get(self._key_variable, "") if api_key is None else api_key).strip()
        self._headers = {name.lower(): value.strip() for name, value in options.get("headers", {}).items()}
        self._extra_body = options.get("extra_body", {})
        self._system_updates = options.get("system_updates")
        self._context_window = options.get("context_window", {})
        self._prices = options.get("prices", {})
        self._stall_timeout = options.get("stall_timeout", 300.0)
        cap = options.get("max_concurrency", _default_cap())
        if cap < 1 or self._stall_timeout <= 0:
            raise ValueError("max_concurrency must be at least 1, and stall_timeout more than 0 seconds.")
        self._listed_as = None if self._url.host in ("localhost", "127.0.0.1", "::1") else self.base_url
        if self._listed_as:
            load_catalog()
        self._gate = Gate(cap)
        self._connections = Connections(self._url)
        self._learned: dict[str, set[str]] = {}

    @property
    def base_url(self) -> str:
        return str(self._url.copy_with(query=None)).rstrip("/")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(base_url={self.base_url!r})"

    @abstractmethod
    def _body(self, request: Request, workarounds: Set[str]) -> dict[str, Json]: ...

    @abstractmethod
    def _reader(self, emit: Emit) -> Reader: ...

    @abstractmethod
    def _remedies(self, request: Request, rejection: Rejection) -> Iterator[str]:
        """The names of workarounds that may get a refused request through, best first."""

    def _protocol_headers(self, body: Json) -> dict[str, str]:
        return {"authorization": f"Bearer {self._key}"} if self._key else {}

    def describe(self, model: str) -> ModelInfo:
        window = self._context_window if isinstance(self._context_window, int) else self._context_window.get(model)
        return ModelInfo(context_window=window or listed_window(self._listed_as, model))

    async def close(self) -> None:
        await self._connections.close()

    async def generate(self, request: Request, emit: Emit) -> Response | Deferred:
        self._check_credentials()
        try:
            async with self._gate.turn(request.conversation_id):
                reply = await self._answer(request, emit)
        except ModelError as error:
            failure = self._presented(error, request.model)
        else:
            return self._priced(reply, request.model) if isinstance(reply, Response) else reply
        # Raised out here, so that it has no link to the original, which may hold the key.
        raise failure

    async def _answer(self, request: Request, emit: Emit) -> Response | Deferred:
        """Sends the request, and again at once for as long as a refusal points to a new workaround."""
        workarounds = self._known_workarounds(request)
        while True:
            body = self._body(fitted(request, self.protocol, workarounds), workarounds)
            reader = self._reader(emit)
            try:
                reply = await self._exchange(self._path, body, reader)
            except Rejection as rejection:
                untried = (name for name in self._all_remedies(request, rejection) if name not in workarounds)
                if reader.progress or not (remedy := next(untried, None)):
                    raise
                log.info("%s refused a request to %s; sending it again with %s", self.base_url, request.model, remedy)
                workarounds.add(remedy)
            else:
                workarounds.discard(NO_OUTPUT_LIMIT)
                self._learned.setdefault(request.model, set()).update(workarounds - CUTS)
                return self._stamped(reply, workarounds)

    def _known_workarounds(self, request: Request) -> set[str]:
        """Those that this model has needed, in this process or in the conversation's last reply from it."""
        natives = (own_native(request, message, self.protocol) for message in reversed(request.messages))
        stored: Iterable[str] = next((native.get("workarounds", ()) for native in natives if native), ())
        return {*stored, *self._learned.get(request.model, ())} - CUTS

    def _all_remedies(self, request: Request, rejection: Rejection) -> Iterator[str]:
        # llama.cpp answers 500 to an image or a turn that the model cannot take.
        unsupported = re.search("not supported|must alternate|after role", rejection.evidence)
        if rejection.no_such_model or not (rejection.status in (400, 404, 415, 422) or unsupported):
            return
        yield from self._remedies(request, rejection)
        blames_image = re.search("image|multi-?modal", rejection.evidence, re.IGNORECASE) and not rejection.overflow
        if blames_image and any(message.images for message in request.messages):
            yield NO_IMAGES

    def _stamped(self, reply: Response | Deferred, workarounds: Iterable[str]) -> Response | Deferred:
        stamp = {"workarounds": sorted(workarounds)} if workarounds else {}
        if isinstance(reply, Deferred):
            return replace(reply, handle=reply.handle | stamp)
        return replace(reply, native={"protocol": self.protocol, **reply.native, **stamp})

    async def _exchange(self, path: str, body: Json, reader: Reader) -> Response | Deferred:
        headers = {
            "content-type": "application/json",
            "accept": "*/*",
            "user-agent": "repertory",
            **self._protocol_headers(body),
        }
        for name, value in self._headers.items():
            headers[name] = f"{headers[name]},{value}" if name == "anthropic-beta" and name in headers else value
        content = None if body is None else clean_text(json.dumps(body, ensure_ascii=False)).encode()
        try:
            async with (
                asyncio.timeout(self._stall_timeout) as deadline,
                self._connections.open(path, headers, content) as response,
            ):
                if not response.is_success:
                    await response.aread()
                    raise Rejection(json_or_text(response.text), response.status_code, response.headers)
                await self._read(response, reader, deadline)
            if not (reader.complete or reader.progress):
                raise EmptyReply
            problem = "The reply was cut off."
        except TimeoutError:
            problem = f"The reply made no progress for {self._stall_timeout:g} s (stall_timeout)."
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            problem = f"Cannot connect ({_named(error)}). Check base_url, and that the server is running."
        except (httpx.RequestError, OSError) as error:
            problem = f"The connection failed ({_named(error)})."
        except _MALFORMED as error:
            raise self._malformed(error) from error
        if not reader.complete:
            raise ModelError(problem, retryable=True)
        try:
            return reader.reply()
        except _MALFORMED as error:
            raise self._malformed(error) from error

    def _malformed(self, error: Exception) -> ModelError:
        message = f"The reply was cut off, or is not in the {self.protocol} protocol ({_named(error)})."
        return ModelError(message, retryable=True)

    async def _read(self, response: httpx.Response, reader: Reader, deadline: asyncio.Timeout) -> None:
        decoder, clock = EventDecoder(), asyncio.get_running_loop().time
        async for text in response.aiter_text():
            if reader.ended:
                continue
            progress = reader.progress
            _feed(reader, decoder.feed(text))
            if reader.ended:
                deadline.reschedule(clock() + _LINGER)
            elif reader.progress > progress and (deadline.when() or 0) < clock() + self._stall_timeout:
                # With a little slack, the timer need not be replaced for every token.
                deadline.reschedule(clock() + self._stall_timeout * 1.02)
        if not reader.ended:
            _feed(reader, decoder.end())

    def _priced(self, reply: Response, model: str) -> Response:
        if price := self._prices.get(model):
            cost = price.of(reply.usage)
        else:
            cost = reply.usage.cost or listed_cost(self._listed_as, model, reply.usage)
        return replace(reply, usage=replace(reply.usage, cost=cost))

    def _check_credentials(self) -> None:
        if not self._key and not self._headers and self.base_url == self._vendor_url:
            raise missing_key(self._key_variable)
        for name, value in {"The API key": self._key, **self._headers}.items():
            if not (value.isascii() and value.isprintable()):
                raise ModelError(f"{name} holds a line break or a character outside ASCII. Copy its value again.")

    def _presented(self, error: ModelError, model: str | None) -> ModelError:
        secrets = [self._key]
        secrets += [value.split(" ")[-1] for name, value in self._headers.items() if _SECRET_NAME.search(name)]
        said = presentable(str(error), [secret for secret in secrets if secret not in ("", "none")])
        if not isinstance(error, Rejection):
            message = f"{self.base_url}: {said}"
        elif model and error.no_such_model:
            return UnknownModel(
                f"{self.base_url} has no model {model!r}. Name one that it serves in Agent(model=...) or "
                f"--model. It said: {said}"
            )
        else:
            advice = self._advice(error)
            message = f"{self.base_url} answered {error.status}: {said}" + (f" ({advice})" if advice else "")
        return ModelError(message, retryable=error.retryable, retry_after=error.retry_after, overflow=error.overflow)

    def _advice(self, rejection: Rejection) -> str | None:
        if rejection.status == 401:
            return f"Set {self._key_variable} to a valid key, or pass api_key."
        if rejection.status in (404, 405) or 300 <= rejection.status < 400:
            return f"Check base_url: requests go to {self.base_url}{self._path}."
        return None


def missing_key(variable: str) -> ModelError:
    return ModelError(f"No API key: set the environment variable {variable}, or pass api_key.")


def _feed(reader: Reader, events: Iterable[Json]) -> None:
    for event in events:
        if event is DONE:
            reader.ended = True
            reader.complete = reader.complete or (reader.closed_by_done and reader.progress > 0)
        elif isinstance(event, list) or (event and event.get("error") and event.get("object") != "response"):
            raise Rejection(event)
        elif event:
            reader.feed(event)
        if reader.ended:
            return


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".rstrip(": ")


def _checked_url(base_url: str) -> httpx.URL:
    try:
        url = httpx.URL(base_url.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("base_url must be a whole http:// or https:// address, such as http://127.0.0.1:8080/v1.")
    if url.userinfo or any(map(_SECRET_NAME.search, url.params)):
        raise ValueError("base_url holds a credential, and addresses get logged. Pass it in api_key or headers.")
    return url


def _default_cap() -> int:
    """1,024, or less where that many sockets would leave the store and the tools without file descriptors."""
    if sys.platform == "win32":
        return 1024
    open_files = os.sysconf("SC_OPEN_MAX")
    return min(1024, open_files * 3 // 4) if open_files > 0 else 1024
