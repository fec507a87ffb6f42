"""What a change can see, and how it waits for a row that is not in memory."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from itertools import filterfalse, islice
from typing import Any, Final, TypeVar

from greenlet import getcurrent, greenlet
from sortedcontainers import SortedList

from ...storage import Reader, StorageCorrupt, keys
from ...storage.large_fields import put_together
from ...storage.protocol import pages
from ...storage.records import DocumentRecord, TaskRecord, decode
from .cache import Cache

Result = TypeVar("Result")

_ROW_OVERHEAD: Final = 600
"""Roughly what a cached row takes beyond its encoded body."""


class Miss(BaseException):
    """A change needs a row that is not in memory, and cannot wait for it. Whatever it does from then on is void.

    It is no `Exception`, so that it passes through the handlers in users' changes.
    """


def remember(cache: Cache[Any], key: str, value: Any, body_bytes: int) -> None:
    if type(value) is DocumentRecord:
        body_bytes += 4 * (value.base_bytes + value.change_bytes)
    elif type(value) is TaskRecord and value.apart:
        body_bytes += sum(value.apart.values())
    cache.put(key, value, body_bytes + _ROW_OVERHEAD)


class WritesInOrder:
    """Finds the writes under a prefix. It sorts only when asked, and only the keys that were added since."""

    __slots__ = ("_keys", "_writes")

    def __init__(self, writes: dict[str, Any]) -> None:
        self._writes = writes
        self._keys: SortedList[str] = SortedList()

    def under(self, prefix: str) -> Iterator[tuple[str, Any]]:
        self._keys.update(islice(reversed(self._writes), len(self._writes) - len(self._keys)))
        return ((key, self._writes[key]) for key in self._keys.irange(prefix, keys.end_of(prefix)))


class View:
    """Committed state, under the writes of the changes that are earlier in the same group."""

    __slots__ = ("_in_order", "_on_damage", "_patient", "_ranges", "cache", "missed", "storage", "writes")

    def __init__(self, storage: Reader, cache: Cache[Any], on_damage: Callable[[StorageCorrupt], None]) -> None:
        self.storage = storage
        self.cache = cache
        self.writes: dict[str, Any] = {}
        self.missed = False
        """Whether `Miss` was raised, even if a change then caught it."""
        self._on_damage = on_damage
        self._ranges: dict[str, dict[str, Any]] = {}
        self._in_order: WritesInOrder | None = None
        self._patient: greenlet | None = None

    def get(self, key: str) -> Any:
        if key in self.writes:
            return self.writes[key]
        if key not in self.cache:
            self._wait_for(self.load, [key])
        return self.cache[key]

    def get_unless_damaged(self, key: str) -> Any:
        if key not in self.cache and key not in self.writes:
            self._wait_for(self._load_or_report, key)
        return self.writes.get(key, self.cache.get(key))

    def is_damaged(self, key: str) -> bool:
        """If so, that is reported."""
        return self.get_unless_damaged(key) is None and bool(self.missing([key]))

    def require(self, wanted: Sequence[str]) -> None:
        """Loads all of these in one trip."""
        if missing := self.missing(wanted):
            self._wait_for(self.load, missing)

    def scan(self, prefix: str) -> dict[str, Any]:
        """The rows under a prefix, in no order. A deleted one is None."""
        if prefix not in self._ranges:
            self._wait_for(self._load_range, prefix)
        self._in_order = self._in_order or WritesInOrder(self.writes)
        return self._ranges[prefix] | dict(self._in_order.under(prefix))

    async def patiently(self, change: Callable[[], Result]) -> Result:
        """Runs a plain function on a stack of its own, where it stands still while each row that it lacks is loaded.

        If a load raises, the function ends by a `Miss`, so that it cannot catch the error and go on half done.
        """
        patient = self._patient = greenlet(change)
        try:
            load_or_result = patient.switch()
            while not patient.dead:
                await load_or_result
                load_or_result = patient.switch()
        finally:
            self._patient = None
            if not patient.dead:
                self.missed = True
                patient.throw(Miss)
        result: Result = load_or_result
        return result

    def _wait_for(self, load: Callable[[Any], Awaitable[None]], what: object) -> None:
        patient = getcurrent()
        if patient is not self._patient or patient.parent is None:
            self.missed = True
            raise Miss
        patient.parent.switch(load(what))

    async def load(self, wanted: Iterable[str]) -> None:
        if missing := self.missing(wanted):
            for key, body in zip(missing, await self.storage.get(missing), strict=True):
                if type(value := body and decode(key, body)) is TaskRecord and value.apart:
                    await put_together(self.storage, value)
                remember(self.cache, key, value, len(body or b""))

    async def _load_or_report(self, key: str) -> None:
        try:
            await self.load([key])
        except StorageCorrupt as error:
            self._on_damage(error)

    async def _load_range(self, prefix: str) -> None:
        self._ranges[prefix] = {
            key: decode(key, body)
            async for page in pages(self.storage, prefix, keys.end_of(prefix))
            for key, body in page
        }

    def missing(self, wanted: Iterable[str]) -> list[str]:
        uncached = filterfalse(self.cache.__contains__, wanted)
        return list(dict.fromkeys(filterfalse(self.writes.__contains__, uncached)))
