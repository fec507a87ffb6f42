"""The user's browser: tools that run in it, and what its page shows."""

import json
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from typing import Any, Final

from ..actors import Context, Document, Extension, Request, Sleep, ToolContext, ToolError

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


@dataclass
class Page:
    """What an AG-UI client sent beside its newest message or result. Its user can make it say anything."""

    context: list[dict[str, Any]] = field(default_factory=list)
    """Each has a `description` and a `value`."""
    state: Any = None


PAGE: Final = Document("browser.page", Page)


class PageContext(Extension):
    """Has the server keep an AG-UI client's `context` and `state`, and shows them to the model as the user's words."""

    def __init__(self) -> None:
        super().__init__("page", before_request=self._show)

    @staticmethod
    async def of(ctx: Context[Any]) -> Page:
        """The newest `context` and `state` of this conversation, for a tool or a hook."""
        return await ctx.document(PAGE)

    async def _show(self, ctx: Context[Any], request: Request) -> Request | None:
        users = [place for place, each in enumerate(request.messages) if each.role == "user"]
        if ctx.summarizing or not users or (page := await self.of(ctx)) == Page():
            return None
        messages, shown = list(request.messages), json.dumps(asdict(page), ensure_ascii=False)
        newest = messages[users[-1]]
        messages[users[-1]] = replace(newest, text=f"{newest.text}\n\n[The user's page now shows: {shown}]")
        return replace(request, messages=tuple(messages))
