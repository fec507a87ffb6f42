"""A server that owns some partitions of a store, and answers for all of them."""

import asyncio
import json
import random
import zlib
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Final
from urllib.parse import unquote, urlencode, urlsplit

from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import Headers, QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ...actors import Harness, HarnessClosed, InvalidInput, RepertoryError
from ...actors.hosting import checked_name, require_number, storage_of
from ...storage import StorageError, keys
from ...storage.postgres.store import PostgresStorage
from ..server import Caller, Server
from ..server.access import RequestAccess
from ..server.bodies import Limit, NewConversation, NewFork
from ..server.errors import error_response, reported
from ..server.front_ends.chats import chat_id_in, name_of
from ..server.request_checks import route_of
from ..server.waiting import unwanted
from . import listings
from .exchange import Exchange
from .forwarding import PARTITION_HEADER
from .on_call import JOINS
from .routing import MISDIRECTED

MOST_PARTITIONS: Final = 256


@dataclass(frozen=True, slots=True)
class _Call:
    caller: Caller
    scope: Scope
    body: bytes

    def as_get(self, route: str, query: Mapping[str, str]) -> "_Call":
        """Another request by the same caller."""
        place = {"root_path": "", "path": route, "raw_path": route.encode(), "query_string": urlencode(query).encode()}
        return replace(self, scope={**self.scope, **place, "method": "GET"}, body=b"")

    def as_dry_run(self) -> "_Call | None":
        """None if it changes nothing anyway: it is a read or a dry run, or every partition will refuse its body."""
        with suppress(ValueError, AttributeError, RecursionError):
            if self.scope["method"] == "POST" and (targets := json.loads(self.body)).get("dry_run", False) is False:
                return replace(self, body=json.dumps(targets | {"dry_run": True}).encode())
        return None


class _Refused(Exception):
    """A partition's error, which stands for the whole request."""

    def __init__(self, response: Response) -> None:
        self.response = response


class Member(Server):
    """One host of a cluster. It takes the options of `Server` too, which must be the same on every host.

    Args:
        partitions: How many the store has. The first member fixes it for good.
        advertise: The URL at which the other members reach this one. `repertory serve` sets it.
        lease: The seconds of silence after which the others take this member's partitions.
    """

    def __init__(
        self, harness: Harness[Any], *, partitions: int, advertise: str | None = None, lease: float = 10, **options: Any
    ) -> None:
        require_number("partitions", partitions, 1, whole=True)
        require_number("lease", lease, 1)
        if partitions > MOST_PARTITIONS:
            raise InvalidInput(f"A cluster has at most {MOST_PARTITIONS} partitions: each takes two connections.")
        super().__init__(harness, **options)
        if not isinstance(store := storage_of(harness), PostgresStorage):
            raise InvalidInput('A cluster needs PostgreSQL. Give the harness a "postgresql://…" store.')
        if self._token_is_generated:
            raise InvalidInput(
                "A generated token would be wrong on the other members. Set REPERTORY_TOKEN on them all."
            )
        self.partitions, self.advertise = partitions, advertise
        self._exchange = Exchange(harness, store, partitions, lease)
        self._ownership, self._router = self._exchange.ownership, self._exchange.router
        self._metrics.harnesses += self._ownership.harnesses
        self._api.get("/v1/cluster", name="read_cluster")(self._describe)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Joins the cluster, and at the end hands its partitions over."""
        try:
            async with self._ownership.running(_checked_url(self.advertise)):
                yield
        finally:
            await self._router.peers.close()

    def _is_healthy(self) -> bool:
        return self._ownership.has_lease and not self._ownership.draining

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._exchange.is_from_member(scope):
            await self._exchange.answer(scope, receive, send)
        else:
            await super()._admit(scope, receive, send)

    async def _dispatch(self, caller: Caller, scope: Scope, receive: Receive, send: Send) -> None:
        call = _Call(caller, scope, await Request(scope, receive).body())
        answering, hang_up = asyncio.create_task(self._respond(call, send)), asyncio.create_task(unwanted(receive))
        try:
            await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if answering.done() or scope["method"] != "GET":  # A change goes on without its caller, as on one host.
                await answering
            else:
                raise HarnessClosed("This member is stopping, or the request was given up. Try again.")
        finally:
            hang_up.cancel()
            answering.cancel()

    async def _respond(self, call: _Call, send: Send) -> None:
        try:
            if (forwarded := Headers(scope=call.scope).get(PARTITION_HEADER)) is None:
                response = await self._route(call, send)
            elif (harness := self._ownership.local(self._number(forwarded))) is not None:
                await self._answer(harness, call, send)
                return
            else:
                elsewhere = HarnessClosed(f"Partition {forwarded} is not on this host.")
                response = error_response(self.harness, elsewhere, MISDIRECTED)
        except _Refused as refusal:
            response = refusal.response
        if response is not None:
            await response(call.scope, _replay(b""), send)

    async def _route(self, call: _Call, send: Send) -> Response | None:
        """Returns a response if it has sent none."""
        route, query = route_of(call.scope), QueryParams(call.scope["query_string"])
        match call.scope["method"], *route.split("/")[1:]:
            case method, *_ if join := JOINS.get((method, route)):
                if (name := query.get("conversation") or _conversation_in(call.body)) is None:
                    if (trial := call.as_dry_run()) is not None:  # Or one partition could act while another refuses.
                        await listings.all_of([self._fetch(each, trial) for each in range(self.partitions)])
                    parts = await listings.all_of([self._fetch(each, call) for each in range(self.partitions)])
                    limit = _PAGING.validate_python((query.get("limit", 100), False))[0]
                    return Response(json.dumps(join(parts, limit)), media_type="application/json")
                partition = await self._home(name)
            case _, "v1", "schedules", *_:
                partition = 0
            case "GET", "v1", "conversations" if "parent" in query:
                partition = await self._home(query["parent"])
            case ("GET", "v1", "conversations" | "tasks" | "approvals") | ("GET", "v1", "tasks", "watch") if (
                "partition" in query
            ):
                partition = self._number(query["partition"])
            case "GET", "v1", "conversations" | "tasks" | "approvals" | "activity" | "search" as what:
                return Response(json.dumps(await self._list(call, what, query)), media_type="application/json")
            case "GET", "v1", "approvals", "count":
                counts = (self._fetch(each, call) for each in range(self.partitions))
                return Response(json.dumps(await listings.summed_approvals(counts)), media_type="application/json")
            case "GET", "v1", "tasks", "watch":
                raise InvalidInput(
                    "No stream spans a cluster's partitions. Watch one conversation's tasks, "
                    f"or one partition's with ?partition=N, from 0 to {self.partitions - 1}."
                )
            case _, "v1", "documents", *_:
                raise InvalidInput("A cluster has no harness-wide documents, since no commit spans its partitions.")
            case "POST", "v1", "conversations":
                name = _name_in(call.body, NewConversation)
                partition = random.randrange(self.partitions) if name is None else await self._home(name)
            case "POST", "v1", "conversations", source, "fork":
                partition, name = await self._home(unquote(source)), _name_in(call.body, NewFork)
                if name is not None and await self._find(name) not in (None, partition):
                    # As on one host, a source that is missing or forbidden is told of first.
                    await self._fetch(partition, call.as_get(f"/v1/conversations/{source}", {}))
                    raise InvalidInput(
                        f"The conversation {name!r} exists, and is no fork of this one. Choose another name."
                    )
            case _, "v1", "conversations", name, *_:
                partition = await self._home(unquote(name))
            case _, "v1", "actors", actor, key, *_:
                partition = self._ownership.placement.partition_of(unquote(actor), unquote(key))
            case "POST", "v1", "ui", protocol:
                partition = await self._home(name_of(call.caller, chat_id_in(call.body, protocol)))
            case _, "v1", "ui", _, chat_id, _:
                partition = await self._home(name_of(call.caller, unquote(chat_id)))
            case _, "v1", "submissions" | "tasks" | "approvals" | "runs", some_id, *_:
                partition = self._of_id(some_id) or 0  # Any partition can say that there is no such thing.
            case _:
                await self._answer(self.harness, call, send)
                return None
        await self._deliver(partition, call, send)
        return None

    async def _list(self, call: _Call, what: str, query: QueryParams) -> listings.Page:
        async def fetch(partition: int, own: Mapping[str, str]) -> listings.Page:
            shared = {name: value for name, value in query.items() if name != "after"}
            return await self._fetch(partition, call.as_get(f"/v1/{what}", {**shared, **own}))

        try:
            limit, reverse = _PAGING.validate_python((query.get("limit", 100), query.get("reverse", False)))
        except ValidationError:
            return await fetch(0, {})  # Any partition says what is wrong.
        if what == "activity":
            return await listings.by_activity(fetch, self.partitions, query.get("after"), limit)
        if what not in ("conversations", "search"):
            return await listings.in_turn(fetch, self.partitions, query.get("after"), limit)
        return await listings.conversations(
            fetch, self.partitions, query.get("after"), limit, reverse=reverse or what == "search"
        )

    async def _fetch(self, partition: int, call: _Call) -> listings.Page:
        messages: list[Message] = []

        async def keep(message: Message) -> None:
            messages.append(message)

        await self._deliver(partition, call, keep)
        status, body = messages[0]["status"], b"".join(each.get("body", b"") for each in messages)
        if status != 200:
            raise _Refused(Response(body, status, media_type="application/json"))
        page: listings.Page = json.loads(body)
        return page

    async def _deliver(self, partition: int, call: _Call, send: Send) -> None:
        await self._router.deliver(
            partition, call.scope, call.body, send, lambda harness, reply: self._answer(harness, call, reply)
        )

    async def _answer(self, harness: Harness[Any], call: _Call, send: Send) -> None:
        scope = dict(call.scope)  # Each try starts from the request as it came.

        async def send_named(message: Message) -> None:
            call.scope["route"] = scope.get("route")  # For the metrics.
            await send(message)

        await self._run_routes(harness, call.caller, scope, _replay(call.body), send_named)

    async def _home(self, name: str) -> int:
        """Where a conversation lives, or would be created. A fork lives with its source, whatever its name."""
        name = checked_name(name, "A conversation's name")
        found = await self._find(name)
        return zlib.crc32(name.encode()) % self.partitions if found is None else found

    async def _find(self, name: str) -> int | None:
        if keys.is_id(name, "c"):
            return self._of_id(name)
        try:
            return await self._ownership.roster.find(name)
        except StorageError as error:
            why = reported(self.harness, error)
            raise HarnessClosed(f"This host cannot look names up just now. Try again. {why}") from error

    def _of_id(self, text: str) -> int | None:
        if any(keys.is_id(text, kind) for kind in ("c", "s", "t")) and keys.partition_of(text) < self.partitions:
            return keys.partition_of(text)
        return None

    def _number(self, text: str) -> int:
        if text not in map(str, range(self.partitions)):
            raise InvalidInput(f"A partition is a number from 0 to {self.partitions - 1}, not {text!r:.40}.")
        return int(text)

    async def _describe(self, access: RequestAccess) -> dict[str, Any]:
        """The members with their partitions, as this host last saw them."""
        await access.require("read")
        survey = self._ownership.survey
        members = [
            {
                "url": peer.url,
                "draining": peer.draining,
                "partitions": sorted(number for number, holder in survey.holders.items() if holder == peer.name),
            }
            for peer in survey.members.values()
        ]
        unowned = [each for each in range(self.partitions) if survey.holders.get(each) not in survey.members]
        return {"partitions": self.partitions, "members": members, "unowned": unowned}


_PAGING: Final = TypeAdapter(tuple[Limit, bool])


def _name_in(body: bytes, model: type[NewConversation]) -> str | None:
    """None also for a body that is wrong, which any partition can explain."""
    try:
        return checked_name(model.model_validate(json.loads(body)).name, "A name")
    except (ValueError, RecursionError, RepertoryError):
        return None


def _conversation_in(body: bytes) -> str | None:
    """That of a filter. None also for a body that is wrong, which any partition can explain."""
    try:
        return checked_name(json.loads(body)["filter"]["conversation"], "A name")
    except (ValueError, LookupError, TypeError, RecursionError, RepertoryError):
        return None


def _replay(body: bytes) -> Receive:
    """It never reports a hang-up: `dispatch` cancels the answer instead."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return unread.pop() if unread else await asyncio.Future[Message]()

    return receive


def _checked_url(url: str | None) -> str:
    with suppress(ValueError):
        place = urlsplit((url or "").strip())
        if place.scheme in ("http", "https") and place.hostname not in (None, "0.0.0.0", "::") and place.port != 0:
            return place.geturl()
    raise InvalidInput(
        f"The other members cannot reach this one at {url!r:.80}. Give its URL, as in --advertise http://10.0.0.5:8420."
    )
