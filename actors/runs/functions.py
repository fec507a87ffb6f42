"""What users' tasks and actors' handlers share: their code is a function with a journal, which can park midway.

A parked function is dropped, and runs again from the top when its task wakes. Where that would cost much, or come at
once, a bounded number of them are kept in memory and simply go on.
"""

from __future__ import annotations

import asyncio
import contextvars
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Final, TypeAlias

from ...storage import Json, keys
from ..api.failures import forget_failures
from ..api.journal import Journal, current_journal
from ..definitions.retries import RetryPolicy
from ..engine import Attempt, Blocked, Decision, Engine, TaskKind, current_attempt, keys_to_start
from ..ledger.draft import Draft
from ..supervision.task_actor import CANCEL_GRACE
from ..tasks.waits import park

MOST_KEPT: Final = 256
LONG_JOURNAL: Final = 32
"""From this length a parked function is kept until others push it out, so that replays do not add up to a square."""
SHORT_WAIT: Final = 1.0
"""The seconds for which any function is kept that waits for other work, or for so short a time."""

Work: TypeAlias = Callable[[Attempt], Awaitable[Any]]


class FunctionKind(TaskKind):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._kept: dict[str, tuple[Journal, asyncio.TimerHandle | None]] = {}

    async def run_function(self, attempt: Attempt, work: Work, policy: RetryPolicy | None) -> Any:
        """What `work` returns, or the decision to park the task or to try it again."""
        journal = self._take_kept(attempt) or await self._begin(attempt, work)
        try:
            if policy is None or policy.timeout is None:
                sleep = await journal.settle()
            else:
                sleep = await asyncio.wait_for(journal.settle(), policy.timeout)
        except BaseException as error:
            if left := journal.close():
                await asyncio.wait(left, timeout=None if attempt.revoked else CANCEL_GRACE)
            if isinstance(error, TimeoutError) and (again := attempt.retry_after(error, policy, await _tries(attempt))):
                return again
            raise
        if sleep is not None:
            self._keep(journal, sleep)
            return lambda tx, task: park(self.tree, tx, task, sleep)
        result, failure = journal.body.result()
        try:
            await journal.wind_up()
            return result if failure is None else await _after_failure(attempt, journal, failure, policy)
        finally:
            if left := journal.close():  # So that a retry never runs a step beside its own last try.
                await asyncio.wait(left, timeout=CANCEL_GRACE)

    async def abort(self, attempt: Attempt) -> None:
        self._drop(attempt.task.id)

    def close(self) -> None:
        for task_id in list(self._kept):
            self._drop(task_id)

    async def _begin(self, attempt: Attempt, work: Work) -> Journal:
        task = attempt.task
        lines = [keys.memo(task.id, "step", str(number)) for number in range(task.journal)]

        def load(tx: Draft) -> list[Json]:
            attempt.load_from(tx)
            return tx.get_many(lines)

        rows = await self.engine.ledger.read(load, [*keys_to_start(task), *lines])
        part = attempt.part("abort" if task.abort else str(task.checkpoints))
        journal, context = Journal(part, rows, may_park=task.abort is None), contextvars.Context()
        context.run(current_attempt.set, part)
        context.run(current_journal.set, journal)
        journal.body = self.engine.ledger.loop.create_task(_contained(work, journal), context=context)
        return journal

    def _keep(self, journal: Journal, sleep: Mapping[str, Json]) -> None:
        ledger, task_id = self.engine.ledger, journal.attempt.task.id
        if len(journal.lines) >= LONG_JOURNAL:
            self._kept[task_id] = journal, None
        elif "awaits" in sleep or sleep.get("until", math.inf) < ledger.clock.now() + SHORT_WAIT:
            self._kept[task_id] = journal, ledger.loop.call_later(SHORT_WAIT, self._drop, task_id)
        else:
            journal.close()
        if len(self._kept) > MOST_KEPT:
            self._drop(next(iter(self._kept)))

    def _take_kept(self, attempt: Attempt) -> Journal | None:
        journal, timer = self._kept.get(attempt.task.id, (None, None))
        if journal is None or journal.body.done() or journal.attempt.task.attempt + 1 != attempt.task.attempt:
            self._drop(attempt.task.id)
            return None
        del self._kept[attempt.task.id]
        if timer is not None:
            timer.cancel()
        journal.resume(attempt)
        return journal

    def _drop(self, task_id: str) -> None:
        journal, timer = self._kept.pop(task_id, (None, None))
        if timer is not None:
            timer.cancel()
        if journal is not None:
            journal.close()


async def _after_failure(
    attempt: Attempt, journal: Journal, failure: BaseException, policy: RetryPolicy | None
) -> Decision:
    """The decision to try again. Without one, it raises the failure."""
    if isinstance(failure, Blocked):
        raise failure
    again = attempt.retry_after(failure, policy, await _tries(attempt))
    await forget_failures(journal, failure, final=again is None)
    if again is None:
        raise failure
    return again


async def _tries(attempt: Attempt) -> int:
    """Those that failed since it last made progress, which may have been in this very attempt."""
    return await attempt.engine.ledger.read(lambda tx: tx.task(attempt.task.id).failures)


async def _contained(work: Work, journal: Journal) -> tuple[Any, BaseException | None]:
    """From a task of its own, a `SystemExit` would end the event loop."""
    try:
        return await work(journal.attempt), None
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        return None, error
    finally:
        journal.note_end()
