"""The process in which isolated tools run, one call at a time, on its main thread."""

import asyncio
import contextlib
import contextvars
import inspect
import os
import pickle
import queue
import re
import resource
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Final

from ..definitions.extension import ToolResult
from ..definitions.plain import is_unfinished, plain
from ..errors import DefinitionError, Superseded, ToolError, describe
from .link import HEADER, Kind
from .proxies import make_proxy
from .serialization import Raised, RunnerSerializer

NUMBER: Final = 8
"""The bytes before an ask and its answer, which match the two."""
_PRINT_CHARACTERS: Final = 64 * 1024


@dataclass(frozen=True, slots=True)
class HostState:
    """What a call on the host's machine takes over from the host."""

    directory: str
    variables: Mapping[str, str]
    path: Sequence[str]

    def adopt(self) -> None:
        os.chdir(self.directory)
        sys.path[:] = self.path
        if os.environ != self.variables:
            os.environ.clear()
            os.environ.update(self.variables)
            time.tzset()


@dataclass(frozen=True, slots=True)
class CallRequest:
    name: str
    code: bytes
    """The function and its keywords."""
    memory_limit: int | None
    host_state: HostState | None


def serve(connection: socket.socket) -> None:
    channel = _Channel(connection)
    threading.Thread(target=channel.read, name="repertory", daemon=True).start()
    while True:
        contextvars.Context().run(_Call(channel, pickle.loads(channel.requests.get())).run)


class _Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.lock = threading.RLock()
        self.requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.numbers = count()
        self.call: _Call | None = None

    def send(self, kind: Kind, body: bytes) -> None:
        with self.lock:
            self._connection.sendall(HEADER.pack(kind, len(body)) + body)

    def read(self) -> None:
        try:
            stream = self._connection.makefile("rb")
            while header := stream.read(HEADER.size):
                kind, length = HEADER.unpack(header)
                body = stream.read(length)
                if kind == Kind.CALL:
                    self.requests.put(body)
                elif self.call is not None:
                    self.call.answered(int.from_bytes(body[:NUMBER]), body[NUMBER:])
        finally:
            os._exit(1)


class _Call:
    def __init__(self, channel: _Channel, request: CallRequest) -> None:
        self._channel, self._request = channel, request
        self._serializer = RunnerSerializer(partial(make_proxy, self))
        self._asked: dict[int, Future[Any]] = {}
        channel.call = self

    def run(self) -> None:
        limit = self._request.memory_limit
        try:
            kind, body = Kind.DONE, self._pack(self._invoke())
        except BaseException as error:
            if limit is not None and isinstance(error, MemoryError):
                self._end(Kind.DIED, b"ran out of memory")
                os._exit(1)
            kind, body = Kind.DONE, self._serializer.dumps(Raised.of(error, self._serializer))
        self._end(kind, body)

    def print(self, text: str) -> None:
        with self._channel.lock:
            for start in range(0, len(text) if self._channel.call is self else 0, _PRINT_CHARACTERS):
                self._channel.send(Kind.PRINT, text[start : start + _PRINT_CHARACTERS].encode(errors="surrogatepass"))

    def ask(self, number: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._unwrap(self._post(number, name, args, kwargs)[1].result())

    async def ask_async(self, number: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        ask, answer = self._post(number, name, args, kwargs)
        try:
            return self._unwrap(await asyncio.wrap_future(answer))
        except asyncio.CancelledError:
            self._channel.send(Kind.FORGET, ask.to_bytes(NUMBER))
            raise

    def answered(self, ask: int, data: bytes) -> None:
        """Answers are loaded in order, since one may refer to a class that came with the one before."""
        if (answer := self._asked.pop(ask, None)) is None:
            return
        try:
            value = self._serializer.loads(data)
        except Exception as error:
            value = Raised.of(self._not_loaded(error), self._serializer)
        with contextlib.suppress(InvalidStateError):
            answer.set_result(value)

    def _invoke(self) -> Any:
        try:
            if self._request.host_state is not None:
                self._request.host_state.adopt()
            function, keywords = self._serializer.loads(self._request.code)
        except Exception as error:
            raise self._not_loaded(error) from error
        with _memory_capped(self._request.memory_limit):
            returned = function(**keywords)
            return asyncio.run(_awaited(returned)) if inspect.isawaitable(returned) else returned

    def _pack(self, returned: object) -> bytes:
        with contextlib.suppress(Exception):
            return self._serializer.dumps(returned)
        try:  # The host would make plain data of it anyway, and some rows of databases cannot be pickled.
            if isinstance(returned, ToolResult):
                return self._serializer.dumps(replace(returned, details=plain(returned.details)))
            return self._serializer.dumps(returned if is_unfinished(returned) else plain(returned))
        except Exception as error:
            message = f"The tool {self._request.name} ran, but its result cannot leave its worker: {describe(error)}"
            raise ToolError(message) from error

    def _end(self, kind: Kind, body: bytes) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        with self._channel.lock:
            self._channel.call = None
            self._channel.send(kind, body)
        for ask in list(self._asked):  # Those of threads that it left behind.
            with contextlib.suppress(KeyError, InvalidStateError):
                self._asked.pop(ask).set_exception(self._over())

    def _post(self, number: int, name: str, args: object, kwargs: object) -> tuple[int, "Future[Any]"]:
        try:
            body = self._serializer.dumps((number, name, args, kwargs))
        except Exception as error:
            raise DefinitionError(f"What {name}() was given cannot be sent to the host: {describe(error)}") from error
        with self._channel.lock:
            if self._channel.call is not self:
                raise self._over()
            ask = next(self._channel.numbers)
            answer = self._asked[ask] = Future()
            self._channel.send(Kind.ASK, ask.to_bytes(NUMBER) + body)
        return ask, answer

    def _unwrap(self, value: Any) -> Any:
        if type(value) is Raised:
            raise value.rebuilt(self._serializer)
        return value

    def _not_loaded(self, error: Exception) -> ToolError:
        return ToolError(
            f"The worker on {socket.gethostname()} cannot load what the tool {self._request.name} uses "
            f"({describe(error)}). Each module that it refers to must be importable there."
        )

    def _over(self) -> Superseded:
        return Superseded(f"This call of {self._request.name} has ended, so its context can no longer be used.")


async def _awaited(work: Awaitable[Any]) -> Any:
    return await work


@contextlib.contextmanager
def _memory_capped(limit: int | None) -> Iterator[None]:
    """Makes an allocation fail once the call has taken `limit` bytes beyond what the process had."""
    if limit is None:
        yield
        return
    if sys.platform != "linux":
        raise ToolError("The tool has a memory_limit, which only a worker on Linux can enforce. It did not run.")
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    (used,) = re.findall(rb"VmData:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
    cap = min(int(used) * 1024 + limit, sys.maxsize if soft == resource.RLIM_INFINITY else soft)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
