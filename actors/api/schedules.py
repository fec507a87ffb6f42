"""The handle of a schedule, and its rows. A schedule is a task that sleeps until its next round is due."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from ...storage import keys
from ...storage.records import TaskRecord
from ..definitions.checks import checked_request_id
from ..engine import Engine
from ..errors import DefinitionError, NotFound
from ..ledger.draft import Draft
from ..ledger.ledger import Ledger
from ..ledger.paging import pages, records
from ..views.filters import Filter
from ..views.rosters import ScheduleInfo
from . import inputs
from .handles import Handle, TaskHandle, commit_from
from .protocols import ScheduleLike


@dataclass(frozen=True, slots=True)
class ScheduleHandle(Handle, ScheduleLike):
    """A schedule, whose `id` is its name."""

    async def info(self) -> ScheduleInfo:
        return await self._engine.ledger.read(lambda tx: _info(tx, self._task(tx)))

    async def pause(self) -> None:
        await commit_from(self._origin, partial(self._set_paused, True))

    async def resume(self) -> None:
        await commit_from(self._origin, partial(self._set_paused, False))

    async def ring(self, *, request_id: str | None = None) -> TaskHandle:
        engine, request_id = self._engine, checked_request_id(request_id)

        def start(tx: Draft) -> str:
            task = tx.edit_task(self._task(tx).id)
            if self.id not in engine.config.registry.schedules:
                raise DefinitionError(f"The schedule {self.id!r} is stored, but no installed extension defines it.")
            receipt = request_id and keys.memo(task.id, "request", request_id)
            if receipt and (earlier := tx.get(receipt)) is not None:
                return str(earlier["value"])
            round_id = start_round_of(engine, tx, task, tx.now)
            if receipt:
                tx.put(receipt, {"value": round_id})
            return round_id

        return TaskHandle(self._origin, await commit_from(self._origin, start))

    def _set_paused(self, paused: bool, tx: Draft) -> None:
        task = tx.edit_task(self._task(tx).id)
        task.state = {**task.state, "paused": paused}

    def _task(self, tx: Draft) -> TaskRecord:
        if (row := tx.get(schedule_key(tx, self.id))) is None:
            advice = "In a cluster, partition 0 has them all" if tx.partition else "List the schedules for their names"
            raise NotFound(f"There is no schedule named {self.id!r}. {advice}.")
        return tx.task(row["value"])


def schedule_key(tx: Draft, name: str) -> str:
    """Holds the id of its task."""
    return keys.memo(keys.home_id(tx.partition), "schedule", name)


async def stored_schedules(ledger: Ledger) -> dict[str, str | None]:
    """The id of each one's task, by its `schedule_key`. It is None if that row is damaged."""
    rows = pages(ledger, f"{keys.memos(keys.home_id(ledger.partition))}schedule/")
    return {key: row and row["value"] async for page in rows for key, row in page}


async def list_schedules(engine: Engine, wanted: Filter) -> AsyncIterator[ScheduleInfo]:
    ledger = engine.ledger
    for task in await records(ledger, [keys.task(each) for each in (await stored_schedules(ledger)).values() if each]):
        info = await ledger.read(partial(_info, task=task))
        if wanted.status in (None, info.status) and info.cursor > (wanted.after or ""):
            yield info


def start_round_of(engine: Engine, tx: Draft, task: TaskRecord, due: float) -> str:
    schedule = engine.config.registry.schedules[task.input["name"]]
    content = inputs.task_fields(engine, schedule.task, schedule.input)
    started = TaskRecord(tx.new_id("t", task.conversation), status="pending", background=True, **content)
    started.key, started.wake = secrets.token_hex(16), {"reason": "deadline", "value": due}
    task.state = {**task.state, "round": engine.tree.create(tx, started).id}
    return started.id


def _info(tx: Draft, task: TaskRecord) -> ScheduleInfo:
    given, state = task.input, task.state
    latest = tx.get_unless_damaged(keys.task(state["round"])) if state.get("round") else None
    failed = latest is not None and latest.outcome is not None and latest.ending == "failed"
    return ScheduleInfo(
        name=given["name"],
        when=given["when"],
        zone=given["zone"],
        paused=state.get("paused", False),
        due=state["due"],
        round_id=state.get("round"),
        status="paused" if state.get("paused") else "failed" if failed else "active",
        cursor=keys.segment(given["name"]),
    )
