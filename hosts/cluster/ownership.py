"""A member's lease, and the partitions that it opens and closes to keep to its share."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Final

from ...actors import Harness, HarnessPoisoned, RepertoryError, StorageLocked
from ...actors.hosting import Partitions, Placement, divided, partition_harness, poison, running_calls
from ...storage import StorageError
from ...storage.postgres.roster import Peer, Roster, Survey
from ...storage.postgres.store import PostgresStorage
from ..reopening import Backoff
from .shares import shares, to_take

log = logging.getLogger("repertory")

TICK: Final = 0.2
"""Seconds between renewals of the lease, each with a look at the others."""

_LONGEST_REJOIN_DELAY: Final = 2.0
_WAIT_FOR_NO_TOOLS: Final = 30.0
_NOBODY: Final = Survey({}, {})


@dataclass
class _Partition:
    storage: PostgresStorage
    harness: Harness[Any]
    holding_task: asyncio.Task[None] | None = None
    """From the attempt to open it until it has closed."""
    leaving: asyncio.Event = field(default_factory=asyncio.Event)
    backoff: Backoff = field(default_factory=Backoff)
    not_before: float = 0
    calls: frozenset[str] = frozenset()
    """The tool calls that ran at the last look."""

    @property
    def taken(self) -> bool:
        return self.holding_task is not None and not self.holding_task.done()

    def abandon(self, cause: Exception) -> None:
        """Stops its work at once, since another member may be doing it."""
        self.leaving.set()
        self.storage.cut()
        poison(self.harness, cause)


class Ownership:
    def __init__(
        self, harness: Harness[Any], store: PostgresStorage, count: int, lease: float, others: Partitions
    ) -> None:
        self.roster = Roster(store, count, lease)
        self.survey = _NOBODY
        self.placement = Placement(count, {})
        self.draining = False
        self._lease = lease
        self._app = harness
        stores = [store.sibling(number, holder=self.roster.name, timeout=store.timeout) for number in range(count)]
        self._partitions = [
            _Partition(each, partition_harness(harness, each, each.partition, others)) for each in stores
        ]
        self._lease_ends = 0.0
        self._within_share = 0.0
        self._unfit_until = 0.0
        self._news = asyncio.Event()

    @property
    def harnesses(self) -> list[Harness[Any]]:
        return [each.harness for each in self._partitions]

    @property
    def has_lease(self) -> bool:
        return time.monotonic() < self._lease_ends

    def local(self, partition: int) -> Harness[Any] | None:
        """Without the lease, what it has in memory may be out of date."""
        harness = self._partitions[partition].harness
        return harness if harness.is_open and self.has_lease else None

    def remote(self, partition: int) -> Peer | None:
        holder = self.survey.holders.get(partition, "")
        return None if holder == self.roster.name else self.survey.members.get(holder)

    async def news(self) -> None:
        """Waits until a partition has moved, or a member has come or gone."""
        await self._news.wait()

    @asynccontextmanager
    async def running(self, url: str) -> AsyncIterator[None]:
        """A failure of the first joining is raised. At the end, the partitions are handed over."""
        self.draining, self._news = False, asyncio.Event()
        joined: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        async with divided(self._app):
            staying = asyncio.create_task(self._stay(url, joined))
            sharing = asyncio.create_task(self._keep_to_share())
            try:
                await asyncio.wait([joined, staying], return_when=asyncio.FIRST_COMPLETED)
                if staying.done():
                    staying.result()
                yield
            finally:
                self.draining = True
                for each in self._partitions:
                    each.leaving.set()
                await self._all_closed()
                staying.cancel()
                sharing.cancel()
                await asyncio.wait([staying, sharing])

    async def _stay(self, url: str, joined: "asyncio.Future[None]") -> None:
        backoff = Backoff(_LONGEST_REJOIN_DELAY)
        while True:
            try:
                async with self.roster.joined(url):
                    self.placement = Placement(len(self._partitions), await self.roster.pinned_actors())
                    while True:
                        await self._tick()
                        if not joined.done():
                            joined.set_result(None)
                        await asyncio.sleep(TICK)
            except Exception as error:
                if not joined.done():
                    raise
                unexpected = not isinstance(error, RepertoryError)
                log.error("This member is out of the cluster: %s", error, exc_info=unexpected)
                for each in self._partitions:
                    each.abandon(error)
                if self.draining:
                    return
            finally:
                self._lease_ends = 0
                self._learn(_NOBODY)
            await asyncio.sleep(backoff.failed())

    async def _tick(self) -> None:
        began, me = time.monotonic(), self.roster.name
        were_open = [each for each in self._partitions if each.harness.is_open]
        await self.roster.renew(draining=self.draining or began < self._unfit_until)
        self._lease_ends = began + self._lease
        self._learn(survey := await self.roster.survey())
        for each in were_open:  # An idle partition would not notice by itself.
            if survey.holders.get(each.storage.partition) != me and each.harness.is_open:
                each.abandon(StorageError(f"The lock of {each.storage.name} was lost."))
        for number, holder in survey.holders.items():
            if holder == me and not self._partitions[number].taken:
                await self.roster.unlock(number)
        if self.draining:
            return
        for each in (self._partitions[number] for number in to_take(survey, len(self._partitions), me)):
            if not each.taken and began >= each.not_before:
                each.leaving = asyncio.Event()
                each.holding_task = asyncio.create_task(self._hold(each))

    async def _keep_to_share(self) -> None:
        """Apart from the lease, which must not wait for a busy partition."""
        while not self.draining:
            await asyncio.sleep(TICK)
            if (share := shares(self.survey, len(self._partitions)).get(self.roster.name)) is not None:
                await self._give_away(share)

    async def _give_away(self, share: int) -> None:
        """Evening out the load is no reason to cut a long tool call off, so it waits for a partition that has none."""
        kept = [each for each in self._partitions if each.harness.is_open and not each.leaving.is_set()]
        if (extra := len(kept) - share) <= 0:
            self._within_share = time.monotonic()
            return
        impatient = time.monotonic() - self._within_share > _WAIT_FOR_NO_TOOLS
        for each in reversed(kept):
            with suppress(RepertoryError):
                before, each.calls = each.calls, await running_calls(each.harness)
                if extra and (not each.calls or (impatient and before and before.isdisjoint(each.calls))):
                    each.leaving.set()
                    extra -= 1

    async def _hold(self, partition: _Partition) -> None:
        harness = partition.harness
        try:
            await harness.open()
            log.info("Took %s.", partition.storage.name)
            self._announce()
            leaving = asyncio.create_task(_close_when(partition.leaving, harness))
            try:
                await harness.wait_closed()
            finally:
                leaving.cancel()
        except StorageLocked:
            pass  # Another member was quicker.
        except Exception as error:
            if not isinstance(error, HarnessPoisoned):
                log.error("%s cannot be opened yet: %s", partition.storage.name, error)
            if not partition.leaving.is_set():
                partition.not_before = time.monotonic() + partition.backoff.failed()
                if not any(each.is_open for each in self.harnesses):
                    # The fault may be this host's own, so the others get a chance at its share.
                    self._unfit_until = partition.not_before + 2 * TICK

    async def _all_closed(self) -> None:
        if holding := [each.holding_task for each in self._partitions if each.holding_task is not None]:
            await asyncio.wait(holding)

    def _learn(self, survey: Survey) -> None:
        if survey != self.survey:
            self.survey = survey
            self._announce()

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()


async def _close_when(leaving: asyncio.Event, harness: Harness[Any]) -> None:
    await leaving.wait()
    await harness.close()
