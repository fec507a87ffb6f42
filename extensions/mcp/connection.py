"""One connection to an MCP server, from its handshake to its end."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Final, TypeAlias

from mcp import Client, types
from mcp.client import MCPMessage, SendNext
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from ...actors import ToolContext, ToolError, ToolResult
from .listing import usable_page
from .results import tool_result
from .transports import Connect, TooLarge, statuses

log: Final = logging.getLogger("repertory.mcp")

_IDEMPOTENCY_KEY: Final = "repertory/idempotency-key"
_AS_IT_CAME: Final = "repertory/result"
_LISTEN_AGAIN_SECONDS: Final = 1
_PROBE_SECONDS: Final = 10
_IDLE_SECONDS: Final = 300
_UNCERTAIN: Final = "the call may or may not have taken effect"

Offer: TypeAlias = Callable[[list[types.Tool], str | None], None]
"""Is given the server's tools and its instructions, whenever they may have changed."""


class SessionForgotten(ToolError):
    """A restarted server refused the old session, without running the tool."""


class Connection:
    """One client of the SDK, which must be entered and left by one task."""

    def __init__(self, server_name: str) -> None:
        self._server = f"MCP server {server_name!r}"
        self.client: Client | None = None
        self.failure = "it was closed"
        self.settled = asyncio.Event()
        self.retired = asyncio.Event()
        self._calls = 0
        self._used = True
        self._stale = False
        self._wake = asyncio.Event()

    def retire(self) -> None:
        """It takes no more calls, and closes after those that it has."""
        self.retired.set()
        self._wake.set()

    async def hold(self, connect: Connect, timeout: float, offer: Offer | None) -> None:
        """With no `offer` it only serves calls, and closes when it has had none for a while."""
        # A result that breaks the server's own output schema still tells of a call that took effect.
        client = Client(
            connect(self.retire),
            message_handler=self._on_message,
            middleware=[self._tolerate],
            cache=None,
            validate_tool_results=False,
        )
        try:
            async with (
                asyncio.timeout(timeout) as deadline,
                client,
                asyncio.TaskGroup() as group,
            ):
                watching = group.create_task(self._listen(client) if offer else self._retire_when_idle())
                if offer:
                    offer(await _list_tools(client), client.instructions)
                deadline.reschedule(None)
                self.client = client
                self.settled.set()
                while self._calls or not self.retired.is_set():
                    await self._wake.wait()
                    self._wake.clear()
                    if offer and self._stale and not self.retired.is_set():
                        await self._refresh(client, timeout, offer)
                watching.cancel()
        except Exception as error:
            self.failure = f"no answer in {timeout:g} s" if isinstance(error, TimeoutError) else _describe(error)
        finally:
            self.retired.set()
            self.settled.set()

    async def _refresh(self, client: Client, timeout: float, offer: Offer) -> None:
        self._stale = False
        try:
            # Python 3.11's wait_for drops a cancellation that comes with the answer, and closing would never end.
            async with asyncio.timeout(timeout):
                offer(await _list_tools(client), client.instructions)
        except Exception as error:
            log.warning("The tools of the %s could not be listed again: %s", self._server, _describe(error))
            self.retire()

    async def _tolerate(self, message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
        """Takes out of an answer what would have the SDK refuse all of it."""
        answer = await send(message)
        if message.method == "tools/list":
            return usable_page(answer, message.context.protocol_version, self._server)
        if message.method == "tools/call" and answer.get("resultType", "complete") == "complete":
            return {"resultType": "complete", "content": [], "_meta": {_AS_IT_CAME: answer}}
        return answer

    async def _retire_when_idle(self) -> None:
        while self._used or self._calls:
            self._used = False
            await asyncio.sleep(_IDLE_SECONDS)
        self.retire()

    def _list_again(self) -> None:
        self._stale = True
        self._wake.set()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._list_again()

    async def _listen(self, client: Client) -> None:
        """Newer servers announce changes only to those who ask. Older ones refuse, and announce them anyway."""
        if not (client.server_capabilities.tools and client.server_capabilities.tools.list_changed):
            return
        accepted = False
        with suppress(Exception):
            while True:
                async with client.listen(tools_list_changed=True) as changes:
                    accepted = True
                    self._list_again()  # What changed while nobody listened is never announced.
                    with suppress(SubscriptionLost):
                        async for _ in changes:
                            self._list_again()
                await asyncio.sleep(_LISTEN_AGAIN_SECONDS)
        if accepted:
            self.retire()

    async def call(self, name: str, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> ToolResult:
        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            if message:
                ctx.print(message + "\n")

        assert self.client
        meta: Any = {_IDEMPOTENCY_KEY: ctx.idempotency_key}
        self._calls += 1
        self._used = True
        statuses.set(answered := list[int]())
        try:
            result = await self.client.call_tool(name, dict(arguments), progress_callback=on_progress, meta=meta)
        except MCPError as error:
            raise await self._explain(self.client, error, answered[-1] if answered else 200) from None
        finally:
            self._calls -= 1
            self._wake.set()
        return tool_result((result.meta or {})[_AS_IT_CAME])

    async def _explain(self, client: Client, error: MCPError, status: int) -> ToolError:
        """Servers word a lost session in many ways, so after any error it is tried whether the session still works."""
        if isinstance(error.__cause__, TooLarge) or error.code == types.PARSE_ERROR:
            return ToolError(f"The {self._server} gave no result, so {_UNCERTAIN}: {error.__cause__ or error}.")
        if isinstance(error, ConnectionClosedError):
            self.retire()
            return ToolError(
                f"The connection to the {self._server} was lost, so {_UNCERTAIN}. The next call will connect again."
            )
        if isinstance(error, SessionNotFoundError) or not await _answers(client):
            self.retire()
            if status in (400, 404, 410):
                return SessionForgotten(f"The {self._server} has forgotten its session, and did not run the call.")
        if status >= 500 or status == 408:
            return ToolError(f"The {self._server}, or a gateway, answered {status}, so {_UNCERTAIN}: {error}")
        answer = status if status >= 400 else "with an error"
        return ToolError(f"The {self._server} answered {answer}: {error}")


async def _answers(client: Client) -> bool:
    with suppress(Exception):
        async with asyncio.timeout(_PROBE_SECONDS):
            await client.list_tools()
            return True
    return False


async def _list_tools(client: Client) -> list[types.Tool]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    # An HTTP library's message can quote a header or the URL, and either can hold a token.
    return type(error).__name__ if type(error).__module__.startswith("http") else str(error) or type(error).__name__
