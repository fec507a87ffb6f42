"""What a change can see without waiting, and how what it missed is loaded."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import filterfalse
from typing import Any, Final

from ...storage import Reader, keys
from ...storage.protocol import pages
from ...storage.records import DocumentRecord, decode
from .cache import Cache

_ROW_OVERHEAD: Final = 600
"""Roughly what a cached row takes beyond its encoded body."""


class Miss(BaseException):
    """A change needs something that is not in memory. The Ledger loads it, and runs the change again.

    It is no `Exception`, so that it passes through the handlers in users' changes.
    """

    def __init__(self, load: Callable[["View"], Awaitable[None]]) -> None:
        self.load = load


def remember(cache: Cache[Any], key: str, value: Any, body_bytes: int) -> None:
    if type(value) is DocumentRecord:
        body_bytes += 4 * (value.base_bytes + value.change_bytes)
    cache.put(key, value, body_bytes + _ROW_OVERHEAD)


class View:
    """Committed state, under the writes of the changes that are earlier in the same group."""

    __slots__ = ("_ranges", "cache", "storage", "writes")

    def __init__(self, storage: Reader, cache: Cache[Any]) -> None:
        self.storage = storage
        self.cache = cache
        self.writes: dict[str, Any] = {}
        self._ranges: dict[str, dict[str, Any]] = {}

    def get(self, key: str) -> Any:
        if key in self.writes:
            return self.writes[key]
        try:
            return self.cache[key]
        except KeyError:
            raise Miss(lambda view: view.load([key])) from None

    def require(self, wanted: Sequence[str]) -> None:
        """Misses all of these at once, rather than one by one."""
        if self.missing(wanted):
            raise Miss(lambda view: view.load(wanted))

    def scan(self, prefix: str) -> dict[str, Any]:
        """The rows under a prefix, in no order. A deleted one is None."""
        if prefix not in self._ranges:
            raise Miss(lambda view: view._load_range(prefix))
        return self._ranges[prefix] | {key: value for key, value in self.writes.items() if key.startswith(prefix)}

    async def load(self, wanted: Iterable[str]) -> None:
        if missing := self.missing(wanted):
            for key, body in zip(missing, await self.storage.get(missing), strict=True):
                remember(self.cache, key, body and decode(key, body), len(body or b""))

    async def _load_range(self, prefix: str) -> None:
        self._ranges[prefix] = {
            key: decode(key, body)
            async for page in pages(self.storage, prefix, keys.end_of(prefix))
            for key, body in page
        }

    def missing(self, wanted: Iterable[str]) -> list[str]:
        uncached = dict.fromkeys(filterfalse(self.cache.__contains__, wanted))
        return [key for key in uncached if key not in self.writes]
