"""Hands the machines' places to calls, first come, first served."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, ClassVar

from ..definitions.extension import Tool
from ..definitions.model import Call
from ..definitions.workers import Workers
from ..engine import Attempt
from ..errors import Superseded
from .call import IsolatedCall
from .local import LocalMachine
from .machines import Machine, MachineLost, Worker
from .remote import RemoteMachines


class Pool:
    _shared: ClassVar[dict[tuple[asyncio.AbstractEventLoop, Workers], "Pool"]] = {}

    def __init__(self, settings: Workers) -> None:
        self._settings = settings
        self._users = 0
        self._local = LocalMachine(settings)
        self._remote = None if settings.listen is None else RemoteMachines(settings, self.dispatch)
        self._opening: asyncio.Task[None] | None = None
        self._queues: dict[frozenset[str], dict[_Lease, None]] = {}

    @classmethod
    def join(cls, settings: Workers) -> "Pool":
        """The running loop's pool for these settings. It lasts until each who joined has called `leave`."""
        key = asyncio.get_running_loop(), settings
        pool = cls._shared[key] = cls._shared.get(key) or cls(settings)
        pool._users += 1
        return pool

    async def listen(self) -> None:
        if self._remote is not None:
            self._opening = self._opening or asyncio.create_task(self._remote.open())
            await asyncio.shield(self._opening)

    async def leave(self) -> None:
        self._users -= 1
        if self._users:
            return
        del self._shared[asyncio.get_running_loop(), self._settings]
        if self._remote is not None and self._opening is not None:
            await asyncio.wait([self._opening])
            await self._remote.close()
        await self._local.close()

    @contextlib.asynccontextmanager
    async def lease(self, tool: Tool, attempt: Attempt) -> AsyncIterator[Callable[[Any, Call], Awaitable[Any]]]:
        """Waits for a worker, and gives the function that runs the tool on it."""
        lease = _Lease(self, tool, attempt)
        try:
            lease.request()
            await lease.fill()
            yield lease.run
        finally:
            lease.over = True
            lease.release()

    def enqueue(self, lease: "_Lease") -> None:
        self._queues.setdefault(lease.requires, {})[lease] = None
        self.dispatch()

    def dequeue(self, lease: "_Lease") -> None:
        self._queues.get(lease.requires, {}).pop(lease, None)

    def dispatch(self) -> None:
        while True:
            heads = sorted((next(iter(queue)) for queue in self._queues.values() if queue), key=lambda each: each.since)
            for lease in heads:
                if free := [each for each in self._fitting(lease.requires) if each.busy < each.processes]:
                    self.dequeue(lease)
                    lease.grant(min(free, key=lambda each: each.busy / each.processes))
                    break
            else:
                return

    def _fitting(self, requires: frozenset[str]) -> list[Machine]:
        # A tool that asks for nothing may count on this machine's files, so it stays here.
        if self._local.processes and not requires:
            return [self._local]
        machines: list[Machine] = [self._local, *(self._remote.machines.values() if self._remote else ())]
        return [each for each in machines if each.processes and requires <= each.capabilities]

    def why_waiting(self, lease: "_Lease") -> str:
        if lease.machine is not None:
            return "It waits for its worker process to start."
        wanted = f" with {', '.join(sorted(lease.requires))}" if lease.requires else ""
        if self._fitting(lease.requires):
            return f"It waits for a free worker{wanted}."
        if self._remote is None:
            return f"It waits for a worker{wanted}. Give the harness Workers(capabilities=) or Workers(listen=)."
        flags = "".join(f" --capability {each}" for each in sorted(lease.requires))
        return f"It waits for a worker{wanted} to join. Start one: repertory worker {self._settings.listen}{flags}"


class _Lease:
    """A call's place on a machine, and the worker that fills it."""

    def __init__(self, pool: Pool, tool: Tool, attempt: Attempt) -> None:
        self._pool, self._tool, self._attempt = pool, tool, attempt
        self.requires = frozenset(tool.requires)
        self.since = asyncio.get_running_loop().time()
        self.machine: Machine | None = None
        self.worker: Worker | None = None
        self.over = False
        self._granted = asyncio.Event()
        self._one_at_a_time = asyncio.Lock()
        self._waits = 0

    def request(self) -> None:
        self._granted.clear()
        self._pool.enqueue(self)

    def grant(self, machine: Machine) -> None:
        self.machine, self.worker = machine, machine.take_idle()
        machine.busy += 1
        machine.leases += 1
        self._granted.set()

    async def fill(self) -> None:
        """Meanwhile the call holds no run's place, and is not blamed for a crash."""
        while self.worker is None or self.worker.lost:
            with _shown(self._attempt, lambda: self._pool.why_waiting(self)):
                async with self._attempt.waiting_inline(lambda tx: None):
                    await self._granted.wait()
                    assert self.machine is not None
                    with contextlib.suppress(MachineLost):
                        self.worker = self.worker or await self.machine.start_worker()
            if self.worker is None or self.worker.lost:
                self.release()
                self.request()

    async def run(self, ctx: Any, call: Call) -> Any:
        async with self._one_at_a_time:  # A wrapper may proceed more than once.
            if self.over:
                raise Superseded(f"A wrapper of {self._tool.name} called proceed() after it had returned.")
            await self.fill()
            assert self.worker is not None
            return await IsolatedCall(self.worker, self._tool, ctx, self._lent).run(call)

    def release(self) -> None:
        self._pool.dequeue(self)
        machine, worker, self.machine, self.worker = self.machine, self.worker, None, None
        if machine is None:
            return
        if worker is not None:
            machine.take_back(worker)
        machine.busy -= not self._waits
        machine.leases -= 1
        if not machine.leases and machine.on_unused is not None:
            machine.on_unused()
        self._pool.dispatch()

    @contextlib.contextmanager
    def _lent(self) -> Iterator[None]:
        """While the call waits for other work, its place is free, since that work may need one."""
        self._count_wait(1)
        try:
            yield
        finally:
            self._count_wait(-1)

    def _count_wait(self, change: int) -> None:
        before, self._waits = self._waits, self._waits + change
        if self.machine is not None:
            self.machine.busy += bool(before) - bool(self._waits)
            self._pool.dispatch()


@contextlib.contextmanager
def _shown(attempt: Attempt, reason: Callable[[], str]) -> Iterator[None]:
    queued = attempt.engine.holds.queued
    queued[attempt.task.id] = reason
    try:
        yield
    finally:
        if queued.get(attempt.task.id) is reason:
            del queued[attempt.task.id]
