"""The SDK's two transports, set up for long and large calls."""

import logging
import os
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, Final, TypeAlias

import anyio
import httpx2
from anyio.abc import TaskStatus
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from ..environments.variables import child_variables

log: Final = logging.getLogger("repertory.mcp")

Connect: TypeAlias = Callable[[Callable[[], None]], AbstractAsyncContextManager[Any]]
"""Opens a transport. Its argument is called if the server is seen to go."""

_LARGEST_MESSAGE_BYTES: Final = 64 * 1024 * 1024
"""The SDK's default is 1 MiB, which a screenshot can exceed."""


@asynccontextmanager
async def stdio(
    command: Sequence[str],
    directory: str | os.PathLike[str] | None,
    inherit: Sequence[str],
    variables: Mapping[str, str] | None,
    gone: Callable[[], None],
) -> AsyncIterator[Any]:
    """The SDK does not tell when an idle server exits, so its messages are relayed to see them end."""
    cwd = None if directory is None else os.fspath(directory)
    env = child_variables(inherit, variables)
    server = StdioServerParameters(command=command[0], args=list(command[1:]), env=env, cwd=cwd)
    sink, relayed = anyio.create_memory_object_stream[Any]()

    # In a task of its own: cancelling the caller's would cut the SDK's shutdown short, and leave the server running.
    async def run(task_status: TaskStatus[Any]) -> None:
        async with stdio_client(server, sys.__stderr__ or sys.stderr) as (messages, requests):
            task_status.started(requests)
            with sink, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in messages:
                    await sink.send(message)
            gone()
            await anyio.sleep_forever()

    with sink, relayed:
        async with anyio.create_task_group() as group:
            yield relayed, await group.start(run)
            group.cancel_scope.cancel()


@asynccontextmanager
async def http(url: str, headers: Mapping[str, str] | None) -> AsyncIterator[Any]:
    async def note_refusal(response: httpx2.Response) -> None:
        if response.status_code in (401, 403):  # The SDK would only say that there was an error.
            log.warning("The MCP server at %s answered %d. Check `headers`.", response.url.host, response.status_code)

    # A call's own timeout bounds the reads, and the wait for a free connection.
    limits = httpx2.Timeout(30, read=None, pool=None)
    async with (
        httpx2.AsyncClient(headers=headers, timeout=limits, event_hooks={"response": [note_refusal]}) as client,
        streamable_http_client(
            url, http_client=client, keep_open_on_network_error=True, max_sse_event_size=_LARGEST_MESSAGE_BYTES
        ) as streams,
    ):
        yield streams
