"""One run of a scenario: a store, and the harnesses that live and die on it."""

import asyncio
import contextlib
import inspect
import logging
import random
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, TypeVar

from ...actors import Clock, DefinitionError, Extension, Harness, Report
from ...storage import Batch, MemoryStorage, RepertoryError, StorageRejected, opened, verify
from .loop import LoopClock, SkippingLoop
from .requests import WatchedProvider
from .storage import Fault, FaultyStorage
from .witness import Witness

Result = TypeVar("Result")

WATCHER: Final = "repertory.testing"
"""The extension through which a trial sees tools start."""

_RESTART_SECONDS: Final = 0.001
_SETTLE_SECONDS: Final = 7 * 24 * 3600.0
_MOST_TURNS_AFTER: Final = 12
_BUSY_UNLESS: Final = {"running": "inline_waits", "completing": "live"}


class BrokenPromise(AssertionError):
    """The harness did what it promises never to do."""


class Hang(AssertionError):
    """The scenario would never end. The message holds the task tree."""


@dataclass(frozen=True, slots=True)
class Plan:
    fault_at: Callable[[int], Fault | None]
    """What befalls the trial's nth commit."""
    slow: bool
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For the harness's options."""


class Trial:
    """What a scenario gets. Its store, and whatever the scenario itself holds, outlive each crash."""

    def __init__(self, loop: SkippingLoop, seed: int, plan: Plan) -> None:
        self.seed = seed
        self.random = random.Random(seed)
        """For the scenario's own choices."""
        self.clock: Clock = LoopClock(loop)
        self.reports: list[Report] = []
        """All that went to `on_report`, but for the crashes themselves."""
        self.commits = 0
        self.crashes: list[str] = []
        """Where each crash so far struck."""
        self._loop = loop
        self._plan = plan
        self._timing = random.Random(f"timing {seed}")
        self._store = MemoryStorage()
        self._witness = Witness(lambda message: self._fail(BrokenPromise(message)), loop.time)
        self._failure: asyncio.Future[BaseException] = loop.create_future()
        self._life: _Life | None = None
        self._harness: Harness | None = None
        self._app: asyncio.Task[Any] | None = None

    async def run(self, app: Callable[[Harness], Awaitable[Result]], **options: Any) -> Result:
        """Opens `Harness(**options)` on the trial's store, and returns `await app(harness)`.

        After a crash it opens another, and runs `app` again from the top, as a restarted program would. It closes
        the harness once `app` has returned and all other work has ended or parked.
        """
        if self._app is not None:
            raise RuntimeError("A store has one writer. Await one trial.run() before you start the next.")
        if "clock" in options:
            raise TypeError("A trial has its own clock, which skips every wait. To let time pass, use asyncio.sleep().")
        while True:
            life = self._life = _Life(self)
            harness = self._harness = Harness(life, clock=self.clock, **self._watched(life, options))
            harness.subscribe(self._witness.shown)
            self._witness.acknowledged()
            work = asyncio.create_task(self._live(harness, app))
            self._app = work
            ends: list[asyncio.Future[Any]] = [work, life.death]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if crashed := life.dead:
                await _bury(harness, work)
            await harness.close(0)
            self._app = None
            await self._verify()
            if not crashed:
                return work.result()
            await asyncio.sleep(_RESTART_SECONDS)

    def crash(self) -> None:
        """Kills the open harness now."""
        if self._life is None or self._app is None:
            raise RuntimeError("No harness is open. Call trial.crash() from code that trial.run() runs.")
        self._life.where = "by trial.crash()"
        self._life.kill()

    def _watched(self, life: "_Life", options: dict[str, Any]) -> dict[str, Any]:
        def on_report(report: Report) -> None:
            if life.dead:
                return
            if report.kind == "poisoned" and life.rejecting:
                life.where = f"by the rejection of commit {self.commits} and those before it"
                life.kill()
            elif report.kind in ("poisoned", "damaged"):
                error = BrokenPromise(f"The store is sound, yet: {report.message}")
                error.__cause__ = report.error
                self._fail(error)
            else:
                self.reports.append(report)
                if (theirs := options.get("on_report")) is not None:
                    theirs(report)

        providers = options.get("providers") or {}
        watcher = Extension(WATCHER, wrap_tool={"*": self._witness.around_tool}, mandatory=True)
        return {
            **self._plan.defaults,
            **options,
            "providers": {name: WatchedProvider(each, self._witness.requested) for name, each in providers.items()},
            "extensions": [watcher, *options.get("extensions", ())],
            "on_report": on_report,
        }

    async def _live(self, harness: Harness, app: Callable[[Harness], Awaitable[Result]]) -> Result:
        await harness.open()
        while True:
            commits = self.commits
            try:
                result = await app(harness)
                break
            except StorageRejected:  # A client would try again.
                if self.commits == commits:
                    raise
        pause = _RESTART_SECONDS
        while harness.is_open and await self._is_working(harness):
            if pause > _SETTLE_SECONDS:
                self._stuck("The app has returned, but a task neither ends nor parks")
            await asyncio.sleep(pause)
            pause *= 2
        await harness.close()
        return result

    async def _is_working(self, harness: Harness) -> bool:
        rows = self._witness.rows
        for task in [row for key, row in rows.items() if key.startswith("task/")]:
            if task["status"] == "pending":
                now = await (await harness.task(task["id"])).info()
                if not (now.blocked or now.held):
                    return True
            elif task["status"] in _BUSY_UNLESS and not task.get(_BUSY_UNLESS[task["status"]]):
                return True
        return False

    async def _verify(self) -> None:
        async with opened(self._store):
            if problems := await verify(self._store):
                raise BrokenPromise("The store's rows disagree:\n" + "\n".join(map(str, problems)))

    def _fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_result(error)

    def _stuck(self, why: str) -> None:
        self._fail(Hang(f"{why}."))

    def _loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if error is not None and "handle" in context:
            self._fail(error)
        elif not (isinstance(error, RepertoryError) or loop.is_closed()):
            # A dead harness leaves errors that nobody collects, and a failed trial may leave tasks.
            loop.default_exception_handler(context)

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        return self._life is None or not (self._life.dead or self._life.rejecting or self._failure.done())

    async def _judge(self, scenario: Callable[["Trial"], Coroutine[Any, Any, object]]) -> BaseException | None:
        """Runs the scenario, and returns its first failure."""
        self._loop.on_stuck = self._stuck
        self._loop.set_exception_handler(self._loop_error)
        if not inspect.iscoroutine(playing := scenario(self)):
            raise DefinitionError("A scenario is written `async def scenario(trial)`, and awaits trial.run().")
        main = asyncio.create_task(playing)
        await asyncio.wait([main, self._failure], return_when=asyncio.FIRST_COMPLETED)
        if not self._failure.done():
            return asyncio.CancelledError() if main.cancelled() else main.exception()
        failure = self._failure.result()
        if isinstance(failure, Hang):
            waits = "\n".join(_awaits(self._app or main))
            failure = Hang(f"{failure} It waits at:\n{waits}\nThe task tree:\n{await self._task_tree()}")
        if self._life is not None:
            self._life.dead = True
        return failure

    async def _task_tree(self) -> str:
        if self._harness is None:
            return "No harness was opened."
        self._plan = Plan(lambda number: None, slow=False)
        try:
            return str(await asyncio.wait_for(self._harness.inspect(), 60))
        except (RepertoryError, TimeoutError) as error:
            return f"It cannot be read: {error!r}"


class _Life(FaultyStorage):
    """One harness's way to the store. Once dead it stays so, whatever its handlers and `finally` blocks go on to do."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial._store, delay=self._dawdle if trial._plan.slow else None)
        self.death: asyncio.Future[None] = trial._loop.create_future()
        self.where = ""
        self.rejecting = False
        self._trial = trial
        self._doomed = self._committing = self._uncertain = False

    def kill(self) -> None:
        if not self.dead:
            self.dead = True
            self._trial.crashes.append(self.where)
            self.death.set_result(None)

    async def open(self) -> None:
        await self._travel()
        await self.inner.open()

    async def close(self) -> None:
        if self._doomed:
            self.kill()
        await super().close()

    async def commit(self, batch: Batch) -> None:
        if self._committing or self._uncertain:
            after = "another was in flight" if self._committing else "the outcome of the last was uncertain"
            self._trial._fail(BrokenPromise(f"The harness began a commit while {after}."))
        if self._doomed:
            self.kill()
        self._committing = True
        try:
            await super().commit(batch)
        except Exception as error:
            self._uncertain = not isinstance(error, StorageRejected)
            raise
        finally:
            self._committing = False
        self._trial._witness.acknowledged()
        if self._doomed:
            self._die_in(self._trial._timing.randint(0, _MOST_TURNS_AFTER))

    def _die_in(self, turns: int) -> None:
        """What the acknowledgement sets off gets some way, or none, before the end."""
        if turns:
            self._trial._loop.call_soon(self._die_in, turns - 1)
        else:
            self.kill()

    def _fault_for(self, batch: Batch) -> Fault | None:
        trial = self._trial
        trial.commits += 1
        fault = trial._plan.fault_at(trial.commits)
        self.rejecting = fault == "reject"
        if fault is not None and not self.rejecting:
            rows = [key for key in batch if key.startswith(("conversation/", "entry/", "submission/", "task/"))]
            self.where = f"{fault}:{trial.commits} ({', '.join(rows[:6] or list(batch)[:6])})"
        self._doomed = fault == "after"
        return None if self._doomed else fault

    async def _store(self, batch: Batch) -> None:
        await super()._store(batch)
        self._trial._witness.stored(batch)

    async def _dawdle(self) -> None:
        if (luck := self._trial._timing.random()) < 0.5:
            await asyncio.sleep(0 if luck < 0.25 else luck / 50)


async def _bury(harness: Harness, work: "asyncio.Task[Any]") -> None:
    work.cancel()
    with contextlib.suppress(RepertoryError):  # A read tells it now that its store is gone, which stops its actors.
        await anext(harness.conversations(), None)
    await asyncio.gather(work, return_exceptions=True)


def _awaits(task: "asyncio.Task[Any]") -> Iterator[str]:
    """Where a task is suspended, outermost first."""
    step: Any = task.get_coro()
    while (frame := getattr(step, "cr_frame", None)) is not None:
        if frame.f_globals is not globals():
            yield f"  {frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
        step = step.cr_await
