"""The listings of users' actors and of their dead letters, and what those and schedules are listed as."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from typing import Literal

from ...storage import Json, keys
from ...storage.values import freeze
from ..engine import Engine
from ..ledger.paging import indexed, records, rows_between
from .filters import Filter


@dataclass(frozen=True, slots=True, kw_only=True)
class ActorInfo:
    """An actor that exists. It is "blocked" while no installed code can handle its next message."""

    actor: str
    key: str
    status: Literal["idle", "busy", "blocked"]
    task_id: str | None
    """The message that it is handling."""
    queued: int
    cursor: str
    """Its place in listings, for `after=`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DeadLetter:
    """A told message whose handler failed at every try."""

    id: str
    actor: str
    key: str
    handler: str
    arguments: Mapping[str, Json]
    metadata: Mapping[str, Json]
    reason: str
    error: str
    failed: float
    cursor: str
    """Its place in listings, for `after=`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ScheduleInfo:
    """A schedule as it stood when it was read: when it is next due, and how its latest round went."""

    name: str
    when: str | float
    """Its cron expression, or its interval in seconds."""
    zone: str
    paused: bool
    due: float
    """When it next rings, unless it is paused."""
    round_id: str | None
    """The task of its latest round."""
    status: Literal["active", "paused", "failed"]
    """It has "failed" if it is not paused, and its latest round failed."""
    cursor: str
    """Its place in listings, for `after=`."""


async def list_actors(engine: Engine, wanted: Filter) -> AsyncGenerator[ActorInfo, None]:
    prefix = keys.ACTORS + ("" if wanted.actor is None else keys.actor_id(wanted.actor, None))
    start = max(prefix, f"{keys.ACTORS}{wanted.after} ") if wanted.after else prefix
    async for key, record in rows_between(engine.ledger, start, keys.end_of(prefix)):
        if record is None:
            continue
        info = ActorInfo(
            actor=record.kind,
            key=record.key,
            status="idle" if record.task is None else "blocked" if record.task in engine.holds.blocked else "busy",
            task_id=record.task,
            queued=record.queued,
            cursor=key.removeprefix(keys.ACTORS),
        )
        if wanted.status in (None, info.status):
            yield info


async def list_dead_letters(engine: Engine, wanted: Filter) -> AsyncGenerator[DeadLetter, None]:
    async for ids in indexed(engine.ledger, keys.DEAD_LETTERS, wanted.after and keys.DEAD_LETTERS + wanted.after):
        for task in await records(engine.ledger, [keys.task(each) for each in ids]):
            if not task.dead_letter:
                continue
            facts = {name: task.input[name] for name in ("actor", "key", "handler")} | {"reason": task.reason}
            if wanted.admits(task.ended, task.metadata, **facts):
                arguments, metadata = freeze(task.input["arguments"]), freeze(task.metadata)
                yield DeadLetter(
                    id=task.id,
                    arguments=arguments,
                    metadata=metadata,
                    error=task.error,
                    failed=task.ended,
                    cursor=task.id,
                    **facts,
                )
