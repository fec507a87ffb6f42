"""The tools of an MCP server, as ordinary durable tools."""

from __future__ import annotations

import asyncio
import base64
import contextvars
import hashlib
import importlib
import json
import logging
import os
import re
import shlex
import sys
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from ..actors import Extension, Harness, Image, RepertoryError, Tool, ToolContext, ToolError, ToolResult
from .coding.paging import IMAGE_BYTES, image_type

if TYPE_CHECKING:
    from mcp import Client, types

__all__ = ["MCP"]

log = logging.getLogger(__name__)

_IDEMPOTENCY_KEY: Final = "repertory/idempotency-key"
_LONGEST_RETRY_SECONDS: Final = 30

# Opens a transport of the SDK. Its argument is called if the server is seen to go.
_Connect = Callable[[Callable[[], None]], AbstractAsyncContextManager[Any]]


class MCP(Extension):
    """Connects to one MCP server, and offers each of its tools as `{name}_{tool}`.

    Args:
        command: Starts a server that speaks on stdio, in `directory` and with `variables`.
        url: Of a server that speaks streamable HTTP, which is sent `headers`.
        only: The server's tools to offer. By default, all.
        safe: The server's tools that may run again after a crash. The server's own hints are not trusted.
        timeout: Seconds that a call may take.
        connect_timeout: Seconds that the server may take to start and list its tools.
        required: Whether the harness refuses to open without the server. If not, its tools come when it does.
    """

    def __init__(
        self,
        name: str,
        *,
        command: str | Sequence[str] | None = None,
        directory: str | os.PathLike[str] | None = None,
        variables: Mapping[str, str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        only: Collection[str] | None = None,
        safe: Collection[str] = (),
        timeout: float | None = 600,
        connect_timeout: float = 60,
        required: bool = True,
    ) -> None:
        try:
            importlib.import_module("mcp")
        except ImportError as error:
            raise RepertoryError("MCP needs the `mcp` package. Install Repertory with its `mcp` extra.") from error
        if isinstance(only, str) or isinstance(safe, str):
            raise TypeError('`only` and `safe` each take a list of tool names, such as safe=["search"].')
        self._connect: _Connect
        if command and not (url or headers):
            words = shlex.split(command) if isinstance(command, str) else command
            self._connect = partial(_stdio, words, directory, variables)
        elif url and not (command or directory or variables):
            self._connect = lambda _gone: _http(url, headers)
        else:
            raise TypeError("Give MCP either command= (with directory= and variables=) or url= (with headers=).")
        super().__init__(name)
        self._only, self._safe, self._required = only, safe, required
        self._timeout, self._connect_timeout = timeout, connect_timeout
        self._harness: Harness[Any] | None = None
        self._connection: _Connection | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._listed: list[types.Tool] = []

    async def open(self, harness: Harness[Any]) -> None:
        self._harness = harness
        try:
            await self._connected()
        except ToolError as error:
            if self._required:
                await self.close()
                raise RepertoryError(f"{error} To open without it, pass required=False.") from None
            log.warning("%s Its tools are missing until it answers.", error)
            self._start(self._keep_trying())
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        self._harness = self._connection = None
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Any) -> None:
        # A connection serves every conversation, so it takes on the context of none.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _keep_trying(self) -> None:
        delay = 0.1
        while True:
            await asyncio.sleep(delay)
            with suppress(ToolError):
                await self._connected()
                return
            delay = min(delay * 2, _LONGEST_RETRY_SECONDS)

    async def _connected(self) -> _Connection:
        if self._harness is None:
            raise ToolError(f"The MCP extension {self.name!r} is closed.")
        if self._connection is None or self._connection.retired:
            self._connection = _Connection()
            self._start(self._connection.hold(self._connect, self._connect_timeout, self._offer))
        connection = self._connection
        await connection.settled.wait()
        if connection.client is None:
            raise ToolError(f"Cannot connect to the MCP server {self.name!r}: {connection.failure}.")
        return connection

    def _offer(self, listed: list[types.Tool]) -> None:
        if listed == self._listed or self._harness is None:
            return
        self._listed = listed
        names = {each.name for each in listed}
        if unknown := {*self._safe, *(self._only or ())} - names:
            log.warning("The MCP server %r has no tool %s. It has %s.", self.name, sorted(unknown), sorted(names))
        tools = {}
        for each in listed:
            if self._only is None or each.name in self._only:
                try:
                    tools[each.name] = self._tool(each)
                except (RepertoryError, TypeError, ValueError) as error:
                    log.warning("The tool %r of the MCP server %r is left out: %s", each.name, self.name, error)
        self.tools = list(tools.values())
        self._harness.install(self)

    def _tool(self, remote: types.Tool) -> Tool:
        return Tool.from_schema(
            _tool_name(self.name, remote.name),
            remote.description or remote.title or remote.name,
            remote.input_schema,
            partial(self._call, remote.name),
            replay="safe" if remote.name in self._safe else "unsafe",
            timeout=self._timeout,
        )

    async def _call(self, name: str, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> ToolResult:
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

        try:
            try:
                result = await (await self._connected()).call(name, ctx, arguments)
            except SessionNotFoundError:
                # A restarted server refused the old session without running the tool, so this is no repeat.
                result = await (await self._connected()).call(name, ctx, arguments)
        except ConnectionClosedError:
            raise ToolError(
                f"The connection to the MCP server {self.name!r} was lost, so the call may or may not have taken "
                "effect. The next call will connect again."
            ) from None
        except MCPError as error:
            raise ToolError(f"The MCP server {self.name!r} answered with an error: {error}") from None
        return _result(result)


class _Connection:
    """One client of the SDK, which must be entered and left by one task."""

    def __init__(self) -> None:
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

    async def hold(self, connect: _Connect, timeout: float, offer: Callable[[list[types.Tool]], None]) -> None:
        from mcp import Client

        try:
            async with (
                asyncio.timeout(timeout) as deadline,
                Client(connect(self.retire), message_handler=self._on_message, cache=None) as client,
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
            offer(await asyncio.wait_for(_list_tools(client), timeout))
        except Exception as error:
            log.warning("An MCP server's tools could not be listed again: %s", _describe(error))
            self.retire()

    async def _on_message(self, message: object) -> None:
        from mcp import types

        if isinstance(message, types.ToolListChangedNotification):
            self._stale = True
            self._wake.set()

    async def _listen(self, client: Client) -> None:
        """Newer servers announce changes only to those who ask. Older ones refuse, and announce them anyway."""
        if client.server_capabilities.tools and client.server_capabilities.tools.list_changed:
            with suppress(Exception):
                async with client.listen(tools_list_changed=True) as changes:
                    async for _ in changes:
                        self._stale = True
                        self._wake.set()

    async def call(self, name: str, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> types.CallToolResult:
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            if message:
                ctx.print(message + "\n")

        assert self.client
        meta: Any = {_IDEMPOTENCY_KEY: ctx.idempotency_key}
        self._calls += 1
        try:
            return await self.client.call_tool(name, dict(arguments), progress_callback=on_progress, meta=meta)
        except (ConnectionClosedError, SessionNotFoundError):
            self.retire()
            raise
        finally:
            self._calls -= 1
            self._wake.set()


@asynccontextmanager
async def _stdio(
    command: Sequence[str],
    directory: str | os.PathLike[str] | None,
    variables: Mapping[str, str] | None,
    gone: Callable[[], None],
) -> AsyncIterator[Any]:
    """The SDK does not tell when an idle server exits, so its messages are relayed to see them end."""
    import anyio
    from mcp.client.stdio import StdioServerParameters, stdio_client

    cwd = None if directory is None else os.fspath(directory)
    server = StdioServerParameters(command=command[0], args=list(command[1:]), env=dict(variables or {}), cwd=cwd)
    sink, relayed = anyio.create_memory_object_stream[Any]()

    async def relay(messages: Any) -> None:
        with sink, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for message in messages:
                await sink.send(message)
        gone()

    with sink, relayed:
        async with stdio_client(server, sys.__stderr__ or sys.stderr) as streams, anyio.create_task_group() as group:
            group.start_soon(relay, streams[0])
            yield relayed, streams[1]
            group.cancel_scope.cancel()


@asynccontextmanager
async def _http(url: str, headers: Mapping[str, str] | None) -> AsyncIterator[Any]:
    import httpx2
    from mcp.client.streamable_http import streamable_http_client

    async def note_refusal(response: httpx2.Response) -> None:
        if response.status_code in (401, 403):  # The SDK would only say that there was an error.
            log.warning("The MCP server at %s answered %d. Check `headers`.", response.url.host, response.status_code)

    # A call's own timeout bounds the reads.
    limits = httpx2.Timeout(30, read=None)
    async with (
        httpx2.AsyncClient(headers=headers, timeout=limits, event_hooks={"response": [note_refusal]}) as http,
        streamable_http_client(url, http_client=http, keep_open_on_network_error=True) as streams,
    ):
        yield streams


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


def _tool_name(server: str, remote: str) -> str:
    """MCP allows names that model providers refuse. A name that has to change gets a digest, to stay unique."""
    name = f"{server}_{remote}"
    allowed = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if allowed == name and len(name) <= 64:
        return name
    return f"{allowed[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _result(result: types.CallToolResult) -> ToolResult:
    from mcp import types

    texts, images = [], []
    for block in result.content:
        match block:
            case types.TextContent(text=text):
                texts.append(text)
            case types.ImageContent():
                data = base64.b64decode(block.data)
                if (media_type := image_type(data)) and len(data) <= IMAGE_BYTES:
                    images.append(Image(data, media_type))
                else:
                    texts.append(f"[An image that models do not take: {block.mime_type}, {len(data):,} bytes]")
            case types.EmbeddedResource(resource=types.TextResourceContents(uri=uri, text=text)):
                texts.append(f"[{uri}]\n{text}")
            case types.EmbeddedResource(resource=resource):
                texts.append(f"[A binary resource, not shown: {resource.uri}]")
            case types.ResourceLink(name=name, uri=uri):
                texts.append(f"[{name}: {uri}]")
            case _:
                texts.append(f"[Content of the type {block.type}, not shown]")
    if not texts and result.structured_content is not None:
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    error = "tool_error" if result.is_error else None
    return ToolResult("\n".join(texts), details=result.structured_content, images=images, error=error)
