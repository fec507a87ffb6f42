"""One request's way to an HTTP server and back, whatever the protocol."""

import logging
import os
import re
import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Set
from copy import copy
from dataclasses import replace
from typing import ClassVar, Final, Self, TypedDict, Unpack

import httpx

from ...actors import (
    Deferred,
    Emit,
    InvalidInput,
    Json,
    ModelError,
    ModelInfo,
    Provider,
    Request,
    Response,
    UnknownModel,
    Usage,
)
from .attachments import attachment_remedies, blames_file, new_files, require_readable
from .catalog import Price, Terms, load_catalog
from .endpoint import ApiKey, Endpoint, is_among
from .failures import EmptyReply, Rejection
from .history import CUTS, NO_REASONING, fitted, own_native
from .reader import Reader, context_after, refusal, reported_or_estimated
from .receiving import Reception, rejection_in
from .request_limiter import RequestLimiter
from .schemas import with_own_names
from .settings import NO_NATIVE_OUTPUT, merged, settings_remedies
from .tool_changes import WHOLE_TOOLS, ToolOffer
from .wire import Body

log: Final = logging.getLogger("repertory.providers")

NO_OUTPUT_LIMIT: Final = "no_output_limit"
_REPORT_COST: Final = ("openrouter.ai",)
_MALFORMED: Final = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


class Options(TypedDict, total=False):
    """What every HTTP provider takes besides `base_url` and `api_key`. docs/providers.md describes each."""

    key_variable: str
    headers: Mapping[str, str]
    extra_body: Mapping[str, Json]
    max_concurrency: int
    stall_timeout: float
    context_window: int | Mapping[str, int]
    prices: Price | Mapping[str, Price]
    system_updates: bool


class HttpProvider(Provider):
    _protocol: ClassVar[str]
    _path: ClassVar[str]
    _vendor: ClassVar[str] = "OPENAI"
    _vendor_url: ClassVar[str] = "https://api.openai.com/v1"
    _file_types: ClassVar[re.Pattern[str]]
    """The media types of the files that the protocol carries, besides text."""
    _resumes_turns: ClassVar[bool] = False
    """A request may end on a reply that was paused."""

    def __init__(self, base_url: str | None = None, api_key: ApiKey = None, **options: Unpack[Options]) -> None:
        if unknown := options.keys() - Options.__annotations__:
            raise TypeError(
                f"{type(self).__name__} has no option {min(unknown)!r}. Settings such as temperature belong "
                f"in the Agent, and other fields of the request in extra_body. "
                f"The options are: {', '.join(Options.__annotations__)}."
            )
        from_variable = os.environ.get(f"{self._vendor}_BASE_URL")
        base_url = base_url or from_variable or self._vendor_url
        vendors_key = f"{self._vendor}_API_KEY" if is_among(base_url, self._vendor_url, from_variable) else ""
        self._endpoint = Endpoint(
            base_url, api_key, options.get("key_variable", vendors_key), options.get("headers", {})
        )
        self._extra_body = options.get("extra_body", {})
        self._system_updates = options.get("system_updates")
        self._terms = Terms(options.get("context_window", {}), options.get("prices", {}))
        self._stall_timeout = options.get("stall_timeout", 300.0)
        cap = options.get("max_concurrency", _default_cap())
        if cap < 1 or self._stall_timeout <= 0:
            raise InvalidInput("max_concurrency must be at least 1, and stall_timeout more than 0 seconds.")
        self._listed_as = None if self._endpoint.is_local else self.base_url
        if self._listed_as:
            load_catalog()
        from .transport import Transport  # aiohttp is slow to import, and most commands make no provider.

        self._transport = Transport(self._endpoint.url, is_local=self._endpoint.is_local)
        self._limiter = RequestLimiter(cap, one_account=not self._endpoint.finds_key)
        self._learned: dict[str, set[str]] = {}

    @property
    def base_url(self) -> str:
        """The address that its requests go to, whether you gave it or it is the default."""
        return self._endpoint.base_url

    def __repr__(self) -> str:
        return f"{type(self).__name__}(base_url={self.base_url!r})"

    @abstractmethod
    def _body(self, request: Request, offer: ToolOffer, workarounds: Set[str]) -> dict[str, Json]: ...

    @abstractmethod
    def _reader(self, emit: Emit) -> Reader: ...

    @abstractmethod
    def _remedies(self, request: Request, rejection: Rejection) -> Iterator[str]:
        """The names of workarounds that may get a refused request through, best first."""

    def _offer(self, request: Request, workarounds: Set[str]) -> ToolOffer:
        return ToolOffer(request.tools)

    def _has_tools(self, request: Request) -> bool:
        return bool(request.tools or self._extra_body.get("tools") or request.vendor_fields.get("tools"))

    def _protocol_headers(self, body: Json) -> dict[str, str]:
        return {"authorization": f"Bearer {self._endpoint.key}"} if self._endpoint.key else {}

    def describe(self, model: str) -> ModelInfo:
        known = self._terms.describe(self._listed_as, model)
        return ModelInfo(known.context_window, known.priced or self._endpoint.url.host in _REPORT_COST, self.base_url)

    async def close(self) -> None:
        await self._transport.close()

    async def generate(self, request: Request, emit: Emit) -> Response | Deferred:
        require_readable(request, self._file_types)
        reply = await (await self._with_key(request.metadata))._generate(request, emit)
        if isinstance(reply, Deferred) and self._endpoint.finds_key:  # Cancelling the job takes the same key.
            return replace(reply, handle=reply.handle | {"metadata": request.metadata})
        return reply

    async def _with_key(self, metadata: Mapping[str, Json]) -> Self:
        """This provider for one conversation: with its key, and the same connections."""
        if not self._endpoint.finds_key:
            return self
        keyed = copy(self)
        keyed._endpoint = await self._endpoint.for_conversation(metadata)
        return keyed

    async def _generate(self, request: Request, emit: Emit) -> Response | Deferred:
        self._check_credentials()
        try:
            async with self._limiter.slot(request.conversation_id, patient=not request.has_fallback):
                reply = await self._answer(request, emit)
        except ModelError as error:
            failure = self._presented(error, request.model)
            failure.usage = self._costed(error.usage, request.model, request)
        else:
            return self._priced(with_own_names(reply, request.tools), request) if isinstance(reply, Response) else reply
        # Raised out here, so that it has no link to the original, which may hold the key.
        raise failure

    async def _answer(self, request: Request, emit: Emit) -> Response | Deferred:
        """Sends the request, and again at once for as long as a refusal points to a new workaround."""
        workarounds = self._known_workarounds(request)
        while True:
            sent = fitted(request, self._protocol, workarounds, self._file_types, resumes_turns=self._resumes_turns)
            offer, reader = self._offer(sent, workarounds), self._reader(emit)
            body = self._body(sent, offer, workarounds)
            try:
                reply = await self._exchange(self._path, body, reader)
            except Rejection as rejection:
                untried = (name for name in self._all_remedies(request, offer, rejection) if name not in workarounds)
                if reader.progress or not (remedy := next(untried, None)):
                    rejection.refuses_file = (
                        bool(new_files(request)) and rejection.blames_request and blames_file(rejection)
                    )
                    raise
                log.info("%s refused a request to %s; sending it again with %s", self.base_url, request.model, remedy)
                workarounds.add(remedy)
            else:
                if reader.refused and request.has_fallback:
                    raise refusal(reply.usage if isinstance(reply, Response) else None)
                workarounds.discard(NO_OUTPUT_LIMIT)
                # Another conversation's schema may well be taken.
                self._learned.setdefault(request.model, set()).update(workarounds - CUTS - {NO_NATIVE_OUTPUT})
                if isinstance(reply, Response) and reader.looped and reply.context_tokens is None:
                    reply = replace(reply, context_tokens=context_after(request, reply))
                return self._stamped(reply, workarounds, offer.record)

    def _known_workarounds(self, request: Request) -> set[str]:
        """Those that this model has needed, in this process or in the conversation's last reply from it."""
        natives = (own_native(request, message, self._protocol) for message in reversed(request.messages))
        stored: Iterable[str] = next((native.get("workarounds", ()) for native in natives if native), ())
        return {*stored, *self._learned.get(request.model, ())} - CUTS

    def _all_remedies(self, request: Request, offer: ToolOffer, rejection: Rejection) -> Iterator[str]:
        if rejection.no_such_model or not rejection.blames_request:
            return
        yield from self._remedies(request, rejection)
        if offer.changes and re.search(r"tool_(addition|removal|definition)|additional_tools|beta", rejection.evidence):
            yield WHOLE_TOOLS
        yield from attachment_remedies(request, rejection)
        yield from settings_remedies(request, rejection)
        if rejection.overflow or (new_files(request) and blames_file(rejection)):
            return
        # We cannot know all the words in which a server refuses what we only pass back to it.
        if offer.changes:
            yield WHOLE_TOOLS
        if any((own_native(request, each, self._protocol) or {}).get("vendor_parts") for each in request.messages):
            yield NO_REASONING

    def _stamped(
        self, reply: Response | Deferred, workarounds: Iterable[str], tools: Json = None
    ) -> Response | Deferred:
        stamp = {"workarounds": sorted(workarounds)} if workarounds else {}
        stamp |= {"tools": tools} if tools else {}
        if isinstance(reply, Deferred):
            return replace(reply, handle=reply.handle | stamp)
        return replace(reply, native={"protocol": self._protocol, **reply.native, **stamp})

    async def _exchange(self, path: str, body: Json, reader: Reader) -> Response | Deferred:
        request = self._endpoint.request(path, self._protocol_headers(body), None if body is None else Body(body))
        reception = Reception(reader, self._stall_timeout)
        try:
            async with reception.deadline, self._transport.open(request) as response:
                if not response.is_success:
                    raise await rejection_in(response)
                await reception.read(response)
            if not (reader.complete or reader.progress):
                raise EmptyReply
            problem = "The reply was cut off."
        except TimeoutError:
            problem = reception.stalled()
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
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
        message = f"The reply was cut off, or is not in the {self._protocol} protocol ({_named(error)})."
        return ModelError(message, retryable=True)

    def _priced(self, reply: Response, request: Request) -> Response:
        usage = reported_or_estimated(reply, request)
        known = reply.fell_back and reply.model and self.describe(reply.model).priced
        model = str(reply.model) if known else request.model
        return replace(reply, usage=self._costed(usage, model, request, reply.native.get("searches", 0)))

    def _costed(self, usage: Usage, model: str, request: Request, searches: int = 0) -> Usage:
        fields = merged(self._extra_body, request.vendor_fields)
        return self._terms.costed(self._listed_as, model, usage, fields, searches)

    def _check_credentials(self) -> None:
        self._endpoint.check_credentials(required=self.base_url == self._vendor_url)

    def _presented(self, error: ModelError, model: str | None) -> ModelError:
        said = self._endpoint.presentable(str(error))
        if not isinstance(error, Rejection):
            message = f"{self.base_url}: {said}"
        elif model and error.no_such_model:
            return UnknownModel(
                f"{self.base_url} has no model {model!r}. Name one that it serves in Agent(model=...) or "
                f"--model. It said: {said}",
                status=error.status,
            )
        else:
            advice = self._advice(error)
            message = f"{self.base_url} answered {error.status}: {said}" + (f" ({advice})" if advice else "")
        return ModelError(
            message,
            retryable=error.retryable and not (isinstance(error, Rejection) and error.refuses_file),
            retry_after=error.retry_after,
            overflow=error.overflow,
            status=error.status,
        )

    def _advice(self, rejection: Rejection) -> str | None:
        if rejection.refuses_file:
            return "The model cannot take the input's file. Send it in another form, or configure one that reads it."
        if rejection.status == 401 and not self._endpoint.key_variable:
            return "Pass a valid api_key, or name its variable in key_variable. No vendor's key is sent here unasked."
        if rejection.status == 401:
            return f"Set {self._endpoint.key_variable} to a valid key, or pass api_key."
        if rejection.status in (404, 405) or 300 <= rejection.status < 400:
            return f"Check base_url: requests go to {self.base_url}{self._path}."
        return None


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".rstrip(": ")


def _default_cap() -> int:
    """1,024, or less where that many sockets would leave the store and the tools without file descriptors."""
    if sys.platform == "win32":
        return 1024
    open_files = os.sysconf("SC_OPEN_MAX")
    return min(1024, open_files * 3 // 4) if open_files > 0 else 1024
