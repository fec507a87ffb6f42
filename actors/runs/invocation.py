"""Running a tool whose intent is stored: through its wrappers, within its timeout, here or on a worker."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ..api.contexts import ToolContext
from ..conversations.states import CallState
from ..definitions.extension import Tool
from ..definitions.model import Call
from ..definitions.workers import Workers
from ..engine import Attempt
from ..supervision.task_actor import CANCEL_GRACE
from ..system.effects import call_user_code
from .hooks import wrapped

if TYPE_CHECKING:
    from ..workers.pool import Pool


class TimedOut(TimeoutError):
    """The tool's own `timeout` passed, as against a `TimeoutError` that its code raised."""


class Invoker:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._pool: Pool | None = None

    def pool(self) -> Pool:
        if self._pool is None:
            from ..workers.pool import Pool  # Only those who use workers pay for importing them.

            self._pool = Pool.join(self._workers)
        return self._pool

    async def close(self) -> None:
        if self._pool is not None:
            await self._pool.leave()

    async def invoke(self, attempt: Attempt, tool: Tool, ctx: ToolContext[Any], call: Call, state: CallState) -> Any:
        """What the tool, or its outermost wrapper, returns. Raises what they raise, or `TimedOut`."""
        if tool.isolation is None:
            return await _start(attempt, tool, ctx, call, state, partial(_run_in_process, tool))
        attempt.engine.ledger.check()
        async with self.pool().lease(tool, attempt) as run:
            return await _start(attempt, tool, ctx, call, state, run)


async def _start(
    attempt: Attempt,
    tool: Tool,
    ctx: ToolContext[Any],
    call: Call,
    state: CallState,
    run: Callable[..., Awaitable[Any]],
) -> Any:
    async def limited(call: Call) -> Any:
        own = ToolContext(
            ctx._attempt.part(), ctx.wake, ctx.print
        )  # A timeout ends it, and leaves the wrappers theirs.
        return await _within(tool.timeout, run(own, call), own._attempt)

    if state.queued:
        await attempt.update(lambda tx, task: replace(state, queued=False).save(task))
    wrappers = [wrapper for name, wrapper in attempt.code.tool_wrappers if name in (tool.name, "*")]
    return await wrapped(wrappers, ctx, limited if tool.timeout else partial(run, ctx))(call)


async def _run_in_process(tool: Tool, ctx: Any, call: Call) -> Any:
    assert not isinstance(call.arguments, str)
    return await call_user_code(tool.function, **tool.bind(ctx, call.arguments))


class _Exited(Exception):
    """Carries a `SystemExit` out of a task, where it would end the event loop."""


async def _within(seconds: float | None, work: Any, part: Attempt) -> Any:
    """Unlike `asyncio.timeout`, it also gives up on code that swallows its cancellation."""

    async def contained() -> Any:
        try:
            return await work
        except SystemExit as error:
            raise _Exited(error) from None

    running = asyncio.ensure_future(contained())
    try:
        await asyncio.wait([running], timeout=seconds)
        if running.done():
            return running.result()
    except _Exited as exited:
        raise exited.args[0] from None
    finally:
        part.revoked = not running.done()
        if running.cancel():
            running.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.wait([running], timeout=CANCEL_GRACE)
    raise TimedOut
