"""Caps: places in limited pools, handed out first come, first served."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .kinds import Claim


@dataclass(slots=True)
class _Request:
    claims: Sequence[Claim]
    granted: Callable[[], None]


class Slots:
    """A task takes its claims in order and keeps those that it has, so all tasks must order their pools alike."""

    def __init__(self) -> None:
        self._holders: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._queues: defaultdict[str, OrderedDict[str, _Request]] = defaultdict(OrderedDict)
        self._held: dict[str, dict[str, Claim]] = {}
        self._queued_in: dict[str, str] = {}

    def waiting_for(self, task_id: str) -> str | None:
        return self._queued_in.get(task_id)

    def acquire(self, task_id: str, claims: Sequence[Claim], granted: Callable[[], None]) -> None:
        """Calls `granted` once the task holds all its claims, which may be at once."""
        for claim in claims:
            if not self._take(task_id, claim):
                if self._queued_in.get(task_id) != claim.pool:
                    self._leave_queue(task_id)
                self._queues[claim.pool][task_id] = _Request(claims, granted)
                self._queued_in[task_id] = claim.pool
                return
        self._leave_queue(task_id)
        granted()

    def release(self, task_id: str, *, awaiting: bool = False) -> None:
        self._leave_queue(task_id)
        for claim in list(self._held.get(task_id, {}).values()):
            if not (awaiting and claim.kept_while_awaiting):
                self._give_back(task_id, claim)

    def _take(self, task_id: str, claim: Claim) -> bool:
        if claim.pool in self._held.get(task_id, ()):
            return True
        holders = self._holders[claim.pool]
        if claim.holder not in holders and len(holders) >= claim.size:
            return False
        holders[claim.holder] += 1
        self._held.setdefault(task_id, {})[claim.pool] = claim
        return True

    def _give_back(self, task_id: str, claim: Claim) -> None:
        del self._held[task_id][claim.pool]
        if not self._held[task_id]:
            del self._held[task_id]
        holders, queue = self._holders[claim.pool], self._queues[claim.pool]
        holders[claim.holder] -= 1
        if not holders[claim.holder]:
            del holders[claim.holder]
        while queue:
            next_id, request = next(iter(queue.items()))
            self.acquire(next_id, request.claims, request.granted)
            if next_id in queue:
                break

    def _leave_queue(self, task_id: str) -> None:
        if (pool := self._queued_in.pop(task_id, None)) is not None:
            del self._queues[pool][task_id]
