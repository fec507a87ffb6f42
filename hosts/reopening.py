"""Keeping a harness open in a process that outlives its faults."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Final, TypeVar

from ..actors import Harness, HarnessPoisoned

__all__ = ["keep_open"]

log = logging.getLogger("repertory")

AnyHarness = TypeVar("AnyHarness", bound=Harness[Any])

FIRST_DELAY: Final = 0.1
LONGEST_DELAY: Final = 30.0


class Backoff:
    """Waits that double, and start over once a try has lasted for the longest of them."""

    def __init__(self, longest: float = LONGEST_DELAY) -> None:
        self._longest = longest
        self._tried = time.monotonic()
        self.failures = 0

    def failed(self, worked: float | None = None) -> float:
        """The seconds to wait before the next try. `worked` is how long the last one was well, if not throughout."""
        now = time.monotonic()
        worked = now - self._tried if worked is None else worked
        self.failures = 1 if worked > self._longest else self.failures + 1
        delay = min(FIRST_DELAY * 2.0 ** min(self.failures - 1, 30), self._longest)
        self._tried = now + delay
        return delay


@asynccontextmanager
async def keep_open(harness: AnyHarness, *, on_reopen: Callable[[], object] | None = None) -> AsyncIterator[AnyHarness]:
    """As `async with harness`, and opens it again whenever it is poisoned. Its handles stay valid.

    Calls and waits raise `HarnessPoisoned` until then. A failure of the first opening is raised, and not tried again.
    """
    async with harness:
        reopener = asyncio.create_task(_reopen_when_poisoned(harness, on_reopen))
        try:
            yield harness
        finally:
            reopener.cancel()
            await asyncio.wait([reopener])


async def _reopen_when_poisoned(harness: Harness[Any], on_reopen: Callable[[], object] | None) -> None:
    backoff = Backoff()
    while True:
        with suppress(HarnessPoisoned):
            return await harness.wait_closed()
        while True:
            await asyncio.sleep(backoff.failed())
            try:
                if not harness.is_open:
                    await harness.open()
                break
            except Exception as error:
                log.error("The harness cannot be opened again yet: %s", error)
        log.warning("The harness is open again.")
        try:
            if on_reopen is not None:
                on_reopen()
        except Exception:
            log.exception("on_reopen raised")
