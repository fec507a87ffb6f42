"""Work that waits. A handler never does: it starts an effect, whose outcome comes back as a message."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from types import FunctionType
from typing import Any

from msgspec import Struct

from .base import KernelActor

_running: set["Effect"] = set()  # The loop holds its tasks only weakly.


class EffectEnded(Struct):
    effect: "Effect"
    result: Any
    error: BaseException | None


class Effect:
    """Runs `work` in a clean `contextvars` context, and sends its owner exactly one `EffectEnded`."""

    __slots__ = ("_begun", "_task", "cancelled")

    def __init__(self, owner: KernelActor, work: Callable[[], Awaitable[Any]]) -> None:
        self.cancelled = self._begun = False
        self._task = owner._myRef.base.loop.create_task(self._run(owner, work), context=contextvars.Context())
        _running.add(self)

    def cancel(self) -> None:
        # A task cancelled before its first step would never report, so one that has not begun just sees the flag.
        if self._begun and self in _running and not self.cancelled:
            self._task.cancel()
        self.cancelled = True

    async def _run(self, owner: KernelActor, work: Callable[[], Awaitable[Any]]) -> None:
        self._begun = True
        try:
            ended = EffectEnded(self, None if self.cancelled else await work(), None)
        except (KeyboardInterrupt, GeneratorExit):
            raise  # The program is ending.
        except BaseException as error:
            ended = EffectEnded(self, None, error)
        finally:
            _running.discard(self)
        if ended.error is None:
            owner._myRef.deliver_to_self(ended)
        else:  # If the whole loop is being cancelled, the harness hears of that first.
            owner.send(owner.myAddress, ended)


def is_async(function: Callable[..., Any]) -> bool:
    if type(function) is FunctionType and function.__code__.co_flags & inspect.CO_COROUTINE:
        return True
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def call_user_code(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Awaits an async function. Gives a plain one a thread, so that it may block."""
    if is_async(function):
        return await function(*args, **kwargs)
    result = await _in_thread(lambda: function(*args, **kwargs))
    return await result if inspect.isawaitable(result) else result


async def _in_thread(work: Callable[[], Any]) -> Any:
    # A thread of its own, and a daemon: a pool would queue calls, and would hold up the exit for one that hangs.
    loop = asyncio.get_running_loop()
    finished = asyncio.Event()
    result: Any = None
    failure: BaseException | None = None

    def run() -> None:
        nonlocal result, failure
        try:
            result = work()
        except BaseException as error:
            failure = error
        with contextlib.suppress(RuntimeError):  # The loop may have closed meanwhile.
            loop.call_soon_threadsafe(finished.set)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="repertory", daemon=True).start()
    await finished.wait()
    if failure is not None:
        raise failure
    return result
