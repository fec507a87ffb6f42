"""Other machines, as their host sees them. Thespian says which are present, and each also keeps a link to the host."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from typing import Any

from ...storage import RepertoryError
from ..definitions.workers import Workers, checked_secret, split_address
from .helper import HelperFailed, HelperProcess, HelperSettings, free_port
from .link import Kind, Link
from .listener import Listener
from .machines import HOST_GIVES_UP_SECONDS, Machine, MachineLost, Worker
from .thespian_patches import require_patched_version

log = logging.getLogger("repertory")


class RemoteMachine(Machine):
    def __init__(self, link: Link, helper: HelperProcess, listener: Listener) -> None:
        super().__init__("", (), 0)
        self.id = secrets.token_hex(8)
        self.link, self._helper, self._listener = link, helper, listener
        self.gone = False

    async def start_worker(self) -> Worker:
        if not self.gone:
            with contextlib.suppress(TimeoutError):
                return await self._start_through(self._helper, self._listener, self.id)
        self.disconnect()
        raise MachineLost

    def disconnect(self) -> None:
        """If it lives, it sees its link end, and joins afresh."""
        self.gone, self.processes = True, 0
        self.link.abort()
        self.drop_workers("was lost with its machine")


class RemoteMachines:
    def __init__(self, settings: Workers, changed: Callable[[], None]) -> None:
        require_patched_version()
        self.machines: dict[str, RemoteMachine] = {}
        self._changed = changed
        self._host, self._port = split_address(settings.listen or "")
        self._listener = Listener(checked_secret(settings.secret), self._serve)
        self._starting = asyncio.Lock()
        self._helper: tuple[HelperProcess, HelperSettings] | None = None
        self._watching: asyncio.Task[None] | None = None

    async def open(self) -> None:
        try:
            self._host = await self._listener.open(self._host, self._port)
        except OSError as error:
            raise RepertoryError(
                f"Workers cannot be awaited at {self._host}:{self._port}: {error.strerror or error}. "
                "Give listen= an address of this machine, and a free port."
            ) from error

    async def close(self) -> None:
        await self._listener.close()
        if self._helper is not None:
            await self._helper[0].close()
        if self._watching is not None:
            await self._watching

    async def _serve(self, link: Link) -> None:
        try:
            helper, settings = await self._ensure_helper()
        except HelperFailed as error:
            log.error("A worker could not be admitted. %s", error)
            return
        machine = RemoteMachine(link, helper, self._listener)
        self.machines[machine.id] = machine
        try:
            link.give_up_after(HOST_GIVES_UP_SECONDS)
            link.send_json(Kind.WELCOME, {"admin": settings.admin, "epoch": settings.epoch, "machine": machine.id})
            await link.receive()  # All that it ever sends is the wish to drain.
            machine.processes, machine.on_unused = 0, machine.disconnect
            if machine.leases:
                await link.receive()
        finally:
            del self.machines[machine.id]
            if machine.name:
                log.log(logging.WARNING if machine.leases else logging.INFO, "The worker %s has left.", machine.name)
            machine.disconnect()

    async def _ensure_helper(self) -> tuple[HelperProcess, HelperSettings]:
        """The TCP base starts only when someone who knows the secret has come."""
        async with self._starting:
            if self._helper is None:
                admin, epoch = (self._host, free_port(self._host)), secrets.token_hex(16)
                settings = HelperSettings((self._host, self._port), self._listener.secret, admin, admin, epoch)
                self._helper = await HelperProcess.start(settings), settings
                self._watching = asyncio.create_task(self._watch(self._helper[0]))
            return self._helper

    async def _watch(self, helper: HelperProcess) -> None:
        while (report := await helper.next_report()) is not None:
            if (machine := self.machines.get(report["machine"])) is not None:
                self._update(machine, report)
        self._helper = None
        for machine in list(self.machines.values()):
            machine.disconnect()
        await helper.close()

    def _update(self, machine: RemoteMachine, report: dict[str, Any]) -> None:
        if not report["present"]:
            machine.disconnect()
        elif not machine.name and not machine.gone and machine.on_unused is None:
            machine.name, machine.processes = report["name"], report["processes"]
            machine.capabilities = frozenset(report["capabilities"])
            machine.link.send(Kind.JOINED)
            log.info("The worker %s has joined.", machine.name)
            self._changed()
