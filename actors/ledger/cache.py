"""A byte-bounded cache that drops what was put in longest ago."""

from collections import OrderedDict
from typing import TypeVar

Value = TypeVar("Value")


class Cache(dict[str, Value]):
    """Read it as a dict, and change it only by these methods.

    Live work keeps rewriting its rows, so reads need not count as use. It shrinks only in `trim`, so its owner decides
    when it is safe to lose things.
    """

    __slots__ = ("_bytes", "_limit", "_sizes")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._bytes = 0
        self._sizes: OrderedDict[str, int] = OrderedDict()

    def put(self, key: str, value: Value, size: int) -> None:
        self._bytes += size - self._sizes.pop(key, 0)
        self._sizes[key] = size
        self[key] = value

    def discard(self, key: str) -> None:
        if key in self:
            self._bytes -= self._sizes.pop(key)
            del self[key]

    def trim(self) -> None:
        """The newest item stays even if it alone is too large, or it would be loaded again for every use."""
        while self._bytes > self._limit and len(self) > 1:
            self.discard(next(iter(self._sizes)))
