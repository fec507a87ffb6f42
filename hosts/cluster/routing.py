"""Bringing a request to the owner of its partition, across a takeover if need be."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Final

from starlette.types import Message, Scope, Send

from ...actors import Harness, HarnessClosed
from ...storage.postgres.roster import Peer
from .forwarding import Broken, Peers, Unreachable
from .ownership import TICK, Ownership

MISDIRECTED: Final = 421
"""What a member answers to a forwarded request for a partition that it does not have."""

_PATIENCE: Final = 5.0
"""How long a request waits for an owner. It is short of a freeze's takeover, which the client's retries span."""

AnswerLocally = Callable[[Harness[Any], Send], Awaitable[None]]


class _Reply:
    """One try's response. It is held back if the request can be tried again, or until it is known to be whole."""

    def __init__(self, send: Send, repeatable: bool) -> None:
        self._send, self._repeatable = send, repeatable
        self._start: Message | None = None
        self._refused = False
        self.begun = self.ended = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._refused = message["status"] == MISDIRECTED or (message["status"] == 503 and self._repeatable)
            self._start = message
        elif not self._refused:
            if not self.begun and self._start is not None:
                self.begun = True
                await self._send(self._start)
            self.ended = not message.get("more_body")
            await self._send(message)


class Router:
    def __init__(self, ownership: Ownership) -> None:
        self._ownership = ownership
        self.peers = Peers()

    async def deliver(self, partition: int, scope: Scope, body: bytes, send: Send, locally: AnswerLocally) -> None:
        """Raises `HarnessClosed` if nothing has been sent. Only a GET is repeated once it may have arrived."""
        ownership, repeatable = self._ownership, scope["method"] == "GET"
        deadline = time.monotonic() + _PATIENCE
        while True:
            began = time.monotonic()
            reply, peer = _Reply(send, repeatable), ownership.remote(partition)
            if (harness := ownership.local(partition)) is not None:
                await locally(harness, reply)
            elif peer is not None:
                whole = await self._forward(peer, partition, scope, body, reply)
                if not (whole or repeatable or reply.begun):
                    raise HarnessClosed(
                        f"The owner of partition {partition} went away during the request, which may or may not have "
                        "taken effect. Try again, with the same request_id."
                    )
            if reply.begun:
                if not reply.ended:  # A stream. Its reader connects again, and starts from a whole view.
                    await send({"type": "http.response.body", "body": b""})
                return
            if (now := time.monotonic()) - began > _PATIENCE:  # A long wait was cut short, so the outage is new.
                deadline = now + _PATIENCE
            if now > deadline or not ownership.has_lease:
                why = "has no owner just now" if peer is None else "is with a member that does not answer"
                why = why if ownership.has_lease else "is out of reach, since this host is out of the cluster"
                raise HarnessClosed(f"Partition {partition} {why}. Nothing was stored. Try again.")
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK):
                    await ownership.news()

    async def _forward(self, peer: Peer, partition: int, scope: Scope, body: bytes, reply: _Reply) -> bool:
        """False if the exchange broke off. A frozen peer breaks nothing, so its eviction is waited for too."""
        exchange = asyncio.create_task(self.peers.forward(peer.url, partition, scope, body, reply))
        eviction = asyncio.create_task(self._until_gone(peer))
        try:
            await asyncio.wait([exchange, eviction], return_when=asyncio.FIRST_COMPLETED)
            if not exchange.done():
                return False
            with suppress(*Unreachable):
                exchange.result()
            return True
        except Broken:
            return False
        finally:
            eviction.cancel()
            exchange.cancel()

    async def _until_gone(self, peer: Peer) -> None:
        while peer.name in self._ownership.survey.members:
            await self._ownership.news()
        await asyncio.sleep(TICK)  # The last responses of one that has drained are on their way.
