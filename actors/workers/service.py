"""What `repertory worker` runs, to offer its machine to a host."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Final

from ..definitions.checks import require_number
from ..definitions.workers import checked_capabilities, checked_secret, split_address
from ..errors import describe
from .helper import START_SECONDS, HelperProcess, HelperSettings, free_port
from .link import Kind, Link, Refused
from .thespian_patches import require_patched_version
from .worker_main import OUT_OF_REACH_SECONDS

_RETRY_SECONDS: Final = 0.5
_CONNECT_SECONDS: Final = 15


class WorkerService:
    """Serves one host, and joins it again whenever it was lost. `say` gets a line for each change."""

    def __init__(
        self, host: str, *, name: str, capabilities: Iterable[str], processes: int, say: Callable[[str], object]
    ) -> None:
        require_patched_version()
        require_number("processes", processes, 1, whole=True)
        self._address, self._host, self._secret = split_address(host), host.strip(), checked_secret(None)
        self._announcement = {"name": name, "capabilities": checked_capabilities(capabilities), "processes": processes}
        self._say = say
        self._leaving = asyncio.Event()

    def leave(self) -> None:
        """Takes no more calls. `run` returns when those that it has are done; cancelling that kills them."""
        self._leaving.set()

    async def run(self) -> None:
        """Raises `Refused` if the host will not have it."""
        while not self._leaving.is_set():
            connecting = asyncio.create_task(self._connect())
            await _first(connecting, self._leaving.wait())
            if not connecting.cancelled():
                link, welcome = connecting.result()
                try:
                    await self._serve(link, welcome)
                finally:
                    link.abort()

    async def _connect(self) -> tuple[Link, Any]:
        told = False
        while True:
            try:
                async with asyncio.timeout(_CONNECT_SECONDS):
                    return await Link.connect(self._address, self._secret, {})
            except OSError as error:
                if not told:
                    self._say(f"Waiting for the host at {self._host} ({describe(error)}).")
                told = True
            await asyncio.sleep(_RETRY_SECONDS)

    async def _serve(self, link: Link, welcome: Any) -> None:
        link.give_up_after(OUT_OF_REACH_SECONDS)
        address = (link.own_address, free_port(link.own_address))
        announcement = {**self._announcement, "machine": welcome["machine"]}
        helper = await HelperProcess.start(
            HelperSettings(self._address, self._secret, address, welcome["admin"], welcome["epoch"], announcement)
        )
        try:
            await _first(self._stay_joined(link), self._drain(link), helper.next_report())
        finally:
            await helper.close()
        if not self._leaving.is_set():
            self._say(f"Lost the host at {self._host}. Its calls here were ended.")

    async def _stay_joined(self, link: Link) -> None:
        joined = asyncio.timeout(START_SECONDS)
        with contextlib.suppress(OSError):
            async with joined:
                await link.receive()
            self._say(f"Joined the host at {self._host}.")
            await link.receive()
        if joined.expired():
            raise Refused(
                f"The host at {self._host} answers, but its helper process does not. The two machines must reach "
                "each other on every TCP port, with no address translation between them."
            )

    async def _drain(self, link: Link) -> None:
        await self._leaving.wait()
        link.send(Kind.DRAIN)
        await asyncio.Future()  # The host ends the link when the last call is done.


async def _first(*work: Awaitable[Any]) -> None:
    """Waits for one of them, and cancels the others."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
