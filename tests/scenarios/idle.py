"""Tells when a scenario has nothing left to do, so that no step depends on how fast the machine or the store is."""

import asyncio
import selectors
from collections import deque

HORIZON_SECONDS = 0.1
"""A timer that is due sooner, such as a retry's, counts as work."""


class Idle(selectors.DefaultSelector):
    """The event loop's selector, since that alone is told when the loop is about to sleep, and for how long."""

    def __init__(self):
        super().__init__()
        self._waiters = deque()
        self._store_calls = 0

    def watch(self, store):
        """A call of the store may be in a thread or on the network, where the loop cannot see it."""
        for name in ("get", "scan", "commit"):
            setattr(store, name, self._counted(getattr(store, name)))
        return store

    async def wait(self):
        """Returns when nothing else can run. Waiters go on one at a time, in order."""
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        await waiter

    async def wait_last(self):
        """Returns when the other waiters have gone on too, and all that followed has run."""
        await self.wait()
        while self._waiters:
            await self.wait()

    def select(self, timeout=None):
        if not self._waiters or self._store_calls or (timeout is not None and timeout < HORIZON_SECONDS):
            return super().select(timeout)
        if not (events := super().select(0)) and not (waiter := self._waiters.popleft()).cancelled():
            waiter.set_result(None)
        return events

    def _counted(self, method):
        async def call(*arguments, **options):
            self._store_calls += 1
            try:
                return await method(*arguments, **options)
            finally:
                self._store_calls -= 1

        return call
