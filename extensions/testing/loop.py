"""An event loop that skips its waits, so that a trial is quick and repeatable, and a deadlock shows at once."""

import asyncio
import contextvars
import math
import selectors
import threading
import time
from collections.abc import Callable
from typing import Any, Final

from .clock import START

_POLL_SECONDS: Final = 0.005
_ROUNDING: Final = 1e-6


class SkippingLoop(asyncio.SelectorEventLoop):
    """With nothing to run, it jumps to its next timer. While a thread works or a socket is open, time is real.

    `on_stuck` is told when nothing can ever happen again, and after every `timeout` seconds of real time.
    """

    def __init__(self, timeout: float) -> None:
        self.on_stuck: Callable[[str], None] = lambda why: None
        self._timeout = timeout
        self._give_up_at = time.monotonic() + timeout
        self._time = 0.0
        self._older_threads = set(threading.enumerate())
        self._in_executor = 0
        self._files = _Selector(self._pass_time)
        super().__init__(self._files)
        self._own_files = len(self._files.get_map())

    def time(self) -> float:
        return self._time

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        def finished(_: object) -> None:
            self._in_executor -= 1

        if executor is None:  # So that a replay knows whose look-up of a host this is.
            func, args = contextvars.copy_context().run, (func, *args)
        future = super().run_in_executor(executor, func, *args)
        self._in_executor += 1
        future.add_done_callback(finished)
        return future

    def _pass_time(self, seconds: float | None) -> list[Any]:
        started = time.monotonic()
        if started > self._give_up_at:
            self._give_up_at = started + self._timeout
            self.on_stuck(f"It was still going after {self._timeout:g} s of real time")
            return []
        has_files = len(self._files.get_map()) > self._own_files
        if seconds == 0:
            return self._files.poll(0) if has_files else []
        if has_files or self._in_executor or self._has_threads():
            events = self._files.poll(min(seconds or _POLL_SECONDS, _POLL_SECONDS))
            self._time += time.monotonic() - started
            return events
        if events := self._files.poll(0):  # The last word of a thread that has just ended.
            return events
        if seconds is None:
            self.on_stuck("Nothing is left that could wake it")
        else:
            self._time = math.nextafter(self._time + seconds, math.inf)
        return []

    def _has_threads(self) -> bool:
        # A pool's threads stay alive when idle, so their work is counted instead.
        new = (each.name for each in threading.enumerate() if each not in self._older_threads)
        return any(not name.startswith(("asyncio_", "ThreadPoolExecutor-")) for name in new)


class _Selector(selectors.DefaultSelector):
    def __init__(self, select: Callable[[float | None], list[Any]]) -> None:
        super().__init__()
        self._select = select

    def select(self, timeout: float | None = None) -> list[Any]:
        return self._select(timeout)

    def poll(self, timeout: float) -> list[Any]:
        return super().select(timeout)


class LoopClock:
    """Durable deadlines in the loop's time, so that they are skipped with all other waits, and in order with them."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop

    def now(self) -> float:
        return START + self._loop.time()

    def call_at(self, when: float, callback: Callable[[], None]) -> Callable[[], None]:
        return self._loop.call_at(when - START + _ROUNDING, callback).cancel
