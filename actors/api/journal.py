"""The journal of a phase or a handler: what its function has done, so that a rerun gets the same results back.

Each call has a line (`lines.py`), and calls that run side by side return in a stored order (`turns.py`). The journal
also knows when the function does nothing but wait, which is when its task can park.
"""

from __future__ import annotations

import asyncio
import math
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Final, NamedTuple, TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ...storage import Json, LimitExceeded, RepertoryError, keys
from ..engine import Attempt, Blocked
from ..errors import Superseded
from ..ledger.draft import Draft
from .branches import Branch, Survey, expire, joiner_of, survey
from .lines import JournalLine, Lines
from .turns import Place, Turns

MAX_JOURNAL_LINES: Final = 25_000
_STALLED_REPLAY_SECONDS: Final = 5.0
"""How long a rerun waits for a branch that is busy outside the journal, and that has stored lines to claim."""
_BRIEF_WAIT_SECONDS: Final = 1.0

Result = TypeVar("Result")
Change: TypeAlias = Callable[[Draft], Mapping[str, Json] | None]
"""Gives a line's new data, or None to leave it as it is."""


class Wanted(NamedTuple):
    """What would end one wait."""

    until: float | None = None
    signal: str | None = None
    work: str | None = None
    """The id of a task or a submission."""


class OpenCall(Struct, eq=False):
    line: JournalLine
    branch: Branch
    beside_others: bool
    undo: Callable[[Draft, Json], None] | None
    """For an outcome that is stored, and that the function then does not take."""
    handles_error: bool
    """It was made in an `except` block."""
    place: Place | None = None
    writing: asyncio.Future[Any] | None = None


class Journal:
    body: Branch
    """Runs the function."""

    def __init__(self, attempt: Attempt, rows: Sequence[Json], *, may_park: bool) -> None:
        self.attempt = attempt
        self.may_park = may_park
        self.lines = Lines(rows)
        self.calls = 0
        self.has_waited = False
        """Then running the phase again from the same checkpoint is no spin."""
        self.failures: list[tuple[BaseException, JournalLine]] = []
        """What its calls have raised."""
        self.failed_asks: list[tuple[BaseException, str]] = []
        """The same for asks of actors, each with the task that it waited for."""
        self._loop = attempt.engine.ledger.loop
        self._turns = Turns(self._loop, self.lines, self._note_change)
        self._branches: dict[Branch, None] = {}
        """The tasks that have made calls, besides the body. Their order makes a simulation repeatable."""
        self._open: dict[Branch, OpenCall] = {}
        self._idle: dict[asyncio.Future[None], Wanted] = {}
        self._held: dict[asyncio.Future[None], tuple[Branch, str | None]] = {}
        """Calls that wait for the rest of the replay: for other lines of a name, or to be cancelled again."""
        self._given_up: list[tuple[OpenCall, Sequence[int]]] = []
        """Calls that were cancelled, and their turns, until `_storing` has taken them."""
        self._storing: asyncio.Task[None] | None = None
        self._changed: asyncio.Future[None] = self._loop.create_future()
        self._parked: asyncio.Event | None = None
        self._blocked: Blocked | None = None
        self._closed = False

    # For the function's calls.

    async def call(
        self,
        name: str,
        arguments: str,
        work: Callable[[OpenCall], Awaitable[object]],
        *,
        whatever_arguments: bool = False,
        undo: Callable[[Draft, Json], None] | None = None,
        reread: Callable[[JournalLine], Awaitable[None]] | None = None,
    ) -> JournalLine:
        """Has `work` write the call's outcome, unless that is stored. Returns its line when its turn has come.

        If it is stored, `reread` fetches what goes with it. Any wait after the turn would change the order of returns.
        """
        self._require_open()
        branch = asyncio.current_task()
        assert branch is not None
        if branch is not self.body:
            self._branches[branch] = None
        line = self.lines.claim(name, arguments) or await self._claim_later(branch, name, arguments, whatever_arguments)
        if self._held and not self.lines.awaits(name):
            self._release(name)
        line.claimed_at = self.calls = self.calls + 1
        beside_others = branch is not self.body or bool(self._open)
        call = self._open[branch] = OpenCall(line, branch, beside_others, undo, sys.exception() is not None)
        try:
            await self._see_through(call, work, reread)
        except asyncio.CancelledError as cancelled:
            self.failures.append((cancelled, line))
            if not self._closed:
                self._give_up(call)
            raise
        finally:
            line.ended_at = self.calls
            del self._open[branch]
            if call.place is not None:
                call.place.granted.cancel()
            self._note_change()
        return line

    def is_ordered(self, call: OpenCall) -> bool:
        """Whether it may be part of a race. Then its end is stored, even if that could be read again."""
        return call.beside_others or self.calls > call.line.claimed_at

    async def write(self, call: OpenCall, change: Change, *, only_sends: bool = False, **options: Any) -> None:
        """Commits a change, and with it the line's new data, if the change gives any."""
        self._require_open()
        call.place = place = self._turns.reserve() if self.is_ordered(call) else None
        followed: asyncio.Future[None] = self._loop.create_future()
        try:
            call.writing = self.attempt.commit(partial(self._record, call, change, place, only_sends), **options)
            call.writing.add_done_callback(partial(_follow, call.line, followed))
            await followed
        finally:
            if place is not None and not call.line.has_outcome:
                place.granted.cancel()
                call.place = None

    def _record(
        self, call: OpenCall, change: Change, place: Place | None, only_sends: bool, tx: Draft
    ) -> JournalLine | None:
        """It writes a copy of the line, since a change may run twice or be rejected."""
        if (data := change(tx)) is None:
            return None
        written = replace(call.line, data=data, cancelled=False)
        written.turn = place.turn if place is not None and written.has_outcome else ()
        if "value" in data and ((task := tx.task(self.attempt.task.id)).crashes or task.failures):
            task = tx.edit_task(task.id)
            task.crashes = 0
            # Neither is a success, or a retry that asks again or logs its failure would earn itself the next.
            task.failures = task.failures if only_sends or call.handles_error else 0
        return self.put(tx, written)

    def put(self, tx: Draft, line: JournalLine) -> JournalLine:
        task_id = self.attempt.task.id
        if line.number is None:
            task = tx.edit_task(task_id)
            if task.journal >= MAX_JOURNAL_LINES:
                raise LimitExceeded(
                    f"This function has taken {MAX_JOURNAL_LINES:,} steps, which is the limit. In a long loop, return "
                    "Goto or Sleep with a state now and then: that starts a fresh journal."
                )
            line.number, task.journal = task.journal, task.journal + 1
        tx.put(keys.memo(task_id, "step", str(line.number)), line.to_row())
        return line

    async def wait(self, look: Callable[[], Awaitable[Result | None]], wanted: Wanted, topics: Sequence[str]) -> Result:
        """Asks `look` again at each of the topics, and at the time that is wanted, until it has an answer."""
        ledger = self.attempt.engine.ledger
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
                self._idle[announced] = wanted
                self._note_change()
                await announced
            finally:
                self._idle.pop(announced, None)
                ledger.feed.unwatch(topics, announced)
                if cancel_alarm is not None:
                    cancel_alarm()

    async def block(self, reason: str) -> Any:
        """Never returns. The task is blocked, in a way that the function cannot catch."""
        self._blocked = Blocked(reason)
        _resolve(self._changed)
        await self._loop.create_future()

    # For the kind of task that runs the function.

    def note_end(self) -> None:
        _resolve(self._changed)

    async def settle(self) -> Mapping[str, Json] | None:
        """Waits until the function has ended, or does nothing but wait. Then returns the sleep to park with."""
        stalled_since, at_rest = self._loop.time(), False
        while not self.body.done():
            if self._blocked is not None:
                raise self._blocked
            self._changed = self._loop.create_future()
            is_stuck = self._is_stuck
            if not (is_stuck or self._only_waits):
                await self._changed
                stalled_since, at_rest = self._loop.time(), False
                continue
            found, patience = self._survey(), stalled_since + _STALLED_REPLAY_SECONDS - self._loop.time()
            # A branch that has just ended tells whoever joins it only in the loop's next turn, so look twice.
            seemed_at_rest, at_rest = at_rest, found.busy is None
            if (found.busy is not None and found.busy.done()) or (at_rest and not seemed_at_rest):
                await asyncio.sleep(0)
                continue
            at_rest = False
            if is_stuck and (found.busy is None or patience <= 0):
                self._free_replay(for_good=found.busy is not None)
                await asyncio.sleep(0)
            elif found.busy is None and not found.timers and self.may_park:
                self._parked = asyncio.Event()
                return _one_sleep(list(self._idle.values()))
            else:
                await self._await_news(found, patience if is_stuck else None)
                stalled_since = self._loop.time() if self._changed.done() else stalled_since
        return None

    def resume(self, attempt: Attempt) -> None:
        """Its task was woken while the function was still in memory."""
        self.attempt.continue_as(attempt)
        parked, self._parked = self._parked, None
        if parked is not None:
            parked.set()
        now = attempt.engine.ledger.clock.now()
        for waiter, wanted in self._idle.items():
            if (wanted.until or math.inf) <= now:
                _resolve(waiter)

    async def wind_up(self) -> None:
        """The function has ended. Cancels the branches that it left behind, and waits until its lines are stored."""
        self._closed = True
        for call in self._open.values():
            self._give_up(call)
        for branch in self._branches:
            branch.cancel()
        if self._storing is not None:
            await asyncio.wait([self._storing])

    def close(self) -> list[Branch]:
        """No more of the function runs. Returns the tasks that have yet to end."""
        self._closed = self.attempt.ended = True
        self.attempt.revoked = not self.body.done()
        left = [each for each in (self.body, *self._branches) if not each.done()]
        for each in left:
            if not each.cancelling():  # Cancelling one above it may have reached it.
                each.cancel()
        return left

    async def _await_news(self, found: Survey, patience: float | None) -> None:
        """If it only waits for others and cannot park, the store soon says so. A crash is then not held against it."""
        events = {self._changed, found.busy or self._changed, *self._branches}
        news = partial(asyncio.wait, events, return_when=asyncio.FIRST_COMPLETED)
        if patience is not None or found.busy is not None or any(each.until for each in self._idle.values()):
            await news(timeout=patience)
        elif not (await news(timeout=_BRIEF_WAIT_SECONDS))[0]:
            with suppress(Superseded):  # Its cancellation is on the way.
                async with self.attempt.waiting_inline(lambda tx: None):
                    await news()

    async def _claim_later(self, branch: Branch, name: str, arguments: str, whatever_arguments: bool) -> JournalLine:
        """Lines of its name are left with other arguments. It waits, since another branch may yet claim them."""
        await self._hold(branch, name)
        line = self.lines.claim(name, arguments) or self.lines.adopt(name, only_loose=not whatever_arguments)
        return line or await self.block(
            f"It ran {name} before with other arguments, so running it now might repeat its effect. Make the "
            "arguments the same in each rerun, by computing what varies in a step. If the call is a new one, "
            "give it a key or a request id."
        )

    async def _see_through(
        self,
        call: OpenCall,
        work: Callable[[OpenCall], Awaitable[object]],
        reread: Callable[[JournalLine], Awaitable[None]] | None,
    ) -> None:
        line = call.line
        call.place = self._turns.place_at(line.turn) if line.turn else None
        if reread is not None and line.has_outcome:
            await reread(line)
        if call.place is not None:
            await self._turns.take(call.place, None if line.cancelled else self._group_of(call))
        if line.cancelled:
            await self._await_cancellation(call)
        if line.has_outcome:
            return
        if self._turns.replaying:
            await self._turns.caught_up()
        if self._parked is not None:
            await self._parked.wait()
        if call.beside_others:  # Those that the function has just cancelled hear of it only now.
            await asyncio.sleep(0)
        if self._storing is not None:  # This call may follow from a cancellation, which is to be stored first.
            await asyncio.wait([self._storing])
        call.place = None
        await work(call)
        if call.place is not None:
            await self._turns.take(call.place, self._group_of(call))

    def _group_of(self, call: OpenCall) -> object:
        return None if call.line.has_failed else joiner_of(call.branch)

    async def _await_cancellation(self, call: OpenCall) -> None:
        """By now it was cancelled before. If a timeout did that, it is not sat out again."""
        self._loop.call_soon(lambda: expire(self._survey().timers.get(call.branch, ())))
        await self._hold(call.branch, None)
        data = call.line.data  # The code has changed, and wants the outcome after all.
        await self.write(call, lambda tx: data)
        if call.place is not None:
            await self._turns.take(call.place)

    def _give_up(self, call: OpenCall) -> None:
        """Has it stored as cancelled, so that a rerun neither does it nor gets its outcome."""
        if not call.line.cancelled:
            self._given_up.append((call, self._turns.now()))
            self._storing = self._storing or self._loop.create_task(self._store_given_up())

    async def _store_given_up(self) -> None:
        def record(calls: Sequence[tuple[OpenCall, Sequence[int]]], tx: Draft) -> list[JournalLine]:
            lines = [replace(call.line, cancelled=True, turn=turn) for call, turn in calls]
            for (call, _), line in reversed([*zip(calls, lines, strict=True)]):
                line.spare |= line.number is None
                if call.undo is not None and "value" in line.data:
                    call.undo(tx, line.data["value"])
                    line.data = {}
            return [self.put(tx, each) for each in lines]

        with suppress(RepertoryError):  # The attempt is over, or its next write fails as well.
            while self._given_up:
                calls, self._given_up = self._given_up, []
                await asyncio.gather(*(call.writing for call, _ in calls if call.writing), return_exceptions=True)
                for (call, _), line in zip(calls, await self.attempt.commit(partial(record, calls)), strict=True):
                    call.line.follow(line)
        self._storing = None
        self._note_change()

    async def _hold(self, branch: Branch, name: str | None) -> None:
        self._held[waiter := self._loop.create_future()] = branch, name
        self._note_change()
        try:
            await waiter
        finally:
            del self._held[waiter]

    def _release(self, name: str | None, most: int | None = None) -> bool:
        waiters = [each for each, (_, held) in self._held.items() if held == name and not each.done()][:most]
        for waiter in waiters:
            waiter.set_result(None)
        return bool(waiters)

    @property
    def _is_stuck(self) -> bool:
        """The replay waits for a line that no call has claimed."""
        if self._turns.is_moving or not (self._held or self._turns.missing):
            return False
        waiting = len(self._idle) + sum(name is None for _, name in self._held.values())
        return self._turns.missing is not None or waiting == len(self._open)

    @property
    def _only_waits(self) -> bool:
        return 0 < len(self._idle) == len(self._open) and not (self._held or self._storing or self._turns.is_moving)

    def _free_replay(self, *, for_good: bool) -> None:
        if (missing := self._turns.missing) is not None:
            if missing.spare or not self._release(missing.name, most=1):
                self._turns.go_on(for_good=for_good)
        elif not self._release(None):
            self._release(next(iter(self._held.values()))[1], most=1)

    def _survey(self) -> Survey:
        self._branches = {each: None for each in self._branches if not each.done()}
        return survey(self.body, self._branches, {*self._open, *(branch for branch, _ in self._held.values())})

    def _note_change(self) -> None:
        if self._idle or self._held or self._turns.replaying:
            _resolve(self._changed)

    def _require_open(self) -> None:
        if self._closed:
            raise asyncio.CancelledError


def _follow(line: JournalLine, followed: asyncio.Future[None], done: asyncio.Future[JournalLine | None]) -> None:
    """The line follows the store, also if its call was cancelled meanwhile."""
    if done.cancelled():
        followed.cancel()
    elif (error := done.exception()) is None:
        line.follow(done.result() or line)
        _resolve(followed)
    elif not followed.done():
        followed.set_exception(error)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _one_sleep(waits: Sequence[Wanted]) -> Mapping[str, Json]:
    sleep = {
        "until": min((each.until for each in waits if each.until is not None), default=None),
        "signals": sorted({each.signal for each in waits if each.signal}),
        "awaits": sorted({each.work for each in waits if each.work}),
        "timed": sorted({each.work for each in waits if each.work and each.until is not None}),
    }
    return {name: value for name, value in sleep.items() if value}


current_journal: ContextVar[Journal | None] = ContextVar("repertory_journal", default=None)
"""None inside a step, whose own calls are not journalled."""
