"""How much work needs a person."""

from dataclasses import asdict, dataclass
from typing import Final

from ...storage import keys
from ...storage.records import MESSAGE
from ..conversations.metering import DAY
from ..engine import Engine
from ..ledger.ledger import Ledger
from ..ledger.paging import indexed, records
from .filters import Filter
from .history import list_work
from .listing import stalled_conversations

_APPROVAL: Final = "approval"
"""The signal that a call sleeps on while it waits for a person."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Health:
    """The work that has stopped, and will not go on by itself."""

    failed_runs: int = 0
    """Those of the last 24 hours that can still be retried."""
    failed_tasks: int = 0
    """Those of the last 24 hours that no owner or caller was told of, and that have not been retried."""
    blocked: int = 0
    """Tasks that wait for code which is not installed, and conversations that damage has stopped."""
    stalled: int = 0
    """Conversations with inputs queued behind a run that failed or was aborted."""
    dead_letters: int = 0
    approvals: int = 0
    oldest_approval: float | None = None
    """Since when the oldest of the calls that wait for a person has waited."""

    @property
    def attention(self) -> list[str]:
        """The names of the counts that tell of trouble. Waiting for approval is none."""
        return [name for name, count in asdict(self).items() if count and "approval" not in name]

    def __add__(self, other: "Health") -> "Health":
        mine, its = asdict(self), asdict(other)
        times = [each for each in (mine.pop("oldest_approval"), other.oldest_approval) if each is not None]
        return Health(**{name: mine[name] + its[name] for name in mine}, oldest_approval=min(times, default=None))


async def health_of(engine: Engine) -> Health:
    ledger = engine.ledger
    since, approvals, oldest = ledger.clock.now() - DAY, 0, None
    async for ids in indexed(ledger, keys.sleepers(_APPROVAL)):
        for task in await records(ledger, [keys.task(each) for each in ids]):
            details = (task.sleep or {}).get("details")
            if isinstance(details, dict) and isinstance(requested := details.get("approval_requested"), int | float):
                approvals, oldest = approvals + 1, requested if oldest is None else min(oldest, requested)
    failed_runs = list_work(engine, Filter(subject="runs", status="failed", since=since))
    return Health(
        failed_runs=sum([run.retryable async for run in failed_runs]),
        failed_tasks=await _unheard_failures(ledger, since),
        blocked=len(engine.holds.blocked) + len(engine.damage),
        stalled=sum([1 async for _ in stalled_conversations(ledger)]),
        dead_letters=sum([len(ids) async for ids in indexed(ledger, keys.DEAD_LETTERS)]),
        approvals=approvals,
        oldest_approval=oldest,
    )


async def _unheard_failures(ledger: Ledger, since: float) -> int:
    prefix, count = keys.ended("task", "failed", "all/"), 0
    async for ids in indexed(ledger, prefix, prefix + keys.millisecond(since)):
        tasks = await records(ledger, [keys.task(each) for each in ids])
        count += sum(task.owner is None and task.kind != MESSAGE for task in tasks)
    return count
