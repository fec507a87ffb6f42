"""A clock that moves only when it is told to."""

import asyncio
import contextvars
import itertools
import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Final

from ...actors import Clock, Harness

START: Final = 1_800_000_000.0


class FakeClock(Clock):
    """Give it to `Harness(clock=...)`, and a wait of days passes in one call. It can outlive the harness."""

    def __init__(self, start: float = START) -> None:
        self._now = start
        self._numbers = itertools.count()
        self._calls: dict[tuple[float, int], Callable[[], None]] = {}

    def now(self) -> float:
        return self._now

    def call_at(self, when: float, callback: Callable[[], None]) -> Callable[[], None]:
        key = (when, next(self._numbers))
        self._calls[key] = callback
        if when <= self._now:
            self._call_soon(key)

        def cancel() -> None:
            self._calls.pop(key, None)

        return cancel

    @property
    def next_deadline(self) -> float | None:
        """The earliest time that anything waits for."""
        return min(self._calls)[0] if self._calls else None

    def advance(self, seconds: float) -> None:
        """Moves the time on. What has come due is called back on the event loop's next turn, earliest first."""
        if not 0 <= seconds < math.inf:
            raise ValueError(f"A clock advances by a finite number of seconds, zero or more, not by {seconds!r}.")
        self._move_to(self._now + seconds)

    def jump(self) -> bool:
        """Advances to the next deadline. Returns False if there is none."""
        if (deadline := self.next_deadline) is None:
            return False
        self._move_to(max(deadline, self._now))
        return True

    async def elapse(self, harness: Harness[Any], time: float | timedelta) -> None:
        """Lets the time pass as it really would: at each deadline on the way, the harness does all that it can."""
        seconds = time.total_seconds() if isinstance(time, timedelta) else time
        if not 0 <= seconds < math.inf:
            raise ValueError(f"A finite time elapses, zero or more, and not {time!r}.")
        end = self._now + seconds
        while True:
            await harness.run_until_idle()
            deadline = self.next_deadline
            if self._now >= end and (deadline is None or deadline > end):
                return
            self._move_to(end if deadline is None else max(self._now, min(deadline, end)))
            await asyncio.sleep(0)

    def _move_to(self, when: float) -> None:
        self._now = when
        for key in sorted(key for key in self._calls if key[0] <= when):
            self._call_soon(key)

    def _call_soon(self, key: tuple[float, int]) -> None:
        def call() -> None:
            if (callback := self._calls.pop(key, None)) is not None:
                callback()

        asyncio.get_running_loop().call_soon(call, context=contextvars.Context())
