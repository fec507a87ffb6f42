"""What an isolated tool has in place of its context, its handles and their streams. The host does each thing asked."""

import asyncio
import inspect
from collections.abc import Coroutine
from functools import partial
from typing import Any, Protocol, Self

from ..api.contexts import Context
from ..errors import DefinitionError
from .serialization import STREAMS


class Host(Protocol):
    def print(self, text: str) -> None: ...
    def ask(self, number: int, name: str, /, *args: Any, **kwargs: Any) -> Any: ...
    async def ask_async(self, number: int, name: str, /, *args: Any, **kwargs: Any) -> Any: ...


def make_proxy(host: Host, number: int, original: type) -> object:
    kind = _Context if issubclass(original, Context) else _Stream if issubclass(original, STREAMS) else _Proxy
    return kind(host, number, original)


class _Proxy:
    """It follows the original's class, so whatever that gains works here too."""

    def __init__(self, host: Host, number: int, original: type) -> None:
        self._host, self._number, self._original = host, number, original

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._original

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self._original, name, None)
        if inspect.iscoroutinefunction(member):
            return partial(self._host.ask_async, self._number, name)
        if inspect.isfunction(member):
            return partial(self._host.ask, self._number, name)
        # No attribute of these changes during a call.
        return self.__dict__.setdefault(name, self._host.ask(self._number, "__getattribute__", name))

    def __repr__(self) -> str:
        return str(self._host.ask(self._number, "__repr__"))

    def __reduce__(self) -> str:
        raise DefinitionError(f"A {self._original.__name__} works only in the call that it was given to.")


class _Context(_Proxy):
    def print(self, text: str) -> None:
        self._host.print(str(text))

    def blocking(self, work: Coroutine[Any, Any, Any]) -> Any:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            work.close()
            raise DefinitionError("ctx.blocking() would stall the event loop here. In async code, use await.")
        return asyncio.run(work)


class _Stream(_Proxy):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        return await self._host.ask_async(self._number, "__anext__")

    async def __aenter__(self) -> Self:
        await self._host.ask_async(self._number, "__aenter__")
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._host.ask_async(self._number, "aclose")
