"""Running a tool whose intent is stored: through its wrappers, within its timeout, here or on a worker."""

import asyncio
from functools import partial
from typing import Any

from ..ledger.draft import Draft
from ..supervision.task_actor import CANCEL_GRACE
from ..supervision.turn import Turn
from ..system.effects import call_user_code
from .extension import Tool
from .kernel import RunTool, Scope, wrapped
from .model import Call


class TimedOut(TimeoutError):
    """The tool's own `timeout` passed, as against a `TimeoutError` that its code raised."""


async def invoke(scope: Scope, tool: Tool, ctx: Any, call: Call) -> Any:
    """What the tool, or its outermost wrapper, returns. Raises what they raise, or `TimedOut`."""
    if tool.isolation is None and not (tool.timeout or scope.setup.tool_wrappers or "queued" in scope.turn.task.state):
        return await _run_in_process(tool, ctx, call)
    if tool.isolation is None:
        return await _start(scope, tool, ctx, call, partial(_run_in_process, tool))
    async with scope.kernel.surface.worker_for(tool, scope.turn) as run:
        return await _start(scope, tool, ctx, call, run)


async def _start(scope: Scope, tool: Tool, ctx: Any, call: Call, run: RunTool) -> Any:
    task = scope.turn.task

    def leave_queue(tx: Draft) -> None:
        tx.edit_task(task.id).state = {"replay": task.state["replay"]}

    async def limited(call: Call) -> Any:
        if not tool.timeout:
            return await run(ctx, call)
        part = scope.turn.part()
        return await _within(tool.timeout, run(ctx._under(part), call), part)

    if "queued" in task.state:
        await scope.turn.commit(leave_queue, kernel=True)

    wrappers = [wrapper for name, wrapper in scope.setup.tool_wrappers if name in (tool.name, "*")]
    return await wrapped(wrappers, ctx, limited)(call)


async def _run_in_process(tool: Tool, ctx: Any, call: Call) -> Any:
    assert not isinstance(call.arguments, str)
    return await call_user_code(tool.function, **tool.bind(ctx, call.arguments))


class _Exited(Exception):
    """Carries a `SystemExit` out of a task, where it would end the event loop."""


async def _within(seconds: float, work: Any, part: Turn) -> Any:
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
