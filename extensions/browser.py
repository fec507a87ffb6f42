"""Tools that run in the user's browser."""

from datetime import timedelta
from typing import Final

from ..actors import Sleep, ToolContext, ToolError

BROWSER_SIGNAL: Final = "browser"
"""Its value has the `output` or the `error`, as text."""


def in_browser(ctx: ToolContext, *, timeout: float | timedelta | None = None) -> Sleep | str:
    """What a tool returns to park its call until a front end has run it. The tool needs `replay="safe"`."""
    if ctx.wake is None:
        return Sleep(timeout, signal=BROWSER_SIGNAL)
    if ctx.wake.reason == "deadline":
        raise ToolError("The user's browser gave no result in time.")
    if "error" in ctx.wake.value:
        raise ToolError(ctx.wake.value["error"])
    return str(ctx.wake.value["output"])
