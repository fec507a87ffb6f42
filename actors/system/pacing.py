"""Spreading a burst of work over turns of the event loop, so that timers, sockets and commits get theirs."""

import asyncio
from collections import deque


class Pacer:
    """Lets about `share` units of work begin in one turn, first come, first served."""

    def __init__(self, share: int) -> None:
        self._share = share
        self._spent = 0
        self._turns: deque[asyncio.Event] = deque()

    async def admit(self, units: int) -> None:
        if self._spent >= self._share:
            self._spent = 0
            self._turns.append(asyncio.Event())
            if len(self._turns) == 1:
                asyncio.get_running_loop().call_soon(self._begin_turn)
        self._spent += units
        if self._turns:
            await self._turns[-1].wait()

    def _begin_turn(self) -> None:
        self._turns.popleft().set()
        if self._turns:
            asyncio.get_running_loop().call_soon(self._begin_turn)
