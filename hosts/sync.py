"""Calling a harness or a client from code that is not async."""

import asyncio
import concurrent.futures.thread  # noqa: F401 (See the end of this file.)
import os
import threading
from collections.abc import AsyncIterable, Awaitable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, Final, TypeVar, overload

from ..actors import DefinitionError

__all__ = ["blocking"]

Value = TypeVar("Value")

_END: Final[Any] = object()
_EXIT_PATIENCE: Final = 10


@overload
def blocking(work: Awaitable[Value]) -> Value: ...
@overload
def blocking(work: AsyncIterable[Value]) -> Iterator[Value]: ...
def blocking(work: Awaitable[Value] | AsyncIterable[Value]) -> Value | Iterator[Value]:
    """Stands for `await`, or for `async for`, in any thread: `blocking(chat.ask("Hello."))`.

    All such calls of a process share one event loop in a thread of its own, where runs go on between them.
    """
    if isinstance(work, AsyncIterable):
        return _items(work)
    if not isinstance(work, Awaitable):
        raise DefinitionError(f'blocking() takes an async call, as in blocking(chat.ask("Hello.")), not {work!r:.80}.')
    loop = _Background.loop()
    if threading.current_thread() is _Background.thread:
        if isinstance(work, Coroutine):
            work.close()
        raise DefinitionError("blocking() would stall the event loop here. In async code, use await.")
    if loop.is_closed():  # The program is ending, and one of its own exit handlers closes something.
        return asyncio.run(_awaited(work))
    future = asyncio.run_coroutine_threadsafe(_awaited(work), loop)
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C.


async def _awaited(work: Awaitable[Value]) -> Value:
    return await work


def _items(source: AsyncIterable[Value]) -> Iterator[Value]:
    """If the caller leaves early, the loop closes the source once it is collected."""
    iterator = aiter(source)

    async def step() -> Value:
        return await anext(iterator, _END)

    while (item := blocking(step())) is not _END:
        yield item


class _Background:
    thread: threading.Thread | None = None
    _started: "Future[asyncio.AbstractEventLoop]"
    _stop: asyncio.Event
    _lock = threading.Lock()

    @classmethod
    def loop(cls) -> asyncio.AbstractEventLoop:
        with cls._lock:
            if cls.thread is None:
                cls._started, cls._stop = Future(), asyncio.Event()
                cls.thread = threading.Thread(target=asyncio.run, args=(cls._idle(),), name="repertory", daemon=True)
                cls.thread.start()
        return cls._started.result()

    @classmethod
    async def _idle(cls) -> None:
        cls._started.set_result(asyncio.get_running_loop())
        await cls._stop.wait()

    @classmethod
    def end(cls) -> None:
        """As at the end of `asyncio.run`, an open harness stops, and its unfinished work is stored."""
        if cls.thread is not None:
            cls.loop().call_soon_threadsafe(cls._stop.set)
            cls.thread.join(_EXIT_PATIENCE)

    @classmethod
    def forget(cls) -> None:
        """A forked child has none of its parent's threads."""
        cls.thread, cls._lock = None, threading.Lock()


# Closing a store takes a thread pool. Those shut down before `atexit` runs, through this list, whose last comes first.
threading._register_atexit(_Background.end)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_Background.forget)
