"""The host's own machine. Its nursery starts with the first call, and again if it dies."""

import asyncio
import contextvars
import secrets

from ..errors import ToolError, describe
from .config import Workers
from .gate import Gate
from .machines import Machine, MachineLost, Worker
from .nursery import Nursery, NurseryFailed, Plan


class LocalMachine(Machine):
    def __init__(self, settings: Workers) -> None:
        super().__init__(None, settings.capabilities, settings.processes)
        self._gate = Gate(secrets.token_hex(32))
        self._path: str | None = None
        self._nursery: asyncio.Future[Nursery] | None = None
        self._tending: set[asyncio.Task[None]] = set()

    async def hire(self) -> Worker:
        if self._nursery is None:
            self._nursery = asyncio.get_running_loop().create_future()
            tending = asyncio.create_task(self._tend(self._nursery), context=contextvars.Context())
            self._tending.add(tending)
            tending.add_done_callback(self._tending.discard)
        try:
            nursery = await asyncio.shield(self._nursery)
            try:
                return await self._hire_through(nursery, self._gate, None)
            except TimeoutError:
                await nursery.close()
                raise
        except (NurseryFailed, OSError) as error:
            raise ToolError(f"The tool did not run, since no worker process started. {describe(error)}") from error

    async def close(self) -> None:
        for tending in self._tending:
            tending.cancel()
        await asyncio.gather(*self._tending, return_exceptions=True)
        await self._gate.close()

    async def _tend(self, started: "asyncio.Future[Nursery]") -> None:
        nursery = None
        try:
            self._path = self._path or await self._gate.open_locally()
            nursery = await Nursery.start(Plan(self._path, self._gate.secret))
            started.set_result(nursery)
            await nursery.news()
        except Exception as error:
            started.set_exception(error)
        finally:
            self._nursery = None
            if not started.done():
                started.set_exception(MachineLost())
            started.exception()  # Those who wanted it may all have been aborted.
            self.drop_workers("was lost with the workers' helper process")
            if nursery is not None:
                await nursery.close()
