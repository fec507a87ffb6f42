"""The machines that run isolated tools, and their workers, as the host sees them."""

import asyncio
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Final

from ..definitions.extension import Tool
from .helper import START_SECONDS, HelperProcess
from .link import Kind, Link
from .listener import Listener

IDLE_SECONDS: Final = 300
HOST_GIVES_UP_SECONDS: Final = 8


class MachineLost(Exception):
    pass


class Worker:
    def __init__(self, machine: "Machine", link: Link) -> None:
        self.machine, self.link = machine, link
        self.on_frame: Callable[[Kind, bytes], None] | None = None
        """The call that it runs."""
        self.lost = False
        self.idle_timer: asyncio.TimerHandle | None = None
        self._tools: dict[str, weakref.ref[Tool]] = {}
        self._reading = asyncio.create_task(self._read())
        link.give_up_after(HOST_GIVES_UP_SECONDS)
        machine.workers.add(self)

    def prepare_for(self, tool: Tool) -> None:
        """A tool that was replaced may need modules that were too, so it gets a process that has imported none."""
        if tool.name in self._tools and self._tools[tool.name]() is not tool:
            self._tools.clear()
            self.link.send(Kind.RENEW)
        self._tools[tool.name] = weakref.ref(tool)

    def drop(self, cause: str = "was lost") -> None:
        """The worker's process sees the link end, and kills what it runs."""
        if not self.lost:
            self.lost = True
            self._reading.cancel()
            self.link.abort()
            self.machine.forget(self)
            if self.on_frame is not None:
                self.on_frame(Kind.DIED, cause.encode())

    async def _read(self) -> None:
        try:
            while True:
                kind, body = await self.link.receive()
                if self.on_frame is not None:
                    self.on_frame(kind, body)
                await asyncio.sleep(0)
        except OSError:
            self.drop()


class Machine(ABC):
    def __init__(self, name: str | None, capabilities: Iterable[str], processes: int) -> None:
        self.name = name
        """None for the host's own."""
        self.capabilities = frozenset(capabilities)
        self.processes = processes
        self.busy = 0
        """The calls that count against `processes`."""
        self.leases = 0
        """Those, and the calls that only wait for other work."""
        self.workers: set[Worker] = set()
        self.on_unused: Callable[[], None] | None = None
        """Set while it drains."""
        self._idle: list[Worker] = []
        self._arrivals: set[asyncio.Future[Link]] = set()

    @abstractmethod
    async def start_worker(self) -> Worker:
        """Raises `MachineLost` if another machine should be tried."""

    def take_idle(self) -> Worker | None:
        """The one used last, whose imports are the likeliest to fit."""
        worker = self._idle[-1] if self._idle else None
        if worker is not None:
            self._leave_idle(worker)
        return worker

    def take_back(self, worker: Worker) -> None:
        # Twice the places, since a call that awaits another keeps its worker.
        if worker.on_frame is not None or len(self._idle) >= 2 * self.processes:
            worker.drop()
        elif not worker.lost:
            self._idle.append(worker)
            worker.idle_timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, worker.drop)

    def forget(self, worker: Worker) -> None:
        self.workers.discard(worker)
        self._leave_idle(worker)

    def drop_workers(self, cause: str) -> None:
        for worker in list(self.workers):
            worker.drop(cause)
        for arrival in self._arrivals:
            if not arrival.done():
                arrival.set_exception(MachineLost())

    async def _start_through(self, helper: HelperProcess, listener: Listener, machine_id: str | None) -> Worker:
        with listener.expecting() as (ticket, arrival):
            self._arrivals.add(arrival)
            helper.start_worker(ticket, machine_id)
            try:
                async with asyncio.timeout(START_SECONDS):
                    return Worker(self, await arrival)
            except BaseException:
                if arrival.done() and not arrival.cancelled() and arrival.exception() is None:
                    arrival.result().abort()
                raise
            finally:
                self._arrivals.discard(arrival)

    def _leave_idle(self, worker: Worker) -> None:
        if worker.idle_timer is not None:
            worker.idle_timer.cancel()
            worker.idle_timer = None
            self._idle.remove(worker)
