"""The health of a server's harnesses, for /health and /metrics, which are asked often and must answer at once."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final

from ...actors import Harness, Health, RepertoryError

_LONGEST_WAIT: Final = 0.5
"""After this, the count before stands in."""
_CHEAP: Final = 0.05
_REST: Final = 20
"""A count that was not cheap is kept for this many times as long as it took, which bounds its share of the host."""


class Vitals:
    def __init__(self, harnesses: Sequence[Harness[Any]]) -> None:
        self.latest = Health()
        self._harnesses = harnesses
        self._counting: asyncio.Task[None] | None = None
        self._fresh_until = 0.0

    async def read(self) -> Health:
        if (self._counting is None or self._counting.done()) and time.monotonic() >= self._fresh_until:
            self._counting = asyncio.create_task(self._count())
        if self._counting is not None and not self._counting.done():
            await asyncio.wait([self._counting], timeout=_LONGEST_WAIT)
        return self.latest

    async def _count(self) -> None:
        began, total = time.process_time(), Health()
        for harness in self._harnesses:
            with suppress(RepertoryError):  # It has closed meanwhile, which /health tells by its status.
                total += await harness.health() if harness.is_open else Health()
        took = time.process_time() - began
        self.latest, self._fresh_until = total, time.monotonic() + (_REST * took if took > _CHEAP else 0)
