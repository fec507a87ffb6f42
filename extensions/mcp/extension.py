"""Keeps a server connected, and its tools installed. The SDK is an extra, so what needs it is imported late."""

from __future__ import annotations

import asyncio
import contextvars
import hashlib
import inspect
import logging
import os
import re
import shlex
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Final, TypeAlias

from ...actors import Extension, Harness, RepertoryError, Tool, ToolContext, ToolError, ToolResult
from ..environments.variables import checked_names

if TYPE_CHECKING:
    from mcp import types

    from .connection import Connection
    from .transports import Connect

log: Final = logging.getLogger("repertory.mcp")

_FIRST_RETRY_SECONDS: Final = 0.1
_RECONNECT_SECONDS: Final = 1
_LONGEST_RETRY_SECONDS: Final = 30
_INSTRUCTION_CHARACTERS: Final = 20_000

Headers: TypeAlias = Mapping[str, str]
_HeadersKey: TypeAlias = frozenset[tuple[str, str]]
_SHARED: Final[_HeadersKey] = frozenset()


class _Unreachable(Exception):
    """Its text is for the operator, since it quotes other code's errors."""


class MCP(Extension):
    """Connects to one MCP server, and offers each of its tools as `{name}_{tool}`.

    Args:
        command: Starts a server that speaks on stdio, in `directory`. It inherits only harmless variables, such as
            `PATH`, and those named in `inherit`, with `variables` on top.
        url: Of a server that speaks streamable HTTP, which is sent `headers`.
        headers_for: A plain or async function of a call's context, which gives headers to put on top of those. Calls
            whose headers differ never share a session.
        only: The server's tools to offer. By default, all.
        safe: The server's tools that may run again after a crash. The server's own hints are not trusted.
        instructions: Whether the server's instructions become a section of the prompt.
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
        inherit: Collection[str] = (),
        variables: Mapping[str, str] | None = None,
        url: str | None = None,
        headers: Headers | None = None,
        headers_for: Callable[[ToolContext[Any]], Headers | Awaitable[Headers]] | None = None,
        only: Collection[str] | None = None,
        safe: Collection[str] = (),
        instructions: bool = True,
        timeout: float | None = 600,
        connect_timeout: float = 60,
        required: bool = True,
    ) -> None:
        try:
            from . import transports
        except ImportError as error:
            raise RepertoryError(
                "MCP needs the `mcp` package, 2.4 or newer. Install Repertory with its `mcp` extra."
            ) from error
        if isinstance(only, str) or isinstance(safe, str):
            raise TypeError('`only` and `safe` each take a list of tool names, such as safe=["search"].')
        if callable(headers):
            raise TypeError("`headers` is a dict. Pass a function as headers_for=.")
        self._connect: Callable[[_HeadersKey], Connect]
        if command and not (url or headers or headers_for):
            words = shlex.split(command) if isinstance(command, str) else command
            start = partial(transports.stdio, words, directory, checked_names(inherit), variables)
            self._connect = lambda _: start
        elif url and not (command or directory or inherit or variables):
            self._connect = lambda own: partial(transports.http, url, dict([*_lowered(headers or {}), *own]))
        else:
            raise TypeError(
                "Give MCP either command= (with directory=, inherit= and variables=) or url= (with headers= and "
                "headers_for=)."
            )
        super().__init__(name)
        self._is_remote = bool(url)
        self._only, self._safe, self._required = only, safe, required
        self._headers_for, self._instructions = headers_for, instructions
        self._timeout, self._connect_timeout = timeout, connect_timeout
        self._harness: Harness[Any] | None = None
        self._connections: dict[_HeadersKey, Connection] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._offered: tuple[list[types.Tool], str | None] = ([], None)

    async def open(self, harness: Harness[Any]) -> None:
        self._harness = harness
        try:
            await self._connected()
        except _Unreachable as error:
            if self._required:
                await self.close()
                raise RepertoryError(f"{error} To open without it, pass required=False.") from None
            log.warning("%s Its tools are missing until it answers.", error)
        except BaseException:
            await self.close()
            raise
        self._start(self._stay_connected())

    async def close(self) -> None:
        self._harness = None
        self._connections.clear()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        # A connection serves every conversation, so it takes on the context of none.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _stay_connected(self) -> None:
        """A remote server's tools can change while we are cut off. A command that has ended waits for a call."""
        delay = _FIRST_RETRY_SECONDS
        while True:
            with suppress(_Unreachable):
                connection = await self._connected()
                if not self._is_remote:
                    return
                await connection.retired.wait()
                delay = _RECONNECT_SECONDS
            await asyncio.sleep(delay)
            delay = min(delay * 2, _LONGEST_RETRY_SECONDS)

    async def _connected(self, own: _HeadersKey = _SHARED) -> Connection:
        from .connection import Connection

        if self._harness is None:
            raise _Unreachable(f"The MCP extension {self.name!r} is closed.")
        connection = self._connections.get(own)
        if connection is None or connection.retired.is_set():
            connection = self._connections[own] = Connection(self.name)
            self._start(self._hold(connection, own))
        await connection.settled.wait()
        if connection.client is None:
            raise _Unreachable(f"Cannot connect to the MCP server {self.name!r}: {connection.failure}.")
        return connection

    async def _hold(self, connection: Connection, own: _HeadersKey) -> None:
        await connection.hold(self._connect(own), self._connect_timeout, None if own else self._offer)
        if self._connections.get(own) is connection:
            del self._connections[own]

    def _offer(self, listed: list[types.Tool], instructions: str | None) -> None:
        if (listed, instructions) == self._offered or self._harness is None:
            return
        self._offered = listed, instructions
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
        self.sections = {}
        if self._instructions and tools and instructions:
            origin = f"From the MCP server whose tools are named {self.name}_*:"
            self.sections[f"mcp_{self.name}"] = f"{origin}\n{instructions[:_INSTRUCTION_CHARACTERS]}"
        self._harness.install(self)

    def _tool(self, remote: types.Tool) -> Tool:
        return Tool.from_schema(
            _tool_name(self.name, remote.name),
            remote.description or "",
            remote.input_schema,
            partial(self._call, remote.name),
            replay="safe" if remote.name in self._safe else "unsafe",
            timeout=self._timeout,
        )

    async def _call(self, name: str, ctx: ToolContext[Any], arguments: Mapping[str, Any]) -> ToolResult:
        from .connection import SessionForgotten

        given = self._headers_for(ctx) if self._headers_for else {}
        own = _lowered(await given if inspect.isawaitable(given) else given)
        try:
            with suppress(SessionForgotten):
                return await (await self._connected(own)).call(name, ctx, arguments)
            return await (await self._connected(own)).call(name, ctx, arguments)
        except _Unreachable as error:
            log.warning("%s", error)
            raise ToolError(f"Cannot connect to the MCP server {self.name!r}, so the call did not run.") from None


def _lowered(headers: Headers) -> _HeadersKey:
    """So that a call's own header replaces a shared one, however each is spelled."""
    return frozenset((name.lower(), value) for name, value in headers.items())


def _tool_name(server: str, remote: str) -> str:
    """MCP allows names that model providers refuse. A name that has to change gets a digest, to stay unique."""
    name = f"{server}_{remote}"
    allowed = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if allowed == name and len(name) <= 64:
        return name
    return f"{allowed[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
