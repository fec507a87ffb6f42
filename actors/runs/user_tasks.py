"""Runs a user's `Task` on the supervisors' machinery."""

from collections.abc import Callable
from typing import Any

from ...storage import Json, keys
from ...storage.records import TaskRecord
from ...storage.values import freeze, thaw
from ..agent.kernel import Kernel
from ..errors import DefinitionError
from ..ledger.draft import Draft
from ..supervision.kinds import Blocked, Decision, TaskKind
from ..supervision.steps import KEEP, Done, Fail, Goto, Phase, Sleep, Step, Wait
from ..supervision.turn import Turn
from ..supervision.waits import sleep
from ..system.effects import call_user_code
from .contexts import TaskContext
from .inputs import checked_id
from .snapshots import WAIT_MEMO, wake_of
from .tasks import Checkpoint, Task
from .transaction import as_change


class UserTasks(TaskKind):
    def __init__(self, kernel: Kernel, definition: Task, deps: Callable[[], Any]) -> None:
        self.name, self.version = definition.name, definition.version
        self.definition = definition
        self._kernel = kernel
        self._deps = deps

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

    async def run(self, turn: Turn) -> Decision:
        phase = turn.task.phase or next(iter(self.definition._phases))
        step = await call_user_code(self.definition._phases[phase], await self._context(turn))
        if not isinstance(step, Step):
            raise DefinitionError(
                f"The phase {phase} made no progress: it returned {step!r:.80}. Return Goto, Wait, Sleep, Done or Fail."
            )
        decide = self._decision(turn.task, phase, step)
        if step.commit is None:
            return decide
        writes = as_change(self._kernel, step.commit, turn.task.conversation, turn.task.id)

        def with_writes(tx: Draft, task: TaskRecord) -> None:
            writes(tx)
            if turn.is_current(tx):  # The writes may have aborted this very task.
                decide(tx, task)

        return with_writes

    async def abort(self, turn: Turn) -> None:
        if self.definition._on_abort is not None:
            await call_user_code(self.definition._on_abort, await self._context(turn))

    async def _context(self, turn: Turn) -> TaskContext[Any, Any, Any]:
        kernel, task = self._kernel, turn.task
        wake = await kernel.line.read(lambda tx: wake_of(tx, kernel.runtime, task)) if task.wake else None
        try:
            given = self.definition._input.load(task.input)
            state = None if task.state is None else self.definition._state.load(task.state)
        except DefinitionError as error:
            raise Blocked(str(error)) from None
        return TaskContext(await kernel.enter(turn), self._deps(), wake, given, state)

    def _decision(self, before: TaskRecord, phase: str, step: Step) -> Decision:
        tree = self._kernel.tree
        if isinstance(step, Done):
            result = self.definition._result.dump(step.result)
            return lambda tx, task: tree.decide(tx, task, "completed", result)
        if isinstance(step, Fail):
            error = freeze(str(step.error), "The error")
            return lambda tx, task: tree.decide(tx, task, "failed", None, error)
        following = self._phase_name((step.phase if isinstance(step, Goto) else step.then) or phase)
        state = before.state if step.state is KEEP else self._state_data(step.state)
        unchanged = following == phase and state == before.state and step.commit is None
        no_progress = DefinitionError(
            f"The phase {phase} made no progress: it would run again at once, from the same checkpoint. "
            "Change the state, go to another phase, or sleep."
        )
        if isinstance(step, Goto) and unchanged and before.wake is None:
            raise no_progress
        awaited = [checked_id(each, "t") for each in step.tasks] if isinstance(step, Wait) else []
        wanted = step._stored(self._kernel.line.clock.now()) if isinstance(step, Sleep) else None

        def decide(tx: Draft, task: TaskRecord) -> None:
            task.phase, task.state, task.step = following, state, task.step + 1
            if isinstance(step, Wait):
                row = keys.memo(task.id, *WAIT_MEMO)
                if unchanged and tx.get(row) == {"value": awaited}:
                    raise no_progress
                _require_children(tx, task, awaited)
                tx.put(row, {"value": awaited})
                tree.wait(tx, task, list(dict.fromkeys(awaited)), step.policy)
            elif wanted is not None:
                sleep(tree, tx, task, wanted, again=unchanged)
            else:
                tree.advance(task)

        return decide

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
