"""What every kind of view is: a value that is loaded once, and then kept up to date from commits alone."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Hashable, Mapping
from dataclasses import fields, is_dataclass
from operator import itemgetter
from typing import Any, Final

from ...storage import Json
from ...storage.values import FrozenDict
from ..engine import Engine
from ..ledger.changes import apply_to_copies
from ..ledger.feed import Publication
from .frames import Frame, Operation, Path

EVERYTHING: Final = "*"
"""The subject that every commit touches."""


class Projection(ABC):
    def __init__(self, engine: Engine, key: Hashable, subject: str) -> None:
        self.engine = engine
        self.key = key
        """Projections with the same key have the same value, so their watchers share one."""
        self.new_subjects = [subject]
        """The conversations and document rows whose commits it needs, until the hub has taken note of them."""
        self.value: Json = None
        self.ops: list[Operation] = []
        self.events: list[object] = []
        self._unshown: dict[int, Json] = {}
        """The parts of `value` that no frame holds yet. So a commit copies a long list once, not for each edit."""

    @abstractmethod
    async def load(self) -> int:
        """Sets `value`. Returns the number of the last commit that need not be applied to it."""

    @abstractmethod
    def apply(self, commit: Publication) -> None:
        """Follows one commit, by `edit` and the methods built on it. Raises `NotFound` if the subject is gone."""

    def frame(self, seq: int) -> Frame:
        """The value, with all that has changed since the last frame."""
        frame = Frame(seq, self.value, self.ops, self.events)
        self.ops, self.events, self._unshown = [], [], {}
        return frame

    def edit(self, *operation: Json) -> None:
        self.value = apply_to_copies(self.value, [operation], self._unshown)
        self.ops.append(list(operation))

    def update(self, path: Path, old: Mapping[str, Json], new: Mapping[str, Json]) -> None:
        for name, value in new.items():
            if old[name] != value:
                self.edit("set", [*path, name], value)

    def find(self, listing: str, item_id: str) -> tuple[int, Json]:
        """Where an item belongs in a list that is sorted by id, and the item if it is there."""
        items = self.value[listing]
        index = bisect_left(items, item_id, key=itemgetter("id"))
        return index, items[index] if index < len(items) and items[index]["id"] == item_id else None

    def put(self, listing: str, item_id: str, item: Mapping[str, Json] | None) -> None:
        """Adds, changes or, with None, removes an item of such a list."""
        index, old = self.find(listing, item_id)
        if old is not None and item is not None:
            self.update([listing, index], old, item)
        elif item is not None:
            self.edit("splice", [listing], index, 0, [item])
        elif old is not None:
            self.edit("splice", [listing], index, 1, [])


def as_data(record: Any) -> Mapping[str, Json]:
    """A dataclass as JSON data. Unlike `asdict`, it does not copy the stored values that the record holds."""
    values = ((each.name, getattr(record, each.name)) for each in fields(record))
    return FrozenDict({name: as_data(value) if is_dataclass(value) else value for name, value in values})
