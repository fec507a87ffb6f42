"""What a function's branches are waiting for. asyncio has no public way to ask, so this reads its tasks and futures."""

import asyncio
import gc
from collections.abc import Container
from types import MethodType
from typing import Any


def first_busy(body: "asyncio.Task[Any]", idle: Container[object]) -> "asyncio.Future[Any] | None":
    """None if every branch, through `gather` and task groups, waits for one of the `idle` futures.

    Otherwise a future after which that may have changed. It is done already if a branch is about to run.
    """
    branches: list[Any] = [body]
    while branches:
        branch = branches.pop()
        if branch.done():
            return branch  # type: ignore[no-any-return]
        if not isinstance(branch, asyncio.Task):
            if hasattr(branch, "_children"):  # It is a `gather`.
                branches += [each for each in branch._children if not each.done()] or branch._children
            elif branch not in idle:
                return branch  # type: ignore[no-any-return]
            continue
        if (awaited := branch._fut_waiter) is None:  # type: ignore[attr-defined]
            (ready := body.get_loop().create_future()).set_result(None)
            return ready
        blocks = _blocks_around(branch)
        if any(isinstance(each, asyncio.Timeout) for each in blocks):
            return branch  # Its timer is in memory only.
        groups: list[Any] = [each for each in blocks if isinstance(each, asyncio.TaskGroup)]
        members = [task for group in groups for task in group._tasks]
        ending = members and any(awaited is group._on_completed_fut for group in groups)
        branches += members if ending else [*members, awaited]
    return None


def _blocks_around(task: "asyncio.Task[Any]") -> list[object]:
    """Among these are the managers of the `async with` blocks that it is inside."""
    found: list[object] = []
    coroutine: Any = task.get_coro()
    while hasattr(coroutine, "cr_await"):
        found += [
            getattr(each, "__self__", None) if type(each) is MethodType else each
            for each in gc.get_referents(coroutine)
        ]
        coroutine = coroutine.cr_await
    return found
