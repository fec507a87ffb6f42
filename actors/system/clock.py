"""The time that durable deadlines are measured in."""

import asyncio
import time
from collections.abc import Callable
from typing import Final, Protocol

LAST_DATE: Final = 253_402_300_799
"""The last second that a `datetime` can hold."""
LONGEST_WAIT: Final = 1e11
"""Longer waits are stored as this many seconds, so that every deadline is finite."""

_RECHECK_SECONDS: Final = 60.0
_SHORT_WAIT_SECONDS: Final = 300.0
_JITTER_SECONDS: Final = 0.1


class Clock(Protocol):
    """The time by which sleeps, retries and schedules fall due. In a test, pass `Harness(clock=FakeClock())`."""

    def now(self) -> float:
        """Seconds since the epoch."""

    def call_at(self, when: float, callback: Callable[[], None]) -> Callable[[], None]:
        """Calls back on the event loop once `when` has come. Returns a function that cancels the call."""


class SystemClock:
    """The machine's time, except that it never steps back, which would stretch every wait by as much.

    After such a step it runs on unchanged for a few minutes, and then at half speed until the machine's has caught up.
    """

    def __init__(self) -> None:
        self._agreed_at = time.monotonic()
        self._offset = time.time() - self._agreed_at

    def now(self) -> float:
        wall, ticks = time.time(), time.monotonic()
        if (behind := ticks + self._offset - wall) > _JITTER_SECONDS:
            behind -= max(0, ticks - self._agreed_at - _SHORT_WAIT_SECONDS) / 2
            if behind > 0:
                return wall + behind
        self._offset, self._agreed_at = wall - ticks, ticks
        return wall

    def call_at(self, when: float, callback: Callable[[], None]) -> Callable[[], None]:
        loop = asyncio.get_running_loop()
        timer: asyncio.Handle

        # The loop's own clock stands still while the machine is suspended, so a long wait looks up now and then.
        def check() -> None:
            nonlocal timer
            if (left := when - self.now()) > 0:
                timer = loop.call_later(min(left, _RECHECK_SECONDS), check)
            else:
                callback()

        timer = loop.call_soon(check)
        return lambda: timer.cancel()
