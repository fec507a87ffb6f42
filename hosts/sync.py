"""Calling a harness or a client from code that is not async."""

import asyncio
import atexit
import concurrent.futures
import os
import threading
from collections.abc import AsyncIterable, Awaitable, Coroutine, Iterator
from typing import Any, Final, TypeVar, overload

from ..actors import DefinitionError
from ..storage.disk import LastingPool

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
    _loop: asyncio.AbstractEventLoop
    _lock = threading.Lock()

    @classmethod
    def loop(cls) -> asyncio.AbstractEventLoop:
        with cls._lock:
            if cls.thread is None:
                cls._loop = asyncio.new_event_loop()
                cls._loop.set_default_executor(LastingPool(thread_name_prefix="repertory"))
                cls.thread = threading.Thread(target=cls._loop.run_forever, name="repertory", daemon=True)
                cls.thread.start()
        return cls._loop

    @classmethod
    def end(cls) -> None:
        """As at the end of `asyncio.run`, an open harness stops. The loop goes on, for later exit handlers."""
        if cls.thread is not None:
            ending = asyncio.run_coroutine_threadsafe(_cancel_the_rest(), cls._loop)
            concurrent.futures.wait([ending], _EXIT_PATIENCE)

    @classmethod
    def forget(cls) -> None:
        """A forked child has none of its parent's threads."""
        cls.thread, cls._lock = None, threading.Lock()


async def _cancel_the_rest() -> None:
    rest = asyncio.all_tasks() - {asyncio.current_task()}
    for task in rest:
        task.cancel()
    await asyncio.gather(*rest, return_exceptions=True)


atexit.register(_Background.end)
os.register_at_fork(after_in_child=_Background.forget)
