"""A byte-bounded cache that drops what was used least recently."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """It shrinks only in `trim`, so its owner decides when it is safe to lose things."""

    __slots__ = ("_bytes", "_items", "_limit")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._bytes = 0
        self._items: OrderedDict[str, tuple[Value, int]] = OrderedDict()

    def __contains__(self, key: str) -> bool:
        return key in self._items

    def lacks(self, wanted: Iterable[str]) -> Iterator[str]:
        return filterfalse(self._items.__contains__, wanted)

    def __getitem__(self, key: str) -> Value:
        self._items.move_to_end(key)
        return self._items[key][0]

    def put(self, key: str, value: Value, size: int) -> None:
        old = self._items.pop(key, None)
        self._bytes += size if old is None else size - old[1]
        self._items[key] = (value, size)

    def discard(self, key: str) -> None:
        if key in self._items:
            self._bytes -= self._items.pop(key)[1]

    def trim(self) -> None:
        """The newest item stays even if it alone is too large, or it would be loaded again for every use."""
        while self._bytes > self._limit and len(self._items) > 1:
            self._bytes -= self._items.popitem(last=False)[1][1]
