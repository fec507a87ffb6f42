"""What a function's branches are waiting for. asyncio has no public way to ask, so this reads its tasks and frames."""

import asyncio
import gc
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from types import GeneratorType, MethodType
from typing import Any, TypeAlias

Branch: TypeAlias = "asyncio.Task[Any]"


@dataclass(slots=True)
class Survey:
    busy: "asyncio.Future[Any] | None" = None
    """None if every branch is inside a journalled call, or only waits for other branches.

    Otherwise a future after which that may have changed. It is done already if a branch is about to run.
    """
    timers: dict[Branch, list[asyncio.TimerHandle]] = field(default_factory=dict)
    """Python's own timeouts around each branch that has any. They are in memory only."""


def survey(body: Branch, others: Iterable[Branch], in_calls: Container[Branch]) -> Survey:
    """Follows `gather`, task groups, `wait`, `wait_for` and `as_completed` down from the body and the other roots."""
    found, seen, ready = Survey(), set(), None
    loose: list[Any] = [*others, body]
    below: list[tuple[Any, list[asyncio.TimerHandle]]] = []
    while below or loose:
        if not below and loose[-1].done():
            loose.pop()
            continue
        branch, timers = below.pop() if below else (loose.pop(), [])
        if branch in seen:
            continue
        seen.add(branch)
        if branch.done():
            ready = branch
            continue
        if not isinstance(branch, asyncio.Task):
            if hasattr(branch, "_children"):  # It is a `gather`.
                below += [(each, timers) for each in _unfinished(branch._children)]
            else:
                found.busy = branch
            continue
        awaited = branch._fut_waiter  # type: ignore[attr-defined]
        if awaited is None or awaited.done():
            (ready := body.get_loop().create_future()).set_result(None)
            continue
        held, joined, timer = _held_by(branch)
        groups: list[Any] = [each for each in held if isinstance(each, asyncio.TaskGroup)]
        limits: list[Any] = [each for each in held if isinstance(each, asyncio.Timeout)]
        own = filter(None, [timer, *(each._timeout_handler for each in limits)])
        if timers := [*timers, *(each for each in own if isinstance(each, asyncio.TimerHandle))]:
            found.timers[branch] = timers
        loose += [each for each in held if isinstance(each, asyncio.Task)]
        below += [(task, timers) for group in groups for task in group._tasks]
        if branch not in in_calls and not any(awaited is group._on_completed_fut for group in groups):
            below += [(each, timers) for each in _unfinished(joined) or [awaited]]
    return Survey(ready or found.busy, found.timers)


def expire(timers: Iterable[asyncio.TimerHandle]) -> None:
    """Lets the nearest of these timeouts pass now."""
    if nearest := min(timers, key=asyncio.TimerHandle.when, default=None):
        nearest._run()
        nearest.cancel()


def joiner_of(branch: Branch) -> object:
    """Stands for the `gather` or task group that awaits it, if nothing else does. Those heed no order of returns."""
    match [callback for callback, _ in branch._callbacks or ()]:
        case [only] if getattr(only, "__name__", "") in ("_done_callback", "_on_task_done"):
            return only
    return None


def _unfinished(futures: Iterable[Any]) -> list[Any]:
    """Or, if all are finished, all: whoever waits for them is about to run."""
    futures = list(futures)
    return [each for each in futures if not each.done()] or futures


def _held_by(branch: Branch) -> tuple[list[object], Iterable[Any], Any]:
    """What its frames hold, with the managers of `async with` blocks; the tasks that it joins; and their timer."""
    held: list[object] = []
    coroutine: Any = branch.get_coro()
    while hasattr(coroutine, "cr_await"):
        held += [each.__self__ if type(each) is MethodType else each for each in gc.get_referents(coroutine)]
        if (frame := coroutine.cr_frame).f_globals is vars(asyncio.tasks):
            names = frame.f_locals
            if frame.f_code.co_name == "_wait":
                return held, names["fs"], names["timeout_handle"]
            if frame.f_code.co_name == "wait_for" and "waiter" in names:  # From Python 3.12, it is a `timeout` block.
                return held, [names["fut"]], names["timeout_handle"]
            if frame.f_code.co_name == "_wait_for_one":
                state = _state_of_as_completed(names, held)
                return held, state.get("todo", ()), state.get("timeout_handle")
        coroutine = coroutine.cr_await
    return held, (), None


def _state_of_as_completed(names: dict[str, Any], held: Iterable[object]) -> dict[str, Any]:
    if "self" in names:  # From Python 3.13, it is a class.
        return {name.lstrip("_"): value for name, value in vars(names["self"]).items()}
    frames = (each.gi_frame for each in held if isinstance(each, GeneratorType) and each.gi_frame)
    return next((dict(each.f_locals) for each in frames if each.f_locals.get("done") is names["done"]), {})
