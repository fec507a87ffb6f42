"""Runs a user's `Task` on the supervisors' machinery."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ...storage import Json, keys
from ...storage.records import TaskRecord
from ...storage.values import freeze, thaw
from ..api.contexts import TaskContext
from ..api.failures import forget_failures
from ..api.handles import journal_of
from ..api.transaction import after_change
from ..definitions.checks import checked_id
from ..definitions.config import Report
from ..definitions.tasks import Checkpoint, Task
from ..definitions.transitions import KEEP, Done, Fail, Goto, Phase, Sleep, Transition, Wait
from ..engine import Attempt, Blocked, Decision, Engine
from ..errors import DefinitionError
from ..ledger.draft import Draft
from ..system.effects import call_user_code
from ..tasks.tree import clear_journal
from ..tasks.waits import sleep
from ..views.infos import WAIT_MEMO, wake_of
from .functions import FunctionKind


class UserTasks(FunctionKind):
    def __init__(self, engine: Engine, definition: Task) -> None:
        super().__init__(engine)
        self.name, self.version = definition.name, definition.version
        self.definition = definition

    def obstacle(self, task: TaskRecord) -> str | None:
        if task.abort or task.phase is None or task.phase in self.definition._phases:
            return None
        return (
            f"The task {self.name!r} stopped in the phase {task.phase!r}, which it no longer has. Its state is "
            "intact. Restore the phase, or raise the version and give it a `migrate`."
        )

    def migrate(self, task: TaskRecord) -> None:
        definition = self.definition
        if definition._migrate is None:
            raise DefinitionError("it has no migrate=")
        moved = definition._migrate(Checkpoint(task.version, task.phase, thaw(task.input), thaw(task.state)))
        task.phase = None if moved.phase is None else self._phase_name(moved.phase)
        task.input, task.state = definition._input.dump(moved.input), self._state_data(moved.state)

    async def run(self, attempt: Attempt) -> Decision:
        decision: Decision = await self.run_function(attempt, self._phase, self.definition._retry)
        return decision

    async def _phase(self, attempt: Attempt) -> Decision:
        phase = attempt.task.phase or next(iter(self.definition._phases))
        returned = await call_user_code(self.definition._phases[phase], await self._context(attempt))
        if not isinstance(returned, Transition):
            raise DefinitionError(
                f"The phase {phase} made no progress: it returned {returned!r:.80}. "
                "Return Goto, Wait, Sleep, Done or Fail."
            )
        journalled = (journal := journal_of(attempt)) is not None and journal.has_waited
        if journal is not None and isinstance(returned, Fail) and returned.retryable:
            await journal.wind_up()
            await forget_failures(journal, returned._cause, final=True)
        return after_change(attempt, returned.commit, self._decision(attempt.task, phase, returned, journalled))

    async def abort(self, attempt: Attempt) -> None:
        async def clean_up(handler: Callable[..., Any], part: Attempt) -> None:
            await call_user_code(handler, await self._context(part))

        await super().abort(attempt)
        if (on_abort := self.definition._on_abort) is not None:
            await self.run_function(attempt, partial(clean_up, on_abort), None)

    async def _context(self, attempt: Attempt) -> TaskContext[Any, Any, Any]:
        engine, task = self.engine, attempt.task
        wake = await engine.ledger.read(lambda tx: wake_of(tx, engine, task)) if task.wake else None
        try:
            given = self.definition._input.load(task.input)
            state = None if task.state is None else self.definition._state.load(task.state)
        except DefinitionError as error:
            raise Blocked(str(error)) from None
        return TaskContext(attempt, wake, given, state)

    def _decision(self, before: TaskRecord, phase: str, returned: Transition, journalled: bool) -> Decision:
        tree = self.engine.tree
        if isinstance(returned, Done):
            result = self.definition._result.dump(returned.result)
            return lambda tx, task: tree.decide(tx, task, "completed", result)
        if isinstance(returned, Fail):
            error = freeze(str(returned.error), "The error")
            if returned.retryable:
                return self._faulting(before, error)
            return lambda tx, task: tree.decide(tx, task, "failed", None, error)
        following = self._phase_name((returned.phase if isinstance(returned, Goto) else returned.then) or phase)
        state = before.state if returned.state is KEEP else self._state_data(returned.state)
        unchanged = following == phase and state == before.state and returned.commit is None and not journalled
        no_progress = DefinitionError(
            f"The phase {phase} made no progress: it would run again at once, from the same checkpoint. "
            "Change the state, go to another phase, or sleep."
        )
        if isinstance(returned, Goto) and unchanged and before.wake is None:
            raise no_progress
        awaited = [checked_id(each, "t") for each in returned.tasks] if isinstance(returned, Wait) else []
        wanted = returned._stored(self.engine.ledger.clock.now()) if isinstance(returned, Sleep) else None

        def decide(tx: Draft, task: TaskRecord) -> None:
            task.phase, task.state, task.checkpoints = following, state, task.checkpoints + 1
            clear_journal(tx, task)
            if isinstance(returned, Wait):
                row = keys.memo(task.id, *WAIT_MEMO)
                if unchanged and tx.get(row) == {"value": awaited}:
                    raise no_progress
                _require_children(tx, task, awaited)
                tx.put(row, {"value": awaited})
                tree.wait(tx, task, list(dict.fromkeys(awaited)), returned.policy)
            elif wanted is not None:
                sleep(tree, tx, task, wanted, again=unchanged)
            else:
                tree.advance(task)

        return decide

    def _faulting(self, before: TaskRecord, error: str) -> Decision:
        self.engine.config.report(Report("faulted", f"Task {before.id} ({self.name}) faulted: {error}", before.id))
        return lambda tx, task: self.tree.fault(tx, task, error)

    def _state_data(self, state: object) -> Json:
        return None if state is None else self.definition._state.dump(state)

    def _phase_name(self, phase: Phase) -> str:
        name = phase if isinstance(phase, str) else getattr(phase, "__name__", repr(phase))
        if name not in self.definition._phases:
            raise DefinitionError(
                f"Task {self.name} has no phase {name!r}. It has {', '.join(self.definition._phases)}."
            )
        return name


def _require_children(tx: Draft, task: TaskRecord, awaited: list[str]) -> None:
    for each, child in zip(awaited, tx.get_many([keys.task(each) for each in awaited]), strict=True):
        if child is None or child.owner != task.id:
            raise DefinitionError(
                f"Wait takes the task's own foreground children, from ctx.start(), and {each} is none."
            )
