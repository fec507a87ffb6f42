"""A byte-bounded cache that drops what was put in longest ago."""

from collections import OrderedDict
from typing import TypeVar

Value = TypeVar("Value")


class Cache(dict[str, Value]):
    """Read it as a dict, and change it only by these methods.

    Live work keeps rewriting its rows, so reads need not count as use. It shrinks only in `trim`, so its owner decides
    when it is safe to lose things.
    """

    __slots__ = ("_bytes", "_large", "_limit", "_sizes")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._bytes = 0
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._large: dict[str, int] = {}
        """Items of over half the limit, with their sizes. They do not count, or each would push out all the rest."""

    def put(self, key: str, value: Value, size: int) -> None:
        self._bytes -= self._sizes.pop(key, 0)
        if 2 * size > self._limit:
            self._large[key] = size
        else:
            if self._large:
                self._large.pop(key, None)
            self._sizes[key] = size
            self._bytes += size
        self[key] = value

    def discard(self, key: str) -> None:
        if key in self:
            self._bytes -= self._sizes.pop(key, 0)
            self._large.pop(key, None)
            del self[key]

    def trim(self) -> None:
        """One large item stays until another comes, or it would be loaded again for every use."""
        while self._bytes > self._limit:
            self.discard(next(iter(self._sizes)))
        if self._large:
            stays = max(self._large, key=self._large.__getitem__)
            for key in self._large.keys() - {stays}:
                del self[key]
            self._large = {stays: 0}
