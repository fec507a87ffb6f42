"""What a function's branches are waiting for. asyncio has no public way to ask, so this reads its tasks and frames."""

import asyncio
import gc
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from types import FunctionType, GeneratorType, MethodType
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
    roots: list[Any] = [*others, body]
    below: list[tuple[Any, list[asyncio.TimerHandle]]] = []
    locks_held: set[object] = set()
    locks_wanted = {}
    while below or roots:
        if not below and roots[-1].done():
            roots.pop()
            continue
        branch, timers = below.pop() if below else (roots.pop(), [])
        if branch in seen:
            continue
        seen.add(branch)
        if branch.done():
            ready = branch
        elif hasattr(branch, "_children"):  # It is a `gather`.
            below += [(each, timers) for each in _unfinished(branch._children)]
        elif not isinstance(branch, asyncio.Task):
            found.busy = branch
        elif (awaited := branch._fut_waiter) is None or awaited.done():  # type: ignore[attr-defined]
            (ready := body.get_loop().create_future()).set_result(None)
        else:
            stack = _Stack(branch)
            if timers := [*timers, *stack.timers]:
                found.timers[branch] = timers
            roots += stack.tasks
            locks_held.update(each for each in stack.locks if each is not stack.wanted_lock)
            below += [(task, timers) for group in stack.groups for task in group._tasks]
            if branch in in_calls or any(awaited is group._on_completed_fut for group in stack.groups):
                continue
            if stack.wanted_lock is not None:
                locks_wanted[stack.wanted_lock] = awaited
            else:
                below += [(each, timers) for each in _unfinished(stack.joined) or [awaited]]
    # A lock that none of its own branches holds is freed from outside, which would wake no parked function.
    foreign = next((waiter for lock, waiter in locks_wanted.items() if lock not in locks_held), None)
    return Survey(ready or found.busy or foreign, found.timers)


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


class _Stack:
    """What the frames of a suspended task hold and wait for."""

    def __init__(self, branch: Branch) -> None:
        self.joined: Iterable[Any] = ()
        self.wanted_lock: object = None
        self._timer: object = None
        held: list[Any] = []
        coroutine: Any = branch.get_coro()
        while hasattr(coroutine, "cr_await") and not self._is_asyncios_own_wait(coroutine.cr_frame, held):
            held += gc.get_referents(coroutine)
            coroutine = coroutine.cr_await
        blocks = list(_entered_blocks(held))
        self.tasks = [each for each in held if isinstance(each, asyncio.Task)]
        self.locks = [each for each in blocks if isinstance(each, asyncio.Lock | asyncio.Semaphore)]
        self.groups: list[Any] = [each for each in (*held, *blocks) if isinstance(each, asyncio.TaskGroup)]
        limits: list[Any] = [each for each in (*held, *blocks) if isinstance(each, asyncio.Timeout)]
        timers = self._timer, *(each._timeout_handler for each in limits)
        self.timers = [each for each in timers if isinstance(each, asyncio.TimerHandle)]

    def _is_asyncios_own_wait(self, frame: Any, held: Iterable[object]) -> bool:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if (module, function) == ("asyncio.locks", "acquire"):
            self.wanted_lock = frame.f_locals["self"]
            return True
        if module != "asyncio.tasks":
            return False
        names = frame.f_locals
        if function == "_wait":
            self.joined = names["fs"]
        elif function == "wait_for" and "waiter" in names:  # From Python 3.12, it is a `timeout` block.
            self.joined = [names["fut"]]
        elif function == "_wait_for_one":
            names = _state_of_as_completed(names, held)
            self.joined = names.get("todo", ())
        else:
            return False
        self._timer = names.get("timeout_handle")
        return True


def _entered_blocks(held: Iterable[Any]) -> Iterator[object]:
    """The managers of open `async with` blocks. From Python 3.14, a frame holds the function and its `self` apart."""
    for each, following in pairwise([*held, None]):
        if isinstance(each, MethodType | FunctionType) and each.__name__ == "__aexit__":
            yield getattr(each, "__self__", following)


def _state_of_as_completed(names: Mapping[str, Any], held: Iterable[object]) -> Mapping[str, Any]:
    if "self" in names:  # From Python 3.13, it is a class.
        return {name.lstrip("_"): value for name, value in vars(names["self"]).items()}
    frames = (each.gi_frame for each in held if isinstance(each, GeneratorType) and each.gi_frame)
    return next((each.f_locals for each in frames if each.f_locals.get("done") is names["done"]), {})
