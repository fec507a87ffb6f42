"""The journal of a phase or a handler: what its function has done, so that a rerun gets the same results back.

A line is matched by its name, its arguments and its occurrence, and not by its position. So parallel branches may
end in another order, and a deploy may add steps. The journal also knows when the function does nothing but wait,
which is when its task can park.
"""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final, NamedTuple, TypeVar

from ...storage import Json, LimitExceeded, keys
from ..engine import Attempt, Blocked
from ..ledger.draft import Draft
from .branches import first_busy

MAX_JOURNAL_LINES: Final = 25_000
_STALLED_REPLAY_SECONDS: Final = 5.0

Result = TypeVar("Result")


@dataclass(slots=True, eq=False)
class JournalLine:
    name: str
    arguments: str
    data: Mapping[str, Json] = field(default_factory=dict)
    """Any of its `value`, its `error`, its `failures` so far, and the time `until` which it waits."""
    number: int | None = None
    occurrence: int = 0


class Wanted(NamedTuple):
    """What would end one wait."""

    until: float | None = None
    signal: str | None = None
    work: str | None = None
    """The id of a task or a submission."""


class Journal:
    body: "asyncio.Task[Any]"
    """Runs the function."""

    def __init__(self, attempt: Attempt, rows: Sequence[Json], *, may_park: bool) -> None:
        self.attempt = attempt
        self.may_park = may_park
        self.length = len(rows)
        """Its lines and its waits so far, which is what a replay would have to go through."""
        self.steps_in_flight = 0
        self.has_waited = False
        """Then running the phase again from the same checkpoint is no spin."""
        self._loop = attempt.engine.ledger.loop
        self._lines = [
            JournalLine(row["name"], row["arguments"], row["data"], number) for number, row in enumerate(rows)
        ]
        self._unclaimed: dict[str, dict[str, deque[JournalLine]]] = {}
        for line in self._lines:
            self._unclaimed.setdefault(line.name, {}).setdefault(line.arguments, deque()).append(line)
        self._occurrences: Counter[tuple[str, str]] = Counter()
        self._failed: list[tuple[BaseException, JournalLine]] = []
        self._idle: dict[asyncio.Future[None], Wanted | str] = {}
        """What branches wait on: with what they want, or with the name of a line that is held back."""
        self._changed: asyncio.Future[None] = self._loop.create_future()
        self._parked: asyncio.Event | None = None
        self._blocked: Blocked | None = None
        self._closed = False

    # For the function's calls.

    async def claim(self, name: str, arguments: str, *, whatever_arguments: bool = False) -> JournalLine:
        """The stored line of this call, or a new one.

        If lines of its name are left with other arguments, it is held back, since another branch may yet claim them.
        """
        self._require_open()
        others = self._unclaimed.get(name, {})
        if others and arguments not in others:
            await self._idle_on(self._loop.create_future(), name)
        if others and arguments not in others:
            if not whatever_arguments:
                await self.block(
                    f"It ran {name} before with other arguments, so running it now might repeat its effect. Make the "
                    "arguments the same in each rerun, by computing what varies in a step. If the call is a new one, "
                    "give it a key or a request id."
                )
            arguments = next(iter(others))
        if others:
            line = others[arguments].popleft()
            if not others[arguments]:
                del others[arguments]
            if not others:
                self._release(name)
        else:
            self._lines.append(line := JournalLine(name, arguments))
            self.length += 1
        self._occurrences[name, arguments] += 1
        line.occurrence = self._occurrences[name, arguments]
        return line

    async def write(
        self,
        line: JournalLine,
        change: Callable[[Draft], Mapping[str, Json] | None],
        *,
        only_sends: bool = False,
        **options: Any,
    ) -> None:
        """Commits a change, and with it the line's new data, if the change gives any."""

        def record(tx: Draft) -> tuple[Mapping[str, Json], int | None]:
            if (data := change(tx)) is None:
                return line.data, line.number
            task = tx.edit_task(self.attempt.task.id)
            number = task.journal if line.number is None else line.number
            if number >= MAX_JOURNAL_LINES:
                raise LimitExceeded(
                    f"This function has taken {MAX_JOURNAL_LINES:,} steps, which is the limit. In a long loop, return "
                    "Goto or Sleep with a state now and then: that starts a fresh journal."
                )
            task.journal = max(task.journal, number + 1)
            if "value" in data:
                task.crashes = 0
                # Sending is no success, or a retry that asks again would earn itself the next.
                task.failures = task.failures if only_sends else 0
            tx.put(
                keys.memo(task.id, "step", str(number)), {"name": line.name, "arguments": line.arguments, "data": data}
            )
            return data, number

        self._require_open()
        line.data, line.number = await self.attempt.commit(record, **options)

    async def wait(self, look: Callable[[], Awaitable[Result | None]], wanted: Wanted, topics: Sequence[str]) -> Result:
        """Asks `look` again at each of the topics, and at the time that is wanted, until it has an answer."""
        ledger = self.attempt.engine.ledger
        self.length += 1
        self.has_waited |= wanted.work is None
        while True:
            self._require_open()
            if self._parked is not None:
                await self._parked.wait()
            announced: asyncio.Future[None] = self._loop.create_future()
            ledger.feed.watch(topics, announced)
            cancel_alarm = None
            try:
                if (answer := await look()) is not None:
                    return answer
                if wanted.until is not None:
                    cancel_alarm = ledger.clock.call_at(wanted.until, partial(_resolve, announced))
                await self._idle_on(announced, wanted)
            finally:
                ledger.feed.unwatch(topics, announced)
                if cancel_alarm is not None:
                    cancel_alarm()

    async def block(self, reason: str) -> Any:
        """Never returns. The task is blocked, in a way that the function cannot catch."""
        self._blocked = Blocked(reason)
        self.note_change()
        await self._loop.create_future()

    def blame(self, error: BaseException, line: JournalLine) -> None:
        """If this error ends the function, a retry does the line again."""
        self._failed.append((error, line))

    def line_with(self, value: Json) -> JournalLine | None:
        return next((each for each in reversed(self._lines) if each.data.get("value") == value), None)

    def note_change(self) -> None:
        if self._idle or self._blocked:
            _resolve(self._changed)

    # For the kind of task that runs the function.

    def note_end(self) -> None:
        _resolve(self._changed)

    async def settle(self) -> Mapping[str, Json] | None:
        """Waits until the function has ended, or does nothing but wait. Then returns the sleep to park with."""
        while not self.body.done():
            if self._blocked is not None:
                raise self._blocked
            self._changed = self._loop.create_future()
            if not self._idle:
                await self._changed
                continue
            held = next((each for each in self._idle.values() if isinstance(each, str)), None)
            busy = self._changed if self.steps_in_flight else first_busy(self.body, self._idle)
            if busy is None and held is None and self.may_park:
                self._parked = asyncio.Event()
                return _sleep_for([each for each in self._idle.values() if isinstance(each, Wanted)])
            if busy is not None and busy.done():
                await asyncio.sleep(0)
                continue
            patience = None if held is None or self.steps_in_flight else 0 if busy is None else _STALLED_REPLAY_SECONDS
            events = {self.body, self._changed, busy or self._changed}
            if not (await asyncio.wait(events, timeout=patience, return_when=asyncio.FIRST_COMPLETED))[0] and held:
                self._release(held, most=1)
        return None

    def resume(self, attempt: Attempt) -> None:
        """Its task was woken while the function was still in memory."""
        self.attempt.continue_as(attempt)
        parked, self._parked = self._parked, None
        if parked is not None:
            parked.set()
        now = attempt.engine.ledger.clock.now()
        for waiter, wanted in self._idle.items():
            if isinstance(wanted, Wanted) and (wanted.until or math.inf) <= now:
                _resolve(waiter)

    async def forget_failures(self, error: BaseException) -> None:
        """The function ended with this error. The steps that caused it are to be done again by a retry."""
        causes = [error]
        for each in causes:
            behind = (each.__cause__, each.__context__, *getattr(each, "exceptions", ()))
            causes += [one for one in behind if one is not None and one not in causes]
        if lines := [line for failure, line in self._failed if failure in causes]:
            await asyncio.gather(*(self.write(line, lambda tx: {}) for line in lines))

    def close(self) -> None:
        """No more of the function runs. Branches that it left behind end at their next call."""
        self._closed = self.attempt.ended = True
        self.attempt.revoked = self.body.cancel()
        for waiter in self._idle:
            waiter.cancel()

    async def _idle_on(self, waiter: "asyncio.Future[None]", wanted: Wanted | str) -> None:
        self._idle[waiter] = wanted
        self.note_change()
        try:
            await waiter
        finally:
            del self._idle[waiter]

    def _release(self, name: str, most: int | None = None) -> None:
        for waiter in [each for each, held in self._idle.items() if held == name and not each.done()][:most]:
            waiter.set_result(None)

    def _require_open(self) -> None:
        if self._closed:
            raise asyncio.CancelledError


def _resolve(waiter: "asyncio.Future[None]") -> None:
    if not waiter.done():
        waiter.set_result(None)


def _sleep_for(waits: Sequence[Wanted]) -> Mapping[str, Json]:
    sleep = {
        "until": min((each.until for each in waits if each.until is not None), default=None),
        "signals": sorted({each.signal for each in waits if each.signal}),
        "awaits": sorted({each.work for each in waits if each.work}),
        "timed": sorted({each.work for each in waits if each.work and each.until is not None}),
    }
    return {name: value for name, value in sleep.items() if value}


current_journal: ContextVar[Journal | None] = ContextVar("repertory_journal", default=None)
"""None inside a step, whose own calls are not journalled."""
