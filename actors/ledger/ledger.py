"""The Ledger as others see it: they commit through its actor, read what is committed, and wait for more."""

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from thespian.actors import ActorAddress, ActorSystem

from ...storage import Reader, RepertoryError, Row, Storage, StorageCorrupt, keys
from ...storage.forks import FORK_REMEDY, ProcessBound
from ...storage.records import decode
from ...storage.values import EMPTY
from ..errors import HarnessClosed, HarnessPoisoned, InvalidInput, describe
from ..system.clock import Clock
from .cache import Cache
from .draft import Draft
from .feed import Feed
from .messages import Commit
from .view import Miss, View

Result = TypeVar("Result")


class Ledger(ProcessBound):
    """Holds what is committed. Only its `LedgerActor` changes that."""

    system: ActorSystem
    address: ActorAddress

    def __init__(
        self,
        storage: Storage,
        clock: Clock,
        partition: int | None,
        cache_bytes: int,
        on_poison: Callable[[], None],
        on_damage: Callable[[StorageCorrupt], None],
    ) -> None:
        self.storage = storage
        self.reader: Reader = storage
        """The store, or the one snapshot of it that is being read."""
        self.clock = clock
        self.partition = partition
        self.cache: Cache[Any] = Cache(cache_bytes)
        self.feed = Feed()
        self.loop = asyncio.get_running_loop()
        self.seq = 0
        self.numbers = itertools.count(1)
        self._first_number = 1
        self.error: RepertoryError | None = None
        """Why the Ledger takes no more commits."""
        self._on_poison = on_poison
        self._on_damage = on_damage
        self._damaged: set[str | None] = set()

    async def load(self, reader: Reader) -> None:
        self.reader = reader
        try:
            (body,) = await reader.get([keys.CLOCK])
            counters = decode(keys.CLOCK, body) if body else {"seq": 0, "next": 1}
        except StorageCorrupt as error:
            if error.key != keys.CLOCK:
                raise
            self.report_damage(error)
            # The counters need only rise, and neither can have counted faster than the microseconds.
            counters = dict.fromkeys(("seq", "next"), time.time_ns() // 1000)
        self.seq, self.numbers = counters["seq"], itertools.count(counters["next"])
        self._first_number = counters["next"]
        self._committed = Draft(View(reader, self.cache, self.report_damage), 0, 0, self.partition, self.numbers)
        self._committed.writes = EMPTY  # All reads share it.

    def predates_opening(self, any_id: str) -> bool:
        return keys.from_ordinal(keys.number_of(any_id)) < self._first_number

    def committed(self) -> Draft:
        """For reading only. What is not in memory raises `Miss`."""
        self._committed.seq, self._committed.now = self.seq, self.clock.now()
        return self._committed

    def commit(
        self,
        change: Callable[[Draft], Result],
        *,
        needs: Sequence[str] = (),
        insistent: bool = False,
        new_work: bool = False,
        conversation: str | None = None,
    ) -> "asyncio.Future[Result]":
        """Admits a change. It settles even if the future is cancelled. `Commit` describes the options."""
        self.check()
        future: asyncio.Future[Result] = self.loop.create_future()
        self.system.tell(self.address, Commit(change, future, needs, insistent, new_work, conversation))
        return future

    async def read(self, query: Callable[[Draft], Result], needs: Sequence[str] = ()) -> Result:
        """Runs a change that writes nothing, and skips the Ledger if all that it reads is in memory."""
        self.check()
        try:
            return query(self.committed())
        except Miss:
            pass
        return await self.commit(query, needs=needs)

    async def until(self, topics: Sequence[str], query: Callable[[Draft], Result | None]) -> Result:
        """Asks `query` again at each of the topics, until it has an answer."""
        while True:
            # Watching begins before the look, so nothing can slip between the two.
            announced: asyncio.Future[None] = self.loop.create_future()
            self.feed.watch(topics, announced)
            try:
                if (answer := await self.read(query)) is not None:
                    return answer
                await announced
            finally:
                self.feed.unwatch(topics, announced)

    async def scan(self, start: str, stop: str, limit: int, *, reverse: bool = False) -> Sequence[Row]:
        """Committed rows straight from storage, for reads too long to hold the Ledger."""
        self.check()
        try:
            return await self.reader.scan(start, stop, limit, reverse=reverse)
        except StorageCorrupt:
            raise
        except Exception as error:
            if self.error is None:  # Otherwise the store was closed under the read.
                self.poison(error)
            raise self.failure() from error

    def report_damage(self, error: StorageCorrupt) -> None:
        """A read went on without this row, so no caller hears of it. Each row is reported once."""
        if error.key not in self._damaged:
            self._damaged.add(error.key)
            self._on_damage(error)

    def check(self) -> None:
        if self.error is not None:
            raise self.failure()
        self.require_own_loop()

    def require_own_loop(self) -> None:
        if asyncio.get_running_loop() is not self.loop:
            raise InvalidInput(
                "A harness is used only on the event loop that opened it. In a plain tool or hook, write "
                "ctx.blocking(call). From a thread of your own, use asyncio.run_coroutine_threadsafe(call, that_loop)."
            )

    def failure(self) -> RepertoryError:
        """The error anew, since one instance raised in many places would collect all their tracebacks."""
        assert self.error is not None
        error = type(self.error)(*self.error.args)
        error.__cause__ = self.error.__cause__
        return error

    @property
    def poisoned(self) -> bool:
        return isinstance(self.error, HarnessPoisoned)

    def poison(self, cause: BaseException) -> None:
        if not (self.poisoned or self.inherited):
            error = HarnessPoisoned(
                f"The harness stopped, since memory and the store may now differ ({describe(cause)}). "
                "Remove the cause, and open the harness again to go on from what the store holds."
            )
            error.__cause__ = cause
            self.end(error)
            self._on_poison()

    def leave_to_parent(self) -> None:
        super().leave_to_parent()
        # The two loops share one epoll. Closing this one would take out the socket by which threads wake the parent's.
        self.loop.close = lambda: None  # type: ignore[method-assign]
        self.error = HarnessClosed(
            f"This harness was open when the process forked, and it stays with the parent. {FORK_REMEDY}"
        )

    def end(self, error: RepertoryError) -> None:
        """Refuses all further calls, and fails every waiter."""
        self.error = error
        self.feed.announce_all()
