"""One connection to an MCP server, from its handshake to its end."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Final

from mcp import Client, types
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from ...actors import ToolContext, ToolError, ToolResult
from .results import tool_result
from .transports import Connect

log: Final = logging.getLogger("repertory.mcp")

_IDEMPOTENCY_KEY: Final = "repertory/idempotency-key"
_LISTEN_AGAIN_SECONDS: Final = 1


class SessionForgotten(ToolError):
    """A restarted server refused the old session, without running the tool."""


class Connection:
    """One client of the SDK, which must be entered and left by one task."""

    def __init__(self, server_name: str) -> None:
        self._server = f"MCP server {server_name!r}"
        self.client: Client | None = None
        self.failure = "it was closed"
        self.settled = asyncio.Event()
        self.retired = False
        self._calls = 0
        self._stale = False
        self._wake = asyncio.Event()

    def retire(self) -> None:
        """It takes no more calls, and closes after those that it has."""
        self.retired = True
        self._wake.set()

    async def hold(self, connect: Connect, timeout: float, offer: Callable[[list[types.Tool]], None]) -> None:
        # A result that breaks the server's own output schema still tells of a call that took effect.
        client = Client(connect(self.retire), message_handler=self._on_message, cache=None, validate_tool_results=False)
        try:
            async with (
                asyncio.timeout(timeout) as deadline,
                client,
                asyncio.TaskGroup() as group,
            ):
                listening = group.create_task(self._listen(client))
                offer(await _list_tools(client))
                deadline.reschedule(None)
                self.client = client
                self.settled.set()
                while self._calls or not self.retired:
                    await self._wake.wait()
                    self._wake.clear()
                    if self._stale and not self.retired:
                        await self._refresh(client, timeout, offer)
                listening.cancel()
        except Exception as error:
            self.failure = f"no answer in {timeout:g} s" if isinstance(error, TimeoutError) else _describe(error)
        finally:
            self.retired = True
            self.settled.set()

    async def _refresh(self, client: Client, timeout: float, offer: Callable[[list[types.Tool]], None]) -> None:
        self._stale = False
        try:
            # Python 3.11's wait_for drops a cancellation that comes with the answer, and closing would never end.
            async with asyncio.timeout(timeout):
                offer(await _list_tools(client))
        except Exception as error:
            log.warning("The tools of the %s could not be listed again: %s", self._server, _describe(error))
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
        try:
            result = await self.client.call_tool(name, dict(arguments), progress_callback=on_progress, meta=meta)
        except SessionNotFoundError:
            self.retire()
            raise SessionForgotten(f"The {self._server} has forgotten its session, and did not run the call.") from None
        except ConnectionClosedError:
            self.retire()
            raise ToolError(
                f"The connection to the {self._server} was lost, so the call may or may not have taken effect. "
                "The next call will connect again."
            ) from None
        except MCPError as error:
            raise ToolError(f"The {self._server} answered with an error: {error}") from None
        finally:
            self._calls -= 1
            self._wake.set()
        return tool_result(result)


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
