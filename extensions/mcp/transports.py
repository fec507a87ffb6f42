"""How messages reach a server and come back, with a limit on their size."""

import logging
import os
import re
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any, Final, TypeAlias

import anyio
import httpx2
from anyio.abc import Process, TaskStatus
from mcp import types
from mcp.client.streamable_http import streamable_http_client
from mcp.os.posix.utilities import terminate_posix_process_tree
from mcp.shared.message import SessionMessage

from ..environments.variables import child_variables

log: Final = logging.getLogger("repertory.mcp")

Connect: TypeAlias = Callable[[Callable[[], None]], AbstractAsyncContextManager[Any]]
"""Opens a transport. Its argument is called if the server is seen to go."""

statuses: Final = ContextVar[list[int]]("statuses")
"""Collects the HTTP statuses that a task's requests get. The SDK does not pass them on."""

_LARGEST_MESSAGE_BYTES: Final = 64 * 1024 * 1024
_TOO_LARGE: Final = "its answer is larger than the limit of 64 MiB"
_EXIT_SECONDS: Final = 2
_EDGE_BYTES: Final = 200
_ID_IN_FRONT: Final = re.compile(rb'\A\{[^{]*"id"\s*:\s*(\d+)[^{]*"(?:result|error)"')
_ID_BEHIND: Final = re.compile(rb'"id"\s*:\s*(\d+)[^{}]*\}\s*\Z')
_HALF_A_PAIR: Final = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)


class TooLarge(httpx2.RequestError):
    """The SDK fails only the one request for an error of this family."""


@asynccontextmanager
async def stdio(
    command: Sequence[str],
    directory: str | os.PathLike[str] | None,
    inherit: Sequence[str],
    variables: Mapping[str, str] | None,
    gone: Callable[[], None],
) -> AsyncIterator[Any]:
    """The SDK's own transport reads a message of any size, and does not tell when an idle server exits."""
    heard, incoming = anyio.create_memory_object_stream[SessionMessage]()
    outgoing, unsent = anyio.create_memory_object_stream[SessionMessage]()

    async def write(process: Process) -> None:
        assert process.stdin
        with heard, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
            async for each in unsent:
                await process.stdin.send(
                    f"{each.message.model_dump_json(by_alias=True, exclude_unset=True)}\n".encode()
                )

    async def read(process: Process) -> None:
        assert process.stdout
        with heard, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for message in _messages(process.stdout):
                await heard.send(SessionMessage(message))
        gone()

    # In a task of its own: cancelling the caller's would cut the shutdown short, and leave the server running.
    async def run(task_status: TaskStatus[None]) -> None:
        env = child_variables(inherit, variables)
        process = await anyio.open_process(command, stderr=None, cwd=directory, env=env, start_new_session=True)
        try:
            group.start_soon(write, process)
            group.start_soon(read, process)
            task_status.started()
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await _stop(process)

    with heard, incoming, outgoing, unsent:
        async with anyio.create_task_group() as group:
            await group.start(run)
            yield incoming, outgoing
            group.cancel_scope.cancel()


async def _stop(process: Process) -> None:
    """A server is to exit when its input ends. One that does not is signalled, with its children."""
    assert process.stdin
    with anyio.move_on_after(_EXIT_SECONDS), suppress(OSError):
        await process.stdin.aclose()
        await process.wait()
    if process.returncode is None:
        await terminate_posix_process_tree(process, _EXIT_SECONDS)
    with anyio.move_on_after(_EXIT_SECONDS):
        await process.aclose()


async def _messages(chunks: AsyncIterable[bytes]) -> AsyncIterator[types.JSONRPCMessage]:
    """Of a line that is too long only the two ends are looked at. One of them names the request, which then fails."""
    line, skipping, refused = bytearray(), False, None
    async for chunk in chunks:
        for piece in chunk.splitlines(keepends=True):
            line += piece
            if not skipping and len(line) > _LARGEST_MESSAGE_BYTES:
                log.warning("A message from an MCP server is dropped, since it is larger than 64 MiB.")
                skipping = True
                if refused := _ID_IN_FRONT.search(line[:_EDGE_BYTES]):
                    yield _refusal(refused, _TOO_LARGE)
            if skipping:
                line = line[-_EDGE_BYTES:]
            if piece.endswith(b"\n"):
                if not skipping and (message := _parsed(line)):
                    yield message
                elif skipping and not refused and (found := _ID_BEHIND.search(line)):
                    yield _refusal(found, _TOO_LARGE)
                line, skipping = bytearray(), False


def _parsed(line: bytearray) -> types.JSONRPCMessage | None:
    with suppress(ValueError):
        return types.jsonrpc_message_adapter.validate_json(_mended(line), by_name=False)
    if found := _ID_IN_FRONT.search(line[:_EDGE_BYTES]):
        return _refusal(found, "its answer is not a valid message")
    if line.strip():
        log.warning("An MCP server wrote a line that is no message to its stdout. It is ignored.")
    return None


def _refusal(request_id: re.Match[bytes], reason: str) -> types.JSONRPCError:
    error = types.ErrorData(code=types.PARSE_ERROR, message=reason)
    return types.JSONRPCError(jsonrpc="2.0", id=int(request_id[1]), error=error)


def _mended(line: bytearray) -> bytes:
    """JavaScript cuts strings in the middle of a character, and the SDK would refuse the whole message for that."""
    valid = line.decode(errors="replace").encode()
    return _HALF_A_PAIR.sub(lambda found: rb"\ufffd" if found[1] else found[0], valid)


class _Body(httpx2.AsyncByteStream):
    """A response's mended lines. The limit is for all of a JSON body, and for each line of an event stream."""

    def __init__(self, stream: httpx2.AsyncByteStream, *, events: bool) -> None:
        self._stream, self._events = stream, events

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held = bytearray()
        async for chunk in self._stream:
            held += chunk
            if len(held) > _LARGEST_MESSAGE_BYTES:
                raise TooLarge(_TOO_LARGE)
            if self._events and (end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1):
                end += len(held) - len(chunk)
                yield _mended(held[:end])
                del held[:end]
        yield _mended(held)

    async def aclose(self) -> None:
        await self._stream.aclose()


@asynccontextmanager
async def http(url: str, headers: Mapping[str, str], gone: Callable[[], None]) -> AsyncIterator[Any]:
    async def look(response: httpx2.Response) -> None:
        statuses.get([]).append(response.status_code)
        if response.status_code in (401, 403):  # The SDK would only say that there was an error.
            log.warning("The MCP server at %s answered %d. Check `headers`.", response.url.host, response.status_code)
        if response.headers.get("content-encoding", "identity") == "identity":
            assert isinstance(response.stream, httpx2.AsyncByteStream)
            response.stream = _Body(response.stream, events="event-stream" in response.headers.get("content-type", ""))

    # A call's own timeout bounds the reads, and the wait for a free connection.
    limits = httpx2.Timeout(30, read=None, pool=None)
    headers = {"accept-encoding": "identity", **headers}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=limits, event_hooks={"response": [look]}) as client,
        streamable_http_client(
            url, http_client=client, keep_open_on_network_error=True, max_sse_event_size=_LARGEST_MESSAGE_BYTES
        ) as streams,
    ):
        yield streams
