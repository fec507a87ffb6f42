"""What partitions say to each other for their actors. It travels as callers' requests do, under a member's secret."""

from typing import Any, Final

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ...actors import Harness, HarnessClosed, Json
from ...actors.hosting import Placement, answer_peer
from ...storage.postgres.roster import member_name
from ...storage.postgres.store import PostgresStorage
from ...storage.values import pack, unpack
from ..server.errors import error_response
from ..server.request_checks import route_of
from .forwarding import PARTITION_HEADER
from .ownership import Ownership
from .routing import MISDIRECTED, Router

_ROUTE: Final = "/v1/cluster/exchange"


class Exchange:
    """The kernel's `Partitions`, and the route at the other end. No token opens that route, not even the operator's."""

    def __init__(self, harness: Harness[Any], store: PostgresStorage, count: int, lease: float) -> None:
        self.ownership = Ownership(harness, store, count, lease, self)
        self.router = Router(self.ownership)
        self._app = harness

    @property
    def placement(self) -> Placement:
        return self.ownership.placement

    async def call(self, partition: int, request: Json) -> Json:
        headers = [(b"authorization", f"Member {self.ownership.roster.secret}".encode())]
        scope = {"method": "POST", "path": _ROUTE, "query_string": b"", "headers": headers}
        body, messages = pack(request), []

        async def keep(message: Message) -> None:
            messages.append(message)

        await self.router.deliver(partition, scope, body, keep, lambda harness, send: self._reply(harness, body, send))
        status, answer = messages[0]["status"], b"".join(each.get("body", b"") for each in messages)
        if status != 200:
            raise HarnessClosed(f"Partition {partition} answered {status}: {answer.decode(errors='replace'):.300}")
        return unpack(answer)

    def is_from_member(self, scope: Scope) -> bool:
        if scope["method"] != "POST" or route_of(scope) != _ROUTE:
            return False
        secret = Headers(scope=scope).get("authorization", "").removeprefix("Member ")
        return member_name(secret) in self.ownership.survey.members

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, partition = await Request(scope, receive).body(), int(Headers(scope=scope)[PARTITION_HEADER])
        if (harness := self.ownership.local(partition)) is not None:
            await self._reply(harness, body, send)
        else:
            elsewhere = HarnessClosed(f"Partition {partition} is not on this host.")
            await error_response(self._app, elsewhere, MISDIRECTED)(scope, receive, send)

    async def _reply(self, harness: Harness[Any], body: bytes, send: Send) -> None:
        try:
            response = Response(pack(await answer_peer(harness, unpack(body))))
        except Exception as error:
            response = error_response(harness, error)
        await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
        await send({"type": "http.response.body", "body": response.body})
