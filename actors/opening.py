"""One opening of a harness: its actors, from the store's lock to its release."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from thespian.actors import ActorSystem

from ..storage import RepertoryError, Storage, keys
from ..storage.transfer import require_complete
from .agent.compaction import Compactions
from .agent.conversations import AGENT
from .agent.environment import EnvironmentFactory
from .agent.extension import Extension, Tool
from .agent.generation import Runs
from .agent.inbox import Inbox
from .agent.kernel import Kernel, RunTool, Scope, Settings
from .agent.model import Call
from .agent.progress import ToolOutput
from .agent.registry import Registry
from .agent.sweeping import Sweeper
from .agent.tool_call import ToolCalls
from .agent.transcripts import Contexts
from .errors import HarnessClosed
from .ledger.actor import Ledger
from .ledger.documents import DocumentChanged
from .ledger.draft import Draft
from .ledger.feed import Publication, log
from .ledger.line import Line
from .ledger.messages import Commit, Drain
from .supervision.recovery import reconcile
from .supervision.root import Begin, Close, KindsChanged, Resume, RootSupervisor, ToConversation
from .supervision.runtime import Report, Runtime
from .supervision.tree import Tree
from .supervision.turn import Turn
from .system.base import AsyncioBase
from .system.clock import Clock
from .workers.config import Workers
from .api.contexts import Context, ToolContext
from .api.snapshots import wake_of
from .api.transaction import Transaction, as_change
from .api.user_tasks import UserTasks

if TYPE_CHECKING:
    from .workers.pool import Pool

_LOOP_ENDED: Final = (
    "The harness stopped when its event loop's tasks were cancelled, as they are at the end of asyncio.run(). "
    "Unfinished work is stored. Open it in the loop that uses it: `async with harness:`."
)


@dataclass(frozen=True, slots=True)
class Options:
    """All that outlasts a session."""

    storage: Storage
    registry: Registry
    settings: Settings
    clock: Clock
    partition: int | None
    cache_bytes: int
    restart_limit: int
    on_report: Callable[[Report], object] | None
    shown_errors: tuple[type[BaseException], ...]
    environment: EnvironmentFactory | None
    deps: Callable[[], Any]
    workers: Workers
    closes_providers: bool = True


async def close_all(closers: Iterable[Callable[[], Awaitable[object]]]) -> None:
    """One that fails is logged, and keeps no other open."""
    for close in closers:
        try:
            await close()
        except Exception:
            log.exception("Closing %r failed", getattr(close, "__self__", close))


class Session:
    _life: "asyncio.Task[None]"

    def __init__(self, options: Options) -> None:
        self._options = options
        line = self._line = Line(
            options.storage, options.clock, options.partition, options.cache_bytes // 3, self._halt
        )
        tree = Tree()
        self._runtime = Runtime(line, tree, options.restart_limit, options.on_report, options.shown_errors)
        contexts = Contexts(line, options.cache_bytes * 2 // 3)
        self.kernel = Kernel(
            self._runtime,
            line,
            tree,
            Inbox(tree, options.registry),
            contexts,
            Sweeper(line),
            options.registry,
            options.settings,
            self,
        )
        tree.kinds = {kind.name: kind for kind in (Runs(self.kernel), ToolCalls(self.kernel), Compactions(self.kernel))}
        line.system = ActorSystem(AsyncioBase(line.poison, self._refuse), transientUnique=True)
        self._actors = line.system._systemBase
        line.ledger = line.system.createActor(partial(Ledger, line))
        self._runtime.supervisor = line.system.createActor(partial(RootSupervisor, self._runtime))
        line.feed.subscribe(self._follow_agents)
        self.opened_extensions: list[Extension] = []
        self._pool: Pool | None = None
        self._quiet = asyncio.Event()
        self._grace: asyncio.Future[float] = line.loop.create_future()
        """Set to begin the end."""
        self.ended = asyncio.Event()

    async def begin(self) -> None:
        """Takes the lock and reconciles the store. No task runs yet."""
        await self._options.storage.open()
        self._line.bind()
        self._start_living()
        try:
            await require_complete(self._options.storage)
            await self._line.restore_counters()
            if self._options.workers.listen is not None:
                await self._workers().listen()
            for extension in self._options.registry.extensions.values():
                self.add_tasks(extension)
            # Until the supervisor follows the store, a task that started would have nobody to run it.
            self.kernel.tree.starting = False
            self.tell(Begin(await reconcile(self._runtime)))
            self.kernel.tree.starting = True
            await asyncio.sleep(0)
        except BaseException:
            if self._life.cancelled() and not self.ended.is_set():  # Before its first step, so it freed nothing.
                self._start_living()
            await self.end(0)
            raise

    def add_tasks(self, extension: Extension) -> None:
        for definition in extension.tasks:
            self.kernel.tree.kinds[definition.name] = UserTasks(self.kernel, definition, self._options.deps)
        self._unblock(list(self._runtime.blocked))

    def _follow_agents(self, commit: Publication) -> None:
        """Work that waits for a model or an extension may no longer need it."""
        for event in commit.events:
            if type(event) is DocumentChanged and event.name == AGENT:
                self._unblock([each for each in self._runtime.blocked if keys.conversation_of(each) == event.owner])

    def _unblock(self, task_ids: list[str]) -> None:
        self._runtime.code_changes += 1
        for task_id in task_ids:
            del self._runtime.blocked[task_id]
        if task_ids:
            self.tell(KindsChanged(sorted(task_ids)))

    def resume(self) -> None:
        self.tell(Resume())
        self.kernel.sweeper.start()

    def tell(self, message: object) -> None:
        self._line.system.tell(self._runtime.supervisor, message)

    async def end(self, grace: float) -> None:
        """Goes on to the end even if the caller is cancelled."""
        if not (self._life.done() or self._line.inherited):
            self._line.require_own_loop()
            self._start_ending(grace)
            await asyncio.shield(self._life)

    def _start_living(self) -> None:
        self._life = self._line.loop.create_task(self._live(), context=contextvars.Context())

    def _start_ending(self, grace: float) -> None:
        if not self._grace.done():
            self._grace.set_result(grace)

    async def _live(self) -> None:
        """A task as long as the session, which so hears when all of the loop's tasks are cancelled."""
        try:
            await self._wind_down(await self._grace)
        except asyncio.CancelledError:
            # Models and tools were cancelled too. That is the program's end, and must not be stored as their failure.
            if self._line.error is None:
                self._line.end(HarnessClosed(_LOOP_ENDED))
        self._actors.shutdown()
        if not self._line.inherited:
            await self._release()

    async def _wind_down(self, grace: float) -> None:
        line = self._line
        if not line.poisoned:
            self.tell(Close(grace, self._quiet))
            await self._quiet.wait()
        if not line.poisoned:
            line.end(HarnessClosed("The harness was closed. Unfinished work is stored, and resumes when it opens."))
            drain = Drain(asyncio.Event())
            line.system.tell(line.ledger, drain)
            await drain.done.wait()

    async def _release(self) -> None:
        options = self._options
        closers = [each.close for each in reversed(self.opened_extensions)]
        # First, so that no isolated call outlives the store's lock.
        workers = [] if self._pool is None else [self._pool.leave]
        closers += [each.close for each in options.settings.providers.values() if options.closes_providers]
        try:
            await close_all([*workers, self.kernel.sweeper.close, options.storage.close, *closers])
        finally:
            self._line.unbind()
            self.ended.set()

    def _halt(self) -> None:
        """The line is poisoned. Nothing more may run, and the lock is let go for whoever opens the store next."""
        self._runtime.report(Report("poisoned", str(self._line.error), None, self._line.failure()))
        self._line.loop.call_soon(self._actors.shutdown)
        self._quiet.set()
        self._start_ending(0)

    def _refuse(self, message: object) -> None:
        if isinstance(message, Commit | ToConversation):
            lost = RepertoryError("The conversation's actor failed before the commit was admitted. Try again.")
            message.refuse(lost if self._line.error is None else self._line.failure())
        elif isinstance(message, Drain):
            message.done.set()

    # What the kernel's tasks need from this floor.

    def context(self, scope: Scope, hook: str) -> Context[Any]:
        turns = (scope.turn.task.state or {}).get("turns", 0)
        return Context(scope, self._options.deps(), str(turns) if scope.began_with is None else f"{turns} {hook}")

    def change(self, scope: Scope, change: Callable[[Transaction], object]) -> Callable[[Draft], object]:
        return as_change(self.kernel, change, scope.conversation.id, scope.turn.task.id)

    async def tool_context(self, scope: Scope, call: Call, output: ToolOutput, hook: str | None) -> ToolContext[Any]:
        task, wake = scope.turn.task, None
        if task.wake is not None and hook == task.state.get("parked"):  # A wake is only for the code that slept.
            wake = await self._line.read(lambda tx: wake_of(tx, self._runtime, task))
        stage = "abort" if task.abort and scope.began_with is None else f"abort {hook}" if task.abort else hook
        return ToolContext(scope, self._options.deps(), wake, call, output, self._options.environment, stage)

    def worker_for(self, tool: Tool, turn: Turn) -> AbstractAsyncContextManager[RunTool]:
        self._line.check()
        return self._workers().lease(tool, turn)

    def _workers(self) -> "Pool":
        if self._pool is None:
            from .workers.pool import Pool  # Only those who use workers pay for importing them.

            self._pool = Pool.join(self._options.workers)
        return self._pool
