"""The two things that hold state while a store is open: the `Engine`, and an `Attempt` for each task that runs.

They stand together because each needs the other. The third holder is the frozen `Config`.
"""

from __future__ import annotations

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, TypeAlias, TypeVar

from msgspec import Struct
from thespian.actors import ActorAddress

from ..storage import RepertoryError, StorageCorrupt, keys
from ..storage.records import TOOL_CALL, ConversationRecord, TaskRecord
from .conversations.inbox import Inbox
from .conversations.metering import Meter
from .conversations.records import agent_key, stored_agent
from .conversations.states import run_of
from .conversations.sweeping import Sweeper
from .conversations.transcripts import ContextCache
from .definitions.config import Config, Report
from .definitions.registry import AgentCode
from .definitions.retries import RetryPolicy
from .errors import Superseded, ToolError, describe
from .ledger.draft import Draft
from .ledger.ledger import Ledger
from .system.tracebacks import traceback_of
from .tasks.lifecycle import Claim, TaskRules
from .tasks.messages import ahead_of
from .tasks.tree import Tree
from .tasks.waits import park

Result = TypeVar("Result")

Decision: TypeAlias = Callable[[Draft, TaskRecord], None]
"""The outcome of an attempt: a change that moves the task on. Like any change, it may run more than once."""


class Blocked(Exception):
    """The installed code cannot run the task. It stays as it is, until the code or its agent changes."""


class EffectLost(RepertoryError):
    """The process that ran an attempt's work died. The task is restarted as after a crash."""


class TaskKind(TaskRules, ABC):
    """A kind of task. The built-in kinds and users' go through the same actors."""

    graceful: bool = False
    """Whether a closing harness gives a running attempt time to finish."""
    only_asks_model: bool = False
    """Such a task casts no doubt on which of the others crashed the process."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.tree = engine, engine.tree

    @abstractmethod
    async def run(self, attempt: Attempt) -> Decision:
        """Does the work of the task's present phase."""

    async def abort(self, attempt: Attempt) -> None:
        """Cleans up, once all that the task owned has ended."""

    def close(self) -> None:
        """It runs no more tasks, since the harness is closing or the kind was replaced."""

    def needs(self, task: TaskRecord) -> Sequence[str]:
        """The keys, besides the task's own, its owner's and its conversation's, that its decisions read."""
        return ()

    def migrate(self, task: TaskRecord) -> None:
        """Brings a task of another version to this one. Raising leaves it blocked."""


@dataclass(slots=True)
class Holds:
    """Why live tasks are not running, by their ids. It is in memory only, for `inspect` to read."""

    pending: dict[str, str] = field(default_factory=dict)
    """Those that the root supervisor has not started."""
    blocked: dict[str, str] = field(default_factory=dict)
    """Those of them that need other code."""
    queued: dict[str, Callable[[], str]] = field(default_factory=dict)
    """Calls that wait for a worker."""
    code_changes: int = 0
    """Counts installations and changes of agents, each of which may have unblocked a task."""


class Engine:
    """What the actors and handles of an open store share. `Opening` starts its actors and ends it."""

    def __init__(self, config: Config, on_poison: Callable[[], None]) -> None:
        self.config = config
        self.ledger = Ledger(
            config.storage, config.clock, config.partition, config.cache_bytes // 3, on_poison, self._passed_over
        )
        self.kinds: dict[str, TaskKind] = {}
        self.tree = Tree(self.kinds)
        self.inbox = Inbox(self.tree, config.registry)
        self.model_contexts = ContextCache(self.ledger, config.cache_bytes * 2 // 3, config.cache_bytes * 10)
        self.sweeper = Sweeper(self.ledger)
        self.meter = Meter(self.ledger, config.usage_by)
        self.holds = Holds()
        self.damage: dict[str, RepertoryError] = {}
        """Why work has stopped: by conversation or, for the tasks of actors and schedules, by task."""
        self.input_guards: Sequence[str] = ()
        """The extensions that check this store's inputs, whether they are installed or not."""
        self.supervisor: ActorAddress = None

    def code_of(self, tx: Draft, conversation_id: str) -> AgentCode:
        return self.config.registry.code_for(stored_agent(tx, conversation_id))

    def tell_supervisor(self, message: object) -> None:
        self.ledger.system.tell(self.supervisor, message)

    def run_claims(self, run_id: str) -> Sequence[Claim]:
        cap = self.config.max_active_runs
        return () if cap is None else (Claim("active runs", cap, run_id),)

    def give_up(self, task_id: str, error: BaseException) -> None:
        """Even the commit that would have ended the task failed, which takes a damaged row."""
        shown = f"Task {task_id} cannot go on: {self.config.conceal(error, task_id)}"
        conversation_id = keys.conversation_of(task_id)
        self.damage[task_id if keys.is_home(conversation_id) else conversation_id] = (
            error if isinstance(error, RepertoryError) else RepertoryError(shown)
        )
        self.config.report(Report("damaged", f"Task {task_id} cannot go on: {error}", task_id, error))
        self.ledger.feed.announce_all()
        if self.supervisor is not None:
            self.tell_supervisor(GivenUp(task_id))

    def damage_to(self, tx: Draft, conversation_id: str, awaited: str) -> RepertoryError | None:
        """What will keep a wait from ending. The actors and schedules share a conversation, but not their fates."""
        if not (self.damage and keys.is_home(conversation_id) and keys.is_id(awaited, "t")):
            return self.damage.get(conversation_id)

        def needed(tx: Draft, task_id: str) -> list[str]:
            if task_id in self.damage or not keys.is_id(task_id, "t"):
                return []
            return [*map(keys.last_part, tx.scan(keys.live(task_id))), *ahead_of(tx, tx.task(task_id))]

        return next(filter(None, map(self.damage.get, tx.walk([awaited], needed))), None)

    def _passed_over(self, error: StorageCorrupt) -> None:
        self.config.report(Report("damaged", f"A damaged row was passed over. {error}", None, error))


class GivenUp(Struct):
    """To the root supervisor: no commit can move this task on, so it is to hold no actor and no place under a cap."""

    task_id: str


class Reclaim(Struct):
    """To the root supervisor: a task that gave up its places while it waited for other work wants them back."""

    task: TaskRecord
    granted: asyncio.Event


class Attempt:
    """One start of a task's code. Nothing is committed for it once it is not the current one."""

    conversation: ConversationRecord
    code: AgentCode
    began_with: Sequence[str] | None
    """The extensions that a built-in task has used so far. Format 1 did not record them."""

    def __init__(self, engine: Engine, task: TaskRecord) -> None:
        self.engine = engine
        self.task = task
        """As committed when the attempt began."""
        self.ended = False
        """Its code has returned, or was cut off."""
        self.revoked = False
        """It was cut off, by an abort, a timeout or a close, and its code may still be running."""
        self.stage = ""
        """Which of the task's hooks or phases a part is for. It is the same in a rerun."""
        self.extension = ""
        """Of a part for a hook: whose hook it is."""
        self.calls_made: dict[str, int] = {}
        """By their target, the calls with no key that the stage has made."""
        self.traceback: str | None = None
        """Of the latest error in the app's code that the attempt went on from. Its decision stores it."""
        self._whole: Attempt | None = None

    async def load(self) -> None:
        """Sets the conversation and its agent's code, which then stay as they are now."""
        await self.engine.ledger.read(self.load_from, keys_to_start(self.task))

    def load_from(self, tx: Draft) -> None:
        task = self.task
        self.conversation, self.began_with = tx.conversation(task.conversation), ()
        if task.kind.startswith("repertory."):
            self.began_with = ((tx.task(run_of(task)) if task.kind == TOOL_CALL else task).input or {}).get(
                "extensions"
            )
        agent = stored_agent(tx, task.conversation)
        self.code = self.engine.config.registry.code_for(agent, numbered_hooks=self.began_with is None)

    def part(self, stage: str | None = None, hook: str = "") -> Attempt:
        """The attempt as one hook, tool or phase has it. A part can also be revoked by itself, as a timeout does."""
        part = object.__new__(Attempt)
        vars(part).update(vars(self))
        part._whole = self._whole or self
        if stage is not None:
            part.stage, part.calls_made = stage, {}
            part.extension = hook.rpartition(".")[0]  # A numbered hook of format 1 has none.
        return part

    def continue_as(self, later: Attempt) -> None:
        """For a part whose function was kept in memory while its task was parked."""
        self.task, self._whole = later.task, later

    def retry_after(
        self, error: BaseException, policy: RetryPolicy | None, earlier: int | None = None
    ) -> Decision | None:
        """The decision to try the task again after a backoff, if the policy allows one after `earlier` failures."""
        failures, tree = (self.task.failures if earlier is None else earlier) + 1, self.engine.tree
        if policy is None or not policy.allows(error, failures):
            return None
        seconds = self.backoff(error, policy, failures, self.task.kind)

        def decide(tx: Draft, task: TaskRecord) -> None:
            task.failures = failures
            park(tree, tx, task, {"until": tx.now + seconds})

        return decide

    def backoff(self, error: BaseException, policy: RetryPolicy, failures: int, what: str) -> float:
        """Reports a failure that is to be retried. Returns the seconds to wait."""
        self.reraise_if_stopped(error)
        seconds = policy.backoff(failures)
        notice = f"Task {self.task.id}: {what} is tried again in {seconds:.3g} s. It failed with {describe(error)}"
        self.engine.config.report(Report("retried", notice, self.task.id, error))
        return seconds

    def is_current(self, tx: Draft) -> bool:
        """The fence. Whatever is committed for the attempt, its decision and its streamed text too, asks this first."""
        if self.revoked or (self._whole is not None and self._whole.revoked):
            return False
        task: TaskRecord | None = tx.get(keys.task(self.task.id))
        return task is not None and task.status == "running" and task.attempt == self.task.attempt

    def commit(
        self,
        change: Callable[[Draft], Result],
        *,
        needs: Sequence[str] = (),
        conversation: str | None = None,
        refusable: bool = False,
        new_work: bool = False,
    ) -> asyncio.Future[Result]:
        """If storage rejects the change, it is tried again, unless it is `refusable`."""
        return self.engine.ledger.commit(
            partial(self._fenced, change),
            needs=(keys.TASKS + self.task.id, *needs),
            insistent=not refusable,
            new_work=new_work,
            conversation=conversation,
        )

    def _fenced(self, change: Callable[[Draft], Result], tx: Draft) -> Result:
        if not self.is_current(tx):
            raise Superseded(
                f"This step of task {self.task.id} was aborted, timed out or has finished, so its context can no "
                "longer commit. Let the cancellation through, and start work that outlives a step as a task."
            )
        return change(tx)

    def update(self, change: Callable[[Draft, TaskRecord], object]) -> asyncio.Future[object]:
        """Commits a change of its own task, and goes on."""
        return self.commit(lambda tx: change(tx, tx.edit_task(self.task.id)))

    @contextlib.asynccontextmanager
    async def waiting_inline(self, check: Callable[[Draft], object]) -> AsyncIterator[None]:
        """Records that the code only waits for other work, so it is not blamed for a crash and holds no run's place."""

        def begin(tx: Draft) -> None:
            check(tx)
            tx.edit_task(self.task.id).inline_waits += 1
            counted.append(tx.seq)

        def end(tx: Draft) -> None:
            if counted and self.is_current(tx) and tx.task(self.task.id).inline_waits:
                tx.edit_task(self.task.id).inline_waits -= 1

        counted: list[int] = []
        engine = self.engine
        try:
            await self.commit(begin)
            yield
        finally:
            if not self.revoked and engine.ledger.error is None:
                await engine.ledger.commit(end, insistent=True)
                if engine.kinds[self.task.kind].claims(self.task):
                    engine.tell_supervisor(reclaim := Reclaim(self.task, asyncio.Event()))
                    await reclaim.granted.wait()

    def reraise_if_stopped(self, error: BaseException) -> None:
        """An error is the app's own, unless the attempt was cut off or the harness has stopped."""
        if self.ended or self.engine.ledger.error is not None:
            raise error

    def reported(self, kind: Literal["hook", "tool"], what: str, error: BaseException) -> str:
        """Tells the operator all of an error in the app's code. Returns what others may see of it."""
        self.reraise_if_stopped(error)
        config, task_id = self.engine.config, self.task.id
        config.report(Report(kind, f"Task {task_id}: the {what} failed with {describe(error)}", task_id, error))
        if not isinstance(error, ToolError):
            (self._whole or self).traceback = traceback_of(error)
        return config.conceal(error, task_id)


def keys_to_start(task: TaskRecord) -> Sequence[str]:
    """The keys that an attempt reads first. Loading them with its start spares each a trip of its own."""
    own = keys.conversation(task.conversation), agent_key(task.conversation)
    return (*own, keys.task(run_of(task))) if task.kind == TOOL_CALL else own


current_attempt: ContextVar[Attempt | None] = ContextVar("repertory_attempt", default=None)
