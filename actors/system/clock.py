"""The time that durable deadlines are measured in."""

import asyncio
import time
from collections.abc import Callable
from typing import Final, Protocol

_RECHECK_SECONDS: Final = 60.0


class Clock(Protocol):
    def now(self) -> float:
        """Seconds since the epoch."""

    def call_at(self, when: float, callback: Callable[[], None]) -> Callable[[], None]:
        """Calls back on the event loop once `when` has come. Returns a function that cancels the call."""


class SystemClock:
    def now(self) -> float:
        return time.time()

    def call_at(self, when: float, callback: Callable[[], None]) -> Callable[[], None]:
        loop = asyncio.get_running_loop()
        timer: asyncio.Handle

        # The loop's own clock stands still while the machine is suspended, so a long wait looks up now and then.
        def check() -> None:
            nonlocal timer
            if (left := when - time.time()) > 0:
                timer = loop.call_later(min(left, _RECHECK_SECONDS), check)
            else:
                callback()

        timer = loop.call_soon(check)
        return lambda: timer.cancel()
