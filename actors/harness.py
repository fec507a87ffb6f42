"""The harness: a store, and all that runs on it."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable, Mapping, Sequence
from datetime import datetime
from types import TracebackType
from typing import Any, Generic, NamedTuple, NoReturn, Self, TypeAlias

from typing_extensions import TypeVar

from ..storage import Durability, Entry, Json, Storage, keys, storage_for
from ..storage.transfer import Progress
from .api import inputs
from .api.actors import ActorHandle, actor_handle
from .api.conversation import Conversation, find, find_or_create
from .api.handles import Submission, TaskHandle, commit_from
from .api.operating import act
from .api.protocols import HarnessLike
from .api.schedules import ScheduleHandle, list_schedules
from .api.selections import Acted, Order
from .api.transaction import Transaction, as_change
from .conversations import pruning
from .conversations.events import ConversationCreated, ConversationDeleted, RunEnded, RunStarted, Streamed, ToolStarted
from .definitions.actors import Actor
from .definitions.agents import Agent, CompactionPolicy
from .definitions.checks import (
    HasId,
    checked_id,
    checked_metadata,
    checked_name,
    listed,
    require_number,
    require_plain_function,
    require_type,
)
from .definitions.config import Config, Report
from .definitions.documents import Document
from .definitions.environment import EnvironmentFactory
from .definitions.extension import Extension
from .definitions.model import Provider
from .definitions.registry import Registry
from .definitions.retries import RetryPolicy
from .definitions.tasks import Task
from .definitions.workers import Workers
from .engine import Engine
from .errors import DefinitionError, HarnessClosed, InvalidInput
from .ledger.documents import DocumentChanged
from .ledger.feed import Publication, log
from .opening import Opening, close_all
from .system.clock import Clock, SystemClock
from .views import listing
from .views.document import DocumentView
from .views.filters import Filter
from .views.frames import Frame
from .views.health import Health, health_of
from .views.history import list_work
from .views.idleness import until_idle
from .views.infos import ConversationInfo, TaskInfo
from .views.requests import SentRequest
from .views.rosters import list_actors, list_dead_letters
from .views.tasks import TasksView
from .views.timeline import Timeline, request_of, timeline_of
from .views.usage import UsageQuery, UsageSum, usage_of
from .views.watch import Watch, frames_of

Deps = TypeVar("Deps", default=Any)
Value = TypeVar("Value", default=Any)

Event: TypeAlias = (
    Entry | Streamed | ToolStarted | RunStarted | RunEnded | ConversationCreated | ConversationDeleted | DocumentChanged
)


class Harness(HarnessLike[Conversation, Submission, TaskHandle], Generic[Deps]):
    """Owns a store while it is open, and runs its conversations and tasks. Making one does no I/O.

    Args:
        store: A SQLite file, "memory:", "jsonl:DIR", "postgresql://…", or a `Storage`.
        providers: By the name that stands before the slash in `Agent.model`.
        agent: The default for whatever a conversation's own agent leaves open.
        deps: The app's own objects, handed on as `ctx.deps` and never stored. Also an attribute, to set at start-up.
        durability: "power", unless given: every commit survives a power cut. "process" trades that for speed.
        resume: With False, unfinished work waits for `resume()`, unless it is signalled. New work runs.
        environment: Builds `ctx.environment` from an agent's directory.
        workers: Where tools with `isolation="process"` run. By default, in a few processes on this machine.
        continue_after_failure: Whether queued inputs go on after a failed run, rather than wait for `retry()`.
        max_active_runs: A cap on runs that are executing. One that is parked, or awaits a subagent, does not count.
        restart_limit: The crashes without progress after which a task is given up.
        close_grace: Seconds that running tools get when the harness closes.
        lock_timeout: Seconds to wait for another writer to let go, as in a rolling deploy.
        on_report: Gets each fault that no caller is there to hear of. These are logged as well.
        shown_errors: Exception classes whose text a model or an HTTP caller may see. Of others, they see only the type.
        retired: The names of extensions, hooks and providers that are gone for good, so that no work waits for them.
        cache_bytes: Roughly the memory for committed records and model contexts. Long contexts may take ten times as
            much again, while they are in use.
        usage_by: The keys of metadata by which usage is summed, with values that even an erasure leaves. By default it
            is summed by all, and an erasure takes the values that no other conversation has.
        partition: Of a cluster's store, the part that this harness owns.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Storage,
        *,
        providers: Mapping[str, Provider] | None = None,
        extensions: Iterable[Extension] = (),
        agent: Agent | None = None,
        deps: Deps = None,  # type: ignore[assignment]
        durability: Durability | None = None,
        resume: bool = True,
        environment: EnvironmentFactory | None = None,
        workers: Workers = Workers(),  # noqa: B008
        retry: RetryPolicy = RetryPolicy(),  # noqa: B008
        compaction: CompactionPolicy = CompactionPolicy(),  # noqa: B008
        continue_after_failure: bool = False,
        max_active_runs: int | None = None,
        restart_limit: int = 5,
        close_grace: float = 5.0,
        lock_timeout: float = 0,
        on_report: Callable[[Report], object] | None = None,
        shown_errors: Iterable[type[BaseException]] = (),
        retired: Iterable[str] = (),
        usage_by: Iterable[str] | None = None,
        clock: Clock | None = None,
        cache_bytes: int = 32 * 1024 * 1024,
        partition: int | None = None,
    ) -> None:
        require_number("close_grace", close_grace, 0)
        require_number("lock_timeout", lock_timeout, 0)
        require_type("providers=", providers or {}, Mapping, '{"local": OpenAIChat(...)}')
        inputs.agent_data(agent)
        try:
            storage = storage_for(store, durability=durability, lock_timeout=lock_timeout, partition=partition)
        except ValueError as error:
            raise InvalidInput(str(error)) from None
        self.deps = deps
        self._config = Config(
            storage=storage,
            partition=partition,
            registry=Registry(agent or Agent(), retired),
            providers=dict(providers or {}),
            deps=lambda: self.deps,
            environment=environment,
            workers=workers,
            retry=retry,
            compaction=compaction,
            continue_after_failure=continue_after_failure,
            max_active_runs=max_active_runs,
            restart_limit=restart_limit,
            on_report=on_report,
            shown_errors=listed("shown_errors=", shown_errors),
            usage_by=None if usage_by is None else listed("usage_by=", usage_by),
            clock=clock or SystemClock(),
            cache_bytes=cache_bytes,
        )
        self._resume_on_open = resume
        self._close_grace = close_grace
        self._opening: Opening | None = None
        self._under_way: _OpenCall | None = None
        self._opened_extensions: list[Extension] = []
        self._app = self
        """In a cluster, each partition has a harness. The app's own then opens the extensions, and no store."""
        self._is_divided = False
        self._subscribers: tuple[Callable[[Event], object], ...] = ()
        for extension in listed("extensions=", extensions):
            if getattr(extension, "name", None) in self.extensions:
                raise DefinitionError(
                    f"Two extensions are named {extension.name!r}, and the second would drop the first with its "
                    "hooks. Make one of the two, or rename one."
                )
            self.install(extension)

    def __reduce__(self) -> NoReturn:
        raise TypeError("it holds the harness, which only its own process can use")

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self.close()

    async def open(self) -> None:
        """Takes the store's lock, and resumes unfinished work. A closed or poisoned harness can be opened again."""
        self._require_own_process()
        if self._under_way or self.is_open or self._is_divided:
            raise InvalidInput("This harness is open already. Open it once, and share it.")
        call = self._under_way = _OpenCall(asyncio.timeout(None), asyncio.Event())
        try:
            async with call.limit:
                await self._begin()
        except TimeoutError:
            if not call.limit.expired():
                raise
            raise HarnessClosed("The harness was closed while it was opening. No work was resumed.") from None
        finally:
            self._under_way = None
            call.over.set()

    async def close(self, grace: float | None = None) -> None:
        """Starts nothing new, gives running tools `grace` seconds, and leaves the rest to resume. It is no abort.

        An `open()` that is under way is cut short, and raises `HarnessClosed`.
        """
        require_number("grace", grace, 0, optional=True)
        if (call := self._under_way) is not None:
            if not call.limit.expired():
                call.limit.reschedule(0)
            await call.over.wait()
        if self._opening is not None:
            await self._opening.end(self._close_grace if grace is None else grace)

    @property
    def is_open(self) -> bool:
        """Whether it takes work: it has been opened, and has neither closed nor lost its store since."""
        return self._opening is not None and self._opening.engine.ledger.error is None

    async def wait_closed(self) -> None:
        """Returns once it has closed. Raises `HarnessPoisoned` if that is why."""
        self._require_own_process()
        if self._under_way is not None and not self.is_open:
            await self._under_way.over.wait()
        if (opening := self._opening) is not None:
            await opening.ended.wait()
            if opening.engine.ledger.poisoned:
                raise opening.engine.ledger.failure()

    def resume(self) -> Awaitable[None]:
        """Goes on with the work that `resume=False` held back. Awaiting it is optional."""
        self._engine().ledger.check()
        assert self._opening is not None
        self._opening.resume()
        return _Finished()

    async def run_until_idle(self, timeout: float | None = None) -> datetime | None:
        """Resumes all work, and returns once none can go on. Gives the time at which some next can, or None for never.

        What waits for a signal, a person or missing code has no such time. At the `timeout` it gives the present.
        """
        require_number("A timeout", timeout, 0, optional=True)
        await self.resume()
        return await until_idle(self._engine(), timeout)

    def install(self, extension: Extension, *, replace: bool = False) -> Awaitable[None]:
        """Adds an extension, or replaces the one of its name. Running calls finish on the old code.

        It takes effect at once, unless the harness is open and the extension has an `open` of its own: then await it.
        A mandatory extension is replaced only with `replace=True`.
        """
        if isinstance(extension, type):
            raise DefinitionError(f"{extension.__name__} is a class. Call it: {extension.__name__}(...).")
        if not isinstance(extension, Extension):
            raise DefinitionError(
                f"{extension!r:.80} is no extension. Wrap tools in one: Extension(name, tools=[...])."
            )
        for each in extension.tasks:
            if not isinstance(each, Task) or not each._phases:
                raise DefinitionError(f"Extension {extension.name}: {each!r} is not a task with a phase. Use @task.")
        present = self._config.registry.extensions.get(extension.name, extension)
        if present is not extension and present.mandatory and not replace:
            raise DefinitionError(
                f"The extension {extension.name!r} is mandatory, and this one would drop it with its hooks. "
                "To do that, pass replace=True."
            )
        app, registry = self._app, self._config.registry

        async def open_first() -> None:
            await app._open_extension(extension)
            registry.install(extension)

        if (app.is_open or app._is_divided) and extension not in app._opened_extensions:
            if type(extension).open is not Extension.open:
                return asyncio.ensure_future(open_first())
            if type(extension).close is not Extension.close:
                app._opened_extensions.append(extension)
        registry.install(extension)
        return _Finished()

    @property
    def extensions(self) -> Mapping[str, Extension]:
        """The installed extensions, by name. It is a copy, so use `install` to change them."""
        return dict(self._config.registry.extensions)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that say what the app does, for a test to build it on another store: `Harness(it, **options)`.

        Those that say where and how it is hosted are left out, such as `on_report`, `workers` and `clock`.
        """
        config = self._config
        names = ("environment", "retry", "compaction", "continue_after_failure", "max_active_runs", "shown_errors")
        return {
            "providers": dict(config.providers),
            "extensions": list(self.extensions.values()),
            "agent": Agent.from_data(config.registry.default),
            "deps": self.deps,
            "retired": sorted(config.registry.retired),
            **{name: getattr(config, name) for name in names},
        }

    async def conversation(
        self,
        name: str | None = None,
        *,
        create: bool = True,
        agent: Agent | None = None,
        metadata: Mapping[str, Json] | None = None,
        fork: HasId | str | None = None,
        at: HasId | str | None = None,
    ) -> Conversation:
        if not create:
            found = await find(self._engine, name or "")
            if not (metadata or fork or at):
                return found
            name = found.id
        entry_id = None if at is None else checked_id(at, "e")
        source = entry_id and keys.conversation_of(entry_id)
        if fork is not None:
            source = (await find(self._engine, fork)).id if isinstance(fork, str) else checked_id(fork, "c")
        return await find_or_create(self._engine, name, agent, metadata, (source, entry_id) if source else None)

    def conversations(
        self,
        *,
        metadata: Mapping[str, Json] | None = None,
        parent: HasId | str | None = None,
        after: HasId | str | None = None,
        reverse: bool = False,
    ) -> AsyncIterator[ConversationInfo]:
        after, tags = None if after is None else checked_id(after, "c"), checked_metadata(metadata)
        return listing.conversations(self._engine().ledger, tags, parent, after, reverse=reverse)

    def sleeping(
        self,
        signal: str,
        *,
        below: HasId | str | None = None,
        metadata: Mapping[str, Json] | None = None,
        after: HasId | str | None = None,
    ) -> AsyncIterator[TaskInfo]:
        """The tasks that sleep on a signal, by id.

        `below` keeps to a conversation and its subagents, and `metadata` to the conversations that have these values.
        """
        after = None if after is None else checked_id(after, "t")
        return listing.sleeping(self._engine(), signal, below, after, checked_metadata(metadata))

    async def inspect(
        self, below: HasId | str | None = None, *, after: str | None = None, limit: int | None = None
    ) -> listing.Inspection:
        return await listing.inspect_tasks(self._engine(), below, after, limit)

    def actor(self, actor: type[Actor[Value]] | str, key: str) -> ActorHandle[Value]:
        return actor_handle(self._engine, self._config.registry, actor, key)

    def schedule(self, name: str) -> ScheduleHandle:
        return ScheduleHandle(self._engine, checked_name(name, "A schedule's name"))

    async def health(self) -> Health:
        """Counts the work that has failed, is blocked or stalled, or waits for a person."""
        return await health_of(self._engine())

    async def commit(self, change: Callable[[Transaction], Value]) -> Value:
        """Runs `change(tx)` as one commit, and returns its result once that is stored."""
        return await commit_from(self._engine, as_change(self._engine(), change, None))

    async def document(self, document: Document[Value]) -> Value:
        return await self._engine().ledger.read(lambda tx: document._read(tx, document._owner(tx, None, None)))

    def watch_document(self, document: Document[Any] | str) -> Watch[Frame]:
        return frames_of(DocumentView(self._engine(), document, None))

    def watch_tasks(self) -> Watch[Frame]:
        return frames_of(TasksView(self._engine(), None))

    async def prune(
        self,
        *,
        tasks: pruning.Age = None,
        conversations: pruning.Age = None,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> pruning.Pruned:
        """Removes the tasks that ended, and the conversations last used, longer ago than these ages.

        An age is seconds or a `timedelta`. What unfinished work or a fork needs stays. The space is then given back,
        which holds up commits meanwhile.
        """
        engine = self._engine()
        return await pruning.prune(engine.ledger, engine.sweeper, tasks, conversations, dry_run, progress)

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Calls back with every event, in order, once it is stored. Returns a function that unsubscribes.

        The callback runs in the Ledger, so it must be quick. It stays subscribed when the harness is reopened.
        """
        require_plain_function("subscribe()", callback)

        def unsubscribe() -> None:
            self._subscribers = tuple(each for each in self._subscribers if each is not callback)

        self._subscribers += (callback,)
        return unsubscribe

    def _now(self) -> float:
        return self._config.clock.now()

    def _list(self, wanted: Filter) -> AsyncIterator[Any]:
        match wanted.subject:
            case "actors":
                return list_actors(self._engine(), wanted)
            case "dead_letters":
                return list_dead_letters(self._engine(), wanted)
            case "schedules":
                return list_schedules(self._engine(), wanted)
        return list_work(self._engine(), wanted)

    async def _act(self, order: Order, ids: Sequence[str]) -> Acted:
        return await act(self._engine(), order, ids)

    async def _timeline(self, run_id: str) -> Timeline:
        return await timeline_of(self._engine(), run_id)

    async def _sent_request(self, run_id: str, entry_id: str) -> SentRequest:
        return await request_of(self._engine(), run_id, entry_id)

    async def _usage(self, query: UsageQuery) -> list[UsageSum]:
        return await usage_of(self._engine().ledger, query, self._engine().config.usage_by)

    def _submission(self, checked: str) -> Submission:
        return Submission(self._engine, checked)

    def _task(self, checked: str) -> TaskHandle:
        return TaskHandle(self._engine, checked)

    async def _begin(self) -> None:
        if self._opening is not None:
            await self._opening.ended.wait()
        opening = Opening(self._config, self._close_code)
        opening.engine.ledger.feed.subscribe(self._tell_subscribers)
        await opening.begin()
        self._opening = opening
        try:
            await self._open_code()
            await opening.reconcile_schedules()
            for extension in self._config.registry.in_order() if self._config.mode == "run" else ():
                for each in extension.tasks:
                    await each.open(self)
        except BaseException:
            await opening.end(0)
            raise
        if self._resume_on_open:
            opening.resume()

    async def _open_code(self) -> None:
        if self._app is self:
            for extension in self._config.registry.in_order():
                await self._open_extension(extension)
            self._config.registry.require_wrapped_tools()

    async def _open_extension(self, extension: Extension) -> None:
        if extension not in self._opened_extensions:
            self._opened_extensions.append(extension)
            await extension.open(self)

    async def _close_code(self) -> None:
        if self._app is self:
            opened, self._opened_extensions = self._opened_extensions, []
            await close_all(
                [each.close for each in reversed(opened)] + [each.close for each in self._config.providers.values()]
            )

    def _tell_subscribers(self, commit: Publication) -> None:
        for callback in self._subscribers if self._app is self else (*self._app._subscribers, *self._subscribers):
            for event in commit.events:
                try:
                    callback(event)  # type: ignore[arg-type]
                except Exception:
                    log.exception("A subscriber raised")

    def _require_own_process(self) -> None:
        if self._opening is not None and self._opening.engine.ledger.inherited:
            raise self._opening.engine.ledger.failure()

    def _engine(self) -> Engine:
        self._require_own_process()
        if self._is_divided:
            raise InvalidInput(
                "This harness is a member of a cluster, whose conversations are spread over its hosts. "
                "Reach them through a Client, or from a tool, hook or task through its context."
            )
        if self._opening is None:
            raise HarnessClosed("The harness is not open. Use it inside `async with harness:`.")
        return self._opening.engine


class _OpenCall(NamedTuple):
    limit: asyncio.Timeout
    """It has no deadline, until `close()` sets one in the past."""
    over: asyncio.Event


class _Finished:
    """Work that is done already, for callers who await it and callers who do not."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()
