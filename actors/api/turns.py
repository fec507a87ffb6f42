"""Calls that run side by side return one at a time, and in a rerun in the same order. So a race keeps its winner."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Final

from .lines import JournalLine

_LOOP_TURNS_BETWEEN: Final = 8
"""For the news of one return to spread through the tasks above it, before the next. Each level takes two."""
_CAUGHT_UP: Final = object()


@dataclass(slots=True, order=True)
class Place:
    """In the queue of returns."""

    turn: tuple[int, ...]
    arrival: int
    granted: asyncio.Future[None] = field(compare=False)
    """Cancelling it gives the place up."""
    ready: bool = field(default=False, compare=False)
    group: object = field(default=None, compare=False)
    """Returns of one group need no pause between them."""


class Turns:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, stored: Iterable[JournalLine], on_rest: Callable[[], None]
    ) -> None:
        self._loop, self._on_rest = loop, on_rest
        self._expected = sorted((each for each in stored if each.turn), key=lambda each: tuple(each.turn), reverse=True)
        self.replaying = bool(self._expected)
        self._last_stored = self._last_reserved = self._expected[0].turn[0] if self._expected else 0
        self._last_granted = 0
        self._queue: list[Place] = []
        self._arrivals = itertools.count()
        self._pausing = False

    def place_at(self, turn: Iterable[int]) -> Place:
        place = Place(tuple(turn), next(self._arrivals), self._loop.create_future())
        place.granted.add_done_callback(lambda granted: self._grant() if granted.cancelled() else None)
        heapq.heappush(self._queue, place)
        return place

    def reserve(self) -> Place:
        """For an outcome that is about to be stored."""
        self._last_reserved += 1
        return self.place_at([self._last_reserved])

    def now(self) -> tuple[int, ...]:
        """The turn of what has just happened, ahead of the outcomes that are still being stored."""
        return self._last_granted, next(self._arrivals)

    def take(self, place: Place, group: object = None) -> asyncio.Future[None]:
        place.ready, place.group = True, group
        if self.replaying:  # The branches that began with it must first get as far as they did before.
            self._pause()
        self._grant()
        return place.granted

    def caught_up(self) -> asyncio.Future[None]:
        """New work waits for this, since a stored outcome may yet have the function cancel it."""
        return self.take(self.place_at([self._last_stored, sys.maxsize]), _CAUGHT_UP)

    @property
    def missing(self) -> JournalLine | None:
        """The stored line that the queue stands still for, since no call has claimed it."""
        while self._expected and self._expected[-1].claimed_at:
            self._expected.pop()
        while self._queue and self._queue[0].granted.done():
            heapq.heappop(self._queue)
        if self._expected and self._queue and tuple(self._expected[-1].turn) < self._queue[0].turn:
            return self._expected[-1]
        return None

    @property
    def is_moving(self) -> bool:
        """The next return needs nothing of the function. At most it waits for the store."""
        is_missing = self.missing is not None
        return self._pausing or (bool(self._queue) and not (is_missing and self._queue[0].ready))

    def go_on(self, *, for_good: bool) -> None:
        """After a deploy or a retry, the missing line may come later or never. The next in the queue goes first."""
        if for_good:
            self._expected.clear()
        self._grant(out_of_turn=True)

    def _grant(self, *, out_of_turn: bool = False) -> None:
        if self._pausing:
            return
        granted: Place | None = None
        while (self.missing is None or out_of_turn) and self._queue and self._queue[0].ready:
            if granted is not None and (granted.group is None or granted.group != self._queue[0].group):
                break
            granted = heapq.heappop(self._queue)
            granted.granted.set_result(None)
            out_of_turn &= granted.group is _CAUGHT_UP
            if granted.group is not _CAUGHT_UP:
                self._last_granted = max(self._last_granted, granted.turn[0])
        if granted is not None and granted.group is not _CAUGHT_UP:
            self._pause()
            return
        if not self._expected and not (self._queue and self._queue[0].turn[0] <= self._last_stored):
            self.replaying = False
        if granted is not None and self._queue:
            self._pause()
        self._on_rest()

    def _pause(self) -> None:
        def count_down(left: int) -> None:
            self._pausing = left > 0
            if left:
                self._loop.call_soon(count_down, left - 1)
            else:
                self._grant()

        if not self._pausing:
            count_down(_LOOP_TURNS_BETWEEN)
