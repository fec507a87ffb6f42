"""Caps: places in limited pools, handed out first come, first served.

A task that awaits other work gives up its places, or only reserves them. A reservation counts against claims of its own
depth and above, but not against deeper ones, which may be the very work that it awaits. So the deepest work always gets
a place in the end, and no more than a pool's size ever execute. Subagents are deeper from the start. Work in any other
conversation becomes so once it is found to be awaited.
"""

import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final

from ..tasks.lifecycle import Claim

_RETURNING: Final = (sys.maxsize,)
"""The depth of a task that comes back to its reservation, which no other reservation may hold up."""


@dataclass(slots=True)
class _Request:
    claims: Sequence[Claim]
    granted: Callable[[], None]
    queued_on: Claim


@dataclass(slots=True)
class _Pool:
    holders: Counter[str] = field(default_factory=Counter)
    reserved: Counter[tuple[int, ...]] = field(default_factory=Counter)
    """By depth."""
    queues: dict[tuple[int, ...], OrderedDict[str, dict[str, _Request]]] = field(default_factory=dict)
    """By depth, then by holder, then by task."""

    def admits(self, claim: Claim) -> bool:
        reserved = sum(count for depth, count in self.reserved.items() if depth >= claim.depth)
        return claim.holder in self.holders or len(self.holders) + reserved < claim.size

    def next_admitted(self) -> dict[str, _Request]:
        """The requests of the holder whose turn it is, if there is room."""
        for depth in sorted(self.queues, reverse=True):
            requests = next(iter(self.queues[depth].values()))
            if self.admits(next(iter(requests.values())).queued_on):
                return dict(requests)
        return {}


class Slots:
    """A task takes its claims in order, so all tasks must order their pools alike."""

    def __init__(self) -> None:
        self._pools: defaultdict[str, _Pool] = defaultdict(_Pool)
        self._held: dict[str, dict[str, Claim]] = {}
        self._reserved: dict[str, dict[str, Claim]] = {}
        self._queued: dict[str, _Request] = {}
        self._freed: dict[str, None] = {}

    def waiting_for(self, task_id: str) -> str | None:
        return self._queued[task_id].queued_on.pool if task_id in self._queued else None

    def acquire(self, task_id: str, claims: Sequence[Claim], granted: Callable[[], None]) -> None:
        """Calls `granted` once the task holds all its claims, which may be at once."""
        if reserved := self._reserved.get(task_id):
            claims = [replace(each, depth=_RETURNING) if each.pool in reserved else each for each in claims]
        self._advance(task_id, claims, granted)
        self._serve()

    def release(self, task_id: str, *, awaiting: bool = False) -> None:
        if not self._pools:
            return
        self._leave_queue(task_id)
        for claim in list(self._held.get(task_id, {}).values()):
            self._give_back(task_id, claim.pool)
            if awaiting and claim.kept_while_waiting:
                self._reserved.setdefault(task_id, {})[claim.pool] = claim
                self._pools[claim.pool].reserved[claim.depth] += 1
        if not awaiting:
            for pool in list(self._reserved.get(task_id, ())):
                self._end_reservation(task_id, pool)
        self._serve()

    def keepers_in_the_way(self) -> list[str]:
        """The tasks that reserve a place while another task queues for it."""
        return [
            task_id
            for task_id, kept in self._reserved.items()
            if any(self._pools[pool].queues and len(self._pools[pool].holders) < kept[pool].size for pool in kept)
        ]

    def lend(self, keeper: str, awaited: Iterable[str]) -> None:
        """Makes the tasks that `keeper` awaits deeper than it, where its reservation holds them up."""
        for task_id in awaited:
            if (request := self._queued.get(task_id)) is not None:
                claim = request.queued_on
                if (kept := self._reserved.get(keeper, {}).get(claim.pool)) and claim.depth <= kept.depth:
                    deeper = replace(claim, depth=(*kept.depth, 0))
                    self.acquire(
                        task_id, [deeper if each is claim else each for each in request.claims], request.granted
                    )

    def _advance(self, task_id: str, claims: Sequence[Claim], granted: Callable[[], None]) -> None:
        for index, claim in enumerate(claims):
            if not self._take(task_id, claim):
                # A later place, held from the phase before, may be what this pool's holders are waiting for.
                for later in claims[index + 1 :]:
                    self._give_back(task_id, later.pool)
                self._enqueue(task_id, _Request(claims, granted, claim))
                return
        self._leave_queue(task_id)
        granted()

    def _serve(self) -> None:
        while self._freed:
            pool = self._pools[name := self._freed.popitem()[0]]
            while requests := pool.next_admitted():
                for task_id, request in requests.items():
                    self._advance(task_id, request.claims, request.granted)
            # Some pools are one conversation's. A grant may have come back here, and dropped this one already.
            if not (pool.holders or pool.reserved or pool.queues) and self._pools.get(name) is pool:
                del self._pools[name]

    def _take(self, task_id: str, claim: Claim) -> bool:
        if claim.pool in self._held.get(task_id, ()):
            return True
        pool = self._pools[claim.pool]
        if not pool.admits(claim):
            return False
        pool.holders[claim.holder] += 1
        self._held.setdefault(task_id, {})[claim.pool] = self._end_reservation(task_id, claim.pool) or claim
        return True

    def _give_back(self, task_id: str, pool: str) -> None:
        if (claim := _pop_claim(self._held, task_id, pool)) is not None:
            _count_down(self._pools[pool].holders, claim.holder)
            self._freed[pool] = None

    def _end_reservation(self, task_id: str, pool: str) -> Claim | None:
        if (claim := _pop_claim(self._reserved, task_id, pool)) is not None:
            _count_down(self._pools[pool].reserved, claim.depth)
            self._freed[pool] = None
        return claim

    def _enqueue(self, task_id: str, request: _Request) -> None:
        claim = request.queued_on
        if task_id in self._queued and self._queued[task_id].queued_on != claim:
            self._leave_queue(task_id)
        queue = self._pools[claim.pool].queues.setdefault(claim.depth, OrderedDict())
        queue.setdefault(claim.holder, {})[task_id] = self._queued[task_id] = request

    def _leave_queue(self, task_id: str) -> None:
        if (request := self._queued.pop(task_id, None)) is not None:
            claim = request.queued_on
            queues = self._pools[claim.pool].queues
            del queues[claim.depth][claim.holder][task_id]
            if not queues[claim.depth][claim.holder]:
                del queues[claim.depth][claim.holder]
            if not queues[claim.depth]:
                del queues[claim.depth]


def _count_down(counts: Counter[Any], key: object) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


def _pop_claim(claims: dict[str, dict[str, Claim]], task_id: str, pool: str) -> Claim | None:
    claim = claims.get(task_id, {}).pop(pool, None)
    if claim is not None and not claims[task_id]:
        del claims[task_id]
    return claim
