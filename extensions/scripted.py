"""An in-process model, for tests, demos and benchmarks."""

import inspect
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from ..actors import Call, Deferred, DefinitionError, Emit, ModelError, ModelInfo, Provider, Request, Response, Usage


class Scripted(Provider):
    """`reply(request)`, plain or async, returns a `str`, a `Call`, a list of them, or a whole `Response`.

    An async generator streams its strings. Raise `ModelError` to fail a request. A plain `reply` runs on the event
    loop, so it must not block. Usage is estimated from the length of the text, and costs nothing.
    """

    def __init__(self, reply: Callable[[Request], Any], *, context_window: int | None = None) -> None:
        if not callable(reply):
            raise DefinitionError(f"Scripted takes a function, as in Scripted(lambda request: {reply!r:.80}).")
        self._reply = reply
        self._info = ModelInfo(context_window, priced=True)

    def describe(self, model: str) -> ModelInfo:
        return self._info

    async def generate(self, request: Request, emit: Emit) -> Response | Deferred:
        window = self._info.context_window
        if window is not None and request.estimated_tokens > window:
            raise ModelError(f"The request has {request.estimated_tokens} tokens, and {window} fit.", overflow=True)
        reply = self._reply(request)
        if not isinstance(reply, (str, Call)):
            if inspect.isasyncgen(reply):
                reply = await _stream(reply, emit)
            elif inspect.isawaitable(reply):
                reply = await reply
            if isinstance(reply, (Response, Deferred)):
                return reply
        texts, calls = [], []
        for part in reply if isinstance(reply, (list, tuple)) else [reply]:
            if isinstance(part, str):
                texts.append(part)
            elif isinstance(part, Call):
                calls.append(part)
            else:
                raise ModelError(f"A scripted reply is a str, a Call or a list of them, not {reply!r:.80}.")
        text = "".join(texts)
        return Response(text, calls, usage=Usage(request.estimated_tokens, 1 + len(text) // 4 + 10 * len(calls)))


async def _stream(pieces: AsyncGenerator[Any, Any], emit: Emit) -> list[Any]:
    parts = []
    async with aclosing(pieces):
        async for piece in pieces:
            if isinstance(piece, str):
                emit("text", piece)
            parts += piece if isinstance(piece, list) else [piece]
    return parts
