"""The host's side of one isolated call: it sends the tool, and does what the tool asks of its context."""

import asyncio
import contextlib
import contextvars
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any, Final

from ..definitions.extension import Tool
from ..definitions.model import Call
from ..definitions.workers import SECRET_VARIABLE
from ..engine import EffectLost
from ..errors import DefinitionError, ToolError, describe
from .link import Kind
from .machines import Worker
from .runner import NUMBER, CallRequest, HostState
from .serialization import STREAMS, HostSerializer, Raised

_KILL_SECONDS: Final = 3
_WAITS: Final = frozenset({"ask", "wait", "call", "idle", "abort", "delete"})
"""The methods of contexts and handles that last as long as other work does."""


class IsolatedCall:
    def __init__(
        self, worker: Worker, tool: Tool, ctx: Any, lent: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._worker, self._tool, self._ctx, self._lent = worker, tool, ctx, lent
        self._serializer = HostSerializer()
        self._context = contextvars.copy_context()  # It tells the kernel which task is waiting.
        self._asks: dict[bytes, asyncio.Task[None]] = {}
        self._end: tuple[Kind, bytes] | None = None
        self._ended = asyncio.Event()
        self._killing = False

    async def run(self, call: Call) -> Any:
        worker, request = self._worker, self._request(call)
        worker.prepare_for(self._tool)
        worker.on_frame = self._heard
        worker.link.send(Kind.CALL, request)
        try:
            await self._ended.wait()
        finally:
            for ask in self._asks.values():
                ask.cancel()
            if self._end is None:
                await self._kill()
            worker.on_frame = None
            await self._close_streams()
        assert self._end is not None
        return self._outcome(*self._end)

    def _request(self, call: Call) -> bytes:
        tool = self._tool
        assert not isinstance(call.arguments, str)
        keywords = tool.bind(self._ctx, call.arguments)
        try:
            code = self._serializer.dumps((tool.function, keywords))
        except Exception as error:
            raise ToolError(
                f"The tool {tool.name} did not run, since it cannot be sent to a worker ({describe(error)}). "
                "It is copied with all that it refers to. Open files, locks and connections inside it, and use ctx."
            ) from error
        host_state = None
        if self._worker.machine.name is None:
            variables = {name: value for name, value in os.environ.items() if name != SECRET_VARIABLE}
            host_state = HostState(os.getcwd(), variables, sys.path)
        return pickle.dumps(CallRequest(tool.name, code, tool.memory_limit, host_state))

    def _outcome(self, kind: Kind, body: bytes) -> Any:
        if kind == Kind.DIED:
            name, limit = self._worker.machine.name, self._tool.memory_limit
            cap = "" if limit is None else f", under a memory limit of {limit:,} bytes"
            raise EffectLost(f"The worker process{f' on {name}' if name else ''} {body.decode()}{cap}")
        try:
            returned = self._serializer.loads(body)
        except Exception as error:
            message = f"The tool {self._tool.name} ran, but the host cannot load its result: {describe(error)}"
            raise ToolError(message) from error
        if type(returned) is Raised:
            raise returned.rebuilt(self._serializer)
        return returned

    async def _kill(self) -> None:
        """Returns once the process is gone, so that no effect of it follows the call's result."""
        self._killing = True
        self._worker.link.send(Kind.KILL)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_KILL_SECONDS):
                    await self._ended.wait()
        finally:
            if self._end is None:
                self._worker.drop()

    def _heard(self, kind: Kind, body: bytes) -> None:
        if self._end is not None:
            return
        if kind == Kind.PRINT:
            self._ctx.print(body.decode(errors="surrogatepass"))
        elif self._worker.lost or kind in ((Kind.KILLED,) if self._killing else (Kind.DONE, Kind.DIED)):
            self._end = kind, body
            self._ended.set()
        elif kind == Kind.FORGET and body in self._asks:
            self._asks[body].cancel()
        elif kind == Kind.ASK and not self._killing:
            number = body[:NUMBER]
            self._asks[number] = asyncio.create_task(self._answer(number, body[NUMBER:]), context=self._context.copy())
            self._asks[number].add_done_callback(lambda _: self._asks.pop(number))

    async def _answer(self, number: bytes, body: bytes) -> None:
        try:
            answer = await self._do(*self._serializer.loads(body))
        except (Exception, SystemExit) as error:
            answer = self._serializer.dumps(Raised.of(error, self._serializer))
        self._worker.link.send(Kind.ANSWER, number + answer)

    async def _do(self, target: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        value = getattr(self._serializer.originals[target], name)(*args, **kwargs)
        is_attribute = name == "__getattribute__"
        if not is_attribute and inspect.isawaitable(value):
            with self._lent() if name in _WAITS else contextlib.nullcontext():
                value = await value
        try:
            return self._serializer.dumps(value)
        except Exception as error:
            what = f"ctx.{args[0]}" if is_attribute else f"The result of {name}()"
            raise DefinitionError(
                f"{what} cannot be copied to the worker ({describe(error)}). An isolated tool can use only what can "
                "be pickled. Leave the rest to an in-process tool, and reach that with ctx.call()."
            ) from None

    async def _close_streams(self) -> None:
        if self._asks:
            await asyncio.wait(self._asks.values(), timeout=_KILL_SECONDS)
        for each in list(self._serializer.originals.values()):
            if isinstance(each, STREAMS):
                with contextlib.suppress(RuntimeError):  # An ask that is slow to end may still be inside it.
                    await each.aclose()
