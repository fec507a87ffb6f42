"""The actor that wakes sleeping tasks. It holds one alarm, for the first row of the timer index."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from thespian.actors import ActorAddress, ActorExitRequest

from ...storage import StorageCorrupt, keys
from ..engine import Engine
from ..errors import NotFound
from ..ledger.paging import page
from ..system.base import KernelActor
from ..system.effects import Effect, EffectEnded
from ..tasks.waits import wake_if_due


@dataclass(slots=True)
class Deadline:
    """A task sleeps until this time. With no task, the harness has resumed, and all that is due may wake."""

    when: float
    task_id: str | None = None


class _Alarm:
    pass


class Timers(KernelActor):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._next = math.inf
        self._cancel_alarm: Callable[[], None] = lambda: None
        self._sweep: Effect | None = None
        self._only: set[str] | None = set()
        """Until the harness resumes: the tasks that fell asleep since it opened."""

    def receiveMessage(self, message: object, sender: ActorAddress) -> None:
        match message:
            case Deadline(when, task_id):
                if task_id is None:
                    self._only = None
                elif self._only is not None:
                    self._only.add(task_id)
                if when < self._next:
                    self._next = when
                    self._set_alarm()
            case _Alarm() if self._sweep is None:
                self._next = math.inf
                self._sweep = Effect(self, self._wake_due)
            case EffectEnded(error=None):
                self._sweep = None
                self._next = min(self._next, message.result)
                self._set_alarm()
            case EffectEnded(error=BaseException() as error) if self._engine.ledger.error is None:
                self._engine.ledger.poison(error)
            case ActorExitRequest():
                self._cancel_alarm()
                if self._sweep is not None:
                    self._sweep.cancel()

    def _set_alarm(self) -> None:
        self._cancel_alarm()
        if self._sweep is None and self._next < math.inf:
            ring = partial(self.send, self.myAddress, _Alarm())
            self._cancel_alarm = self._engine.ledger.clock.call_at(self._next, ring)

    async def _wake_due(self) -> float:
        """Returns the next deadline."""
        if self._only is not None:
            return min(await asyncio.gather(*map(self._wake, self._only)), default=math.inf)
        ledger, last, upcoming = self._engine.ledger, None, math.inf
        while rows := await page(ledger, keys.TIMERS, last):
            end_of_due = keys.end_of(keys.timer(ledger.clock.now()))
            # The index is only as fine as a millisecond, so the first task beyond those due is asked for its deadline.
            asked = [key for key, _ in rows[: 1 + sum(key < end_of_due for key, _ in rows)]]
            deadlines = await asyncio.gather(*(self._wake(keys.last_part(key)) for key in asked))
            upcoming = min(upcoming, *deadlines)
            # If that one has woken or moved on since the scan, it says nothing of those behind it.
            if asked[-1] >= end_of_due and deadlines[-1] < math.inf and asked[-1].startswith(keys.timer(deadlines[-1])):
                break
            last = asked[-1]
        return upcoming

    async def _wake(self, task_id: str) -> float:
        """Returns the task's deadline if that is still to come."""
        change = partial(wake_if_due, self._engine.tree, task_id=task_id)
        try:
            return await self._engine.ledger.commit(change, needs=[keys.task(task_id)], insistent=True) or math.inf
        except StorageCorrupt as error:
            self._engine.give_up(task_id, error)
            return math.inf
        except NotFound:  # It was deleted since it was listed.
            return math.inf
