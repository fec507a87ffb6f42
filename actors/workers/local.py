"""The host's own machine. Its helper process starts with the first call, and again if it dies."""

import asyncio
import contextvars
import secrets

from ..definitions.workers import Workers
from ..errors import ToolError, describe
from .helper import HelperFailed, HelperProcess, HelperSettings
from .listener import Listener
from .machines import Machine, MachineLost, Worker


class LocalMachine(Machine):
    def __init__(self, settings: Workers) -> None:
        super().__init__(None, settings.capabilities, settings.processes)
        self._listener = Listener(secrets.token_hex(32))
        self._path: str | None = None
        self._helper: asyncio.Future[HelperProcess] | None = None
        self._helper_tasks: set[asyncio.Task[None]] = set()

    async def start_worker(self) -> Worker:
        if self._helper is None:
            self._helper = asyncio.get_running_loop().create_future()
            task = asyncio.create_task(self._run_helper(self._helper), context=contextvars.Context())
            self._helper_tasks.add(task)
            task.add_done_callback(self._helper_tasks.discard)
        try:
            helper = await asyncio.shield(self._helper)
            try:
                return await self._start_through(helper, self._listener, None)
            except TimeoutError:
                await helper.close()
                raise
        except (HelperFailed, OSError) as error:
            raise ToolError(f"The tool did not run, since no worker process started. {describe(error)}") from error

    async def close(self) -> None:
        for task in self._helper_tasks:
            task.cancel()
        await asyncio.gather(*self._helper_tasks, return_exceptions=True)
        await self._listener.close()

    async def _run_helper(self, started: "asyncio.Future[HelperProcess]") -> None:
        helper = None
        try:
            self._path = self._path or await self._listener.open_locally()
            helper = await HelperProcess.start(HelperSettings(self._path, self._listener.secret))
            started.set_result(helper)
            await helper.next_report()
        except Exception as error:
            started.set_exception(error)
        finally:
            self._helper = None
            if not started.done():
                started.set_exception(MachineLost())
            started.exception()  # Those who wanted it may all have been aborted.
            self.drop_workers("was lost with the workers' helper process")
            if helper is not None:
                await helper.close()
