"""The host's side of the convention. Thespian says which machines are members; each also keeps a link to the gate."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from typing import Any

from ...storage import RepertoryError
from .config import Workers, checked_secret, split_address
from .gate import Gate
from .link import Kind, Link
from .machines import HOST_GIVES_UP_SECONDS, Machine, MachineLost, Worker
from .nursery import Nursery, NurseryFailed, Plan, free_port
from .tcp_base import require_patched_version

log = logging.getLogger("repertory")


class Member(Machine):
    def __init__(self, link: Link, nursery: Nursery, gate: Gate) -> None:
        super().__init__("", (), 0)
        self.id = secrets.token_hex(8)
        self.link, self._nursery, self._gate = link, nursery, gate
        self.gone = False

    async def hire(self) -> Worker:
        if not self.gone:
            with contextlib.suppress(TimeoutError):
                return await self._hire_through(self._nursery, self._gate, self.id)
        self.dismiss()
        raise MachineLost

    def dismiss(self) -> None:
        """If it lives, it sees its link end, and joins afresh."""
        self.gone, self.processes = True, 0
        self.link.abort()
        self.drop_workers("was lost with its machine")


class Leader:
    def __init__(self, settings: Workers, changed: Callable[[], None]) -> None:
        require_patched_version()
        self.members: dict[str, Member] = {}
        self._changed = changed
        self._host, self._port = split_address(settings.listen or "")
        self._gate = Gate(checked_secret(settings.secret), self._serve)
        self._starting = asyncio.Lock()
        self._convention: tuple[Nursery, Plan] | None = None
        self._following: asyncio.Task[None] | None = None

    async def open(self) -> None:
        try:
            self._host = await self._gate.open(self._host, self._port)
        except OSError as error:
            raise RepertoryError(
                f"Workers cannot be awaited at {self._host}:{self._port}: {error.strerror or error}. "
                "Give listen= an address of this machine, and a free port."
            ) from error

    async def close(self) -> None:
        await self._gate.close()
        if self._convention is not None:
            await self._convention[0].close()
        if self._following is not None:
            await self._following

    async def _serve(self, link: Link) -> None:
        try:
            nursery, plan = await self._convene()
        except NurseryFailed as error:
            log.error("A worker could not be admitted. %s", error)
            return
        member = Member(link, nursery, self._gate)
        self.members[member.id] = member
        try:
            link.give_up_after(HOST_GIVES_UP_SECONDS)
            link.send_json(Kind.WELCOME, {"leader": plan.leader, "epoch": plan.epoch, "member": member.id})
            await link.receive()  # All that it ever sends is the wish to drain.
            member.processes, member.on_unused = 0, member.dismiss
            if member.leases:
                await link.receive()
        finally:
            del self.members[member.id]
            if member.name:
                log.log(logging.WARNING if member.leases else logging.INFO, "The worker %s has left.", member.name)
            member.dismiss()

    async def _convene(self) -> tuple[Nursery, Plan]:
        """The TCP base starts only when someone who knows the secret has come."""
        async with self._starting:
            if self._convention is None:
                address = (self._host, free_port(self._host))
                plan = Plan((self._host, self._port), self._gate.secret, address, address, secrets.token_hex(16))
                self._convention = await Nursery.start(plan), plan
                self._following = asyncio.create_task(self._follow(self._convention[0]))
            return self._convention

    async def _follow(self, nursery: Nursery) -> None:
        while (news := await nursery.news()) is not None:
            if (member := self.members.get(news["member"])) is not None:
                self._update(member, news)
        self._convention = None
        for member in list(self.members.values()):
            member.dismiss()
        await nursery.close()

    def _update(self, member: Member, news: dict[str, Any]) -> None:
        if not news["present"]:
            member.dismiss()
        elif not member.name and not member.gone and member.on_unused is None:
            member.name, member.processes = news["name"], news["processes"]
            member.capabilities = frozenset(news["capabilities"])
            member.link.send(Kind.JOINED)
            log.info("The worker %s has joined.", member.name)
            self._changed()
