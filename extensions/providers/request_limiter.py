"""Decides when a provider's next request may start."""

import asyncio
import math
import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Final

from ...actors import ModelError
from .failures import Rejection

DEFAULT_PAUSE: Final = 1.0
LONGEST_PAUSE: Final = 60.0
"""A longer Retry-After is left to the rejected request's own backoff, which is stored and visible."""
CALM_AFTER: Final = 60.0


class RequestLimiter:
    """A cap on requests in flight. Waiting conversations take turns, one request each.

    A 429 pauses everyone and halves the number in flight. Each success then adds one back, and a calm minute all.
    """

    def __init__(self, cap: int, *, one_account: bool = True) -> None:
        """With many accounts, a rate limit on one says nothing about the others."""
        self._one_account = one_account
        self._cap = self._limit = cap
        self._active = 0
        self._waiting: OrderedDict[str, deque[asyncio.Future[None]]] = OrderedDict()
        self._halved_at = self._paused_until = -math.inf
        self._timer: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def slot(self, conversation: str, *, patient: bool = True) -> AsyncIterator[None]:
        if not patient and (pause := self._paused_until - time.monotonic()) > 0:
            raise ModelError("Requests are paused after a rate limit.", retryable=True, retry_after=pause, status=429)
        admitted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(conversation, deque()).append(admitted)
        self._admit()
        try:
            await admitted
            started = time.monotonic()
            yield
            self._limit = min(self._cap, self._limit + 1)
        except Rejection as rejection:
            if rejection.status == 429 and rejection.retryable and self._one_account:
                self._slow_down(started, rejection.retry_after)
            raise
        finally:
            if admitted.done() and not admitted.cancelled():
                self._active -= 1
                self._admit()

    def _slow_down(self, started: float, retry_after: float | None) -> None:
        now = time.monotonic()
        pause = DEFAULT_PAUSE if retry_after is None else min(retry_after, LONGEST_PAUSE)
        self._paused_until = max(self._paused_until, now + pause)
        # Requests that were already under way say nothing about the halved limit.
        if started > self._halved_at:
            self._limit = max(1, self._active // 2)
            self._halved_at = now

    def _admit(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        pause = self._paused_until - time.monotonic()
        if pause > 0:
            if self._waiting:
                self._timer = asyncio.get_running_loop().call_later(pause, self._admit)
            return
        if pause < -CALM_AFTER:
            self._limit = self._cap
        while self._waiting and self._active < self._limit:
            conversation, queue = self._waiting.popitem(last=False)
            admitted = queue.popleft()
            if queue:
                self._waiting[conversation] = queue
            if not admitted.cancelled():
                self._active += 1
                admitted.set_result(None)
