"""The life of an `Engine`, from the store's lock to its release. Every store is opened here, in one of three modes."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from functools import partial
from typing import Final

from thespian.actors import ActorSystem

from ..storage import Reader, keys
from ..storage.protocol import snapshot_of
from ..storage.transfer import require_complete
from .api.missing_guards import remember_guards
from .conversations.records import AGENT
from .definitions.config import Config, Report
from .definitions.extension import Extension
from .engine import Engine
from .errors import HarnessClosed
from .ledger.actor import LedgerActor
from .ledger.documents import DocumentChanged
from .ledger.feed import Publication, log
from .ledger.messages import Commit, Drain
from .runs.compaction import Compactions
from .runs.handlers import Handlers
from .runs.relays import Asks, Relays
from .runs.run import Runs
from .runs.schedules import Schedules
from .runs.tool_call import ToolCalls
from .runs.user_tasks import UserTasks
from .supervision.recovery import reconcile
from .supervision.root import Close, Resume, RootSupervisor, Unblocked
from .system.base import AsyncioBase
from .tasks.messages import mend_home
from .tasks.placing import store_placement, stored_placement

_LOOP_ENDED: Final = (
    "The harness stopped when its event loop's tasks were cancelled, as they are at the end of asyncio.run(). "
    "Unfinished work is stored. Open it in the loop that uses it: `async with harness:`."
)


async def close_all(closers: Iterable[Callable[[], Awaitable[object]]]) -> None:
    """One that fails is logged, and keeps no other open."""
    for close in closers:
        try:
            await close()
        except Exception:
            log.exception("Closing %r failed", getattr(close, "__self__", close))


class Opening:
    _life: "asyncio.Task[None]"

    def __init__(self, config: Config, close_code: Callable[[], Awaitable[None]]) -> None:
        """`close_code` is called last, when no more of the app's code will run."""
        engine = self.engine = Engine(config, self._halt)
        ledger = self._ledger = engine.ledger
        self._reconciled = False
        self._calls, self._schedules = ToolCalls(engine), Schedules(engine)
        kinds = Runs(engine), self._calls, Compactions(engine), Handlers(engine), Relays(engine), Asks(engine)
        engine.kinds |= {kind.name: kind for kind in (*kinds, self._schedules)}
        ledger.system = ActorSystem(AsyncioBase(ledger.poison, self._refuse), transientUnique=True)
        ledger.address = ledger.system.createActor(partial(LedgerActor, ledger))
        ledger.feed.listeners[AGENT] = self._follow_agents
        self._actors = ledger.system._systemBase
        self._snapshot = AsyncExitStack()
        self._close_code = close_code
        self._quiet = asyncio.Event()
        self._grace: asyncio.Future[float] = ledger.loop.create_future()
        """Set to begin the end."""
        self.ended = asyncio.Event()

    async def begin(self) -> None:
        """Takes the lock and, to run the store, reconciles it. No task runs yet."""
        config = self.engine.config
        await config.storage.open()
        self._ledger.bind()
        config.registry.listeners.append(self._installed)
        self._start_living()
        try:
            reader: Reader = config.storage
            if config.mode == "read":
                reader = await self._snapshot.enter_async_context(snapshot_of(reader))
            await require_complete(reader)
            await self._ledger.load(reader)
            if config.partitions is not None:
                await self._ledger.commit(partial(store_placement, config.partitions.placement))
            self.engine.tree.placement = await self._ledger.read(stored_placement)
            for extension in config.registry.extensions.values():
                self._add_tasks(extension)
            if config.mode != "read":
                await self._remember_guards()
            if config.mode == "run":
                await self._supervise()
        except BaseException:
            if self._life.cancelled() and not self.ended.is_set():  # Before its first step, so it freed nothing.
                self._start_living()
            await self.end(0)
            raise

    async def _supervise(self) -> None:
        engine = self.engine
        if engine.config.workers.listen is not None:
            await self._calls.invoker.pool().listen()
        await self._ledger.commit(mend_home, insistent=True)
        recovered = await reconcile(engine)
        engine.supervisor = self._ledger.system.createActor(partial(RootSupervisor, engine))
        engine.tell_supervisor(recovered)
        engine.tree.starting = True
        await asyncio.sleep(0)

    async def reconcile_schedules(self) -> None:
        """In a cluster, they all live in the first partition."""
        if self.engine.supervisor is not None and not self.engine.config.partition:
            await self._schedules.load()
            self._reconciled = True
            await self._ledger.commit(self._schedules.reconcile, insistent=True)

    def resume(self) -> None:
        if self.engine.supervisor is not None:
            self.engine.tell_supervisor(Resume())
            self.engine.sweeper.start()

    def _add_tasks(self, extension: Extension) -> None:
        for each in extension.tasks:
            if each.name in self.engine.kinds:
                self.engine.kinds[each.name].close()
            self.engine.kinds[each.name] = UserTasks(self.engine, each)
        if extension.schedules and self._reconciled:
            self._ledger.commit(self._schedules.reconcile, insistent=True).add_done_callback(asyncio.Future.exception)
        self._unblock(list(self.engine.holds.blocked))

    def _installed(self, extension: Extension) -> None:
        self._add_tasks(extension)
        if extension.hooks["before_input"] and self.engine.supervisor is not None and self._ledger.error is None:
            # It fails only if the harness stops, which is reported anyway.
            self._remember_guards().add_done_callback(asyncio.Future.exception)

    def _remember_guards(self) -> "asyncio.Future[None]":
        return self._ledger.commit(partial(remember_guards, self.engine), needs=[keys.GUARDS], insistent=True)

    def _follow_agents(self, commit: Publication) -> None:
        """Work that waits for a model or an extension may no longer need it."""
        for event in commit.events:
            if type(event) is DocumentChanged and event.name == AGENT:
                self._unblock([each for each in self.engine.holds.blocked if keys.conversation_of(each) == event.owner])

    def _unblock(self, task_ids: list[str]) -> None:
        self.engine.holds.code_changes += 1
        for task_id in task_ids:
            del self.engine.holds.blocked[task_id]
        if task_ids:
            self.engine.tell_supervisor(Unblocked(sorted(task_ids)))

    async def end(self, grace: float) -> None:
        """Goes on to the end even if the caller is cancelled."""
        if not (self._life.done() or self._ledger.inherited):
            self._ledger.require_own_loop()
            self._start_ending(grace)
            await asyncio.shield(self._life)

    def _start_living(self) -> None:
        self._life = self._ledger.loop.create_task(self._live(), context=contextvars.Context())

    def _start_ending(self, grace: float) -> None:
        if not self._grace.done():
            self._grace.set_result(grace)

    async def _live(self) -> None:
        """A task as long as the opening, which so hears when all of the loop's tasks are cancelled."""
        try:
            await self._wind_down(await self._grace)
        except asyncio.CancelledError:
            # Models and tools were cancelled too. That is the program's end, and must not be stored as their failure.
            if self._ledger.error is None:
                self._ledger.end(HarnessClosed(_LOOP_ENDED))
        self._actors.shutdown()
        if not self._ledger.inherited:
            await self._release()

    async def _wind_down(self, grace: float) -> None:
        ledger = self._ledger
        if not ledger.poisoned and self.engine.supervisor is not None:
            self.engine.tell_supervisor(Close(grace, self._quiet))
            await self._quiet.wait()
        if not ledger.poisoned:
            ledger.end(HarnessClosed("The harness was closed. Unfinished work is stored, and resumes when it opens."))
            ledger.system.tell(ledger.address, drain := Drain(asyncio.Event()))
            await drain.done.wait()

    async def _release(self) -> None:
        engine = self.engine
        engine.config.registry.listeners.remove(self._installed)
        for kind in engine.kinds.values():
            kind.close()
        try:  # The workers go first, so that no isolated call outlives the store's lock.
            await close_all([self._calls.invoker.close, engine.sweeper.close, self._snapshot.aclose])
            await close_all([engine.model_contexts.close, engine.config.storage.close, self._close_code])
        finally:
            self._ledger.unbind()
            self.ended.set()

    def _halt(self) -> None:
        """The Ledger is poisoned. Nothing more may run, and the lock is let go for whoever opens the store next."""
        self.engine.config.report(Report("poisoned", str(self._ledger.error), None, self._ledger.failure()))
        self._ledger.loop.call_soon(self._actors.shutdown)
        self._quiet.set()
        self._start_ending(0)

    def _refuse(self, message: object) -> None:
        """Answers a message whose actor is gone."""
        if isinstance(message, Commit) and self._ledger.error is not None:
            message.refuse(self._ledger.failure())
        elif isinstance(message, Drain):
            message.done.set()
