"""The lines of a journal, and how a call finds its own: by name, arguments and occurrence, and not by position."""

from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from ...storage import Json
from ...storage.values import EMPTY


class JournalLine(Struct, eq=False, gc=False):
    name: str
    arguments: str
    occurrence: int
    data: Mapping[str, Json] = EMPTY
    """A `value`, an `error` or the `fault` of what it awaited. Before that, its `failures` and the time `until`."""
    turn: Sequence[int] = ()
    """When it ended, among calls that ran side by side."""
    cancelled: bool = False
    """The function gave up waiting for it."""
    spare: bool = False
    """It followed a failure that has been forgotten, so a rerun need not come by it."""
    loose: bool = False
    """Its failure faulted the task, so the deploy that mends that may change its arguments."""
    number: int | None = None
    """Its row. It has none until it is written."""
    claimed_at: int = 0
    ended_at: int | None = None
    """Both count the calls that this run of the function had made by then."""

    @property
    def has_failed(self) -> bool:
        return "error" in self.data or "fault" in self.data

    @property
    def has_outcome(self) -> bool:
        return "value" in self.data or self.has_failed

    def follow(self, stored: "JournalLine") -> None:
        self.data, self.turn, self.number = stored.data, stored.turn, stored.number
        self.cancelled, self.spare, self.loose = stored.cancelled, stored.spare, stored.loose

    def to_row(self) -> dict[str, Json]:
        row = {"name": self.name, "arguments": self.arguments, "occurrence": self.occurrence, "data": self.data}
        for name in ("turn", "cancelled", "spare", "loose"):
            if value := getattr(self, name):
                row[name] = value
        return row


class Lines:
    """Those that were stored, and those of this run's new calls."""

    def __init__(self, rows: Sequence[Json]) -> None:
        self._all: list[JournalLine] = []
        self._due: dict[str, OrderedDict[JournalLine, None]] = {}
        """By name, those that the rerun has yet to come by, oldest first."""
        self._unclaimed: dict[tuple[str, str], deque[JournalLine]] = {}
        self._occurrences: dict[tuple[str, str], int] = {}
        for number, row in enumerate(rows):
            self._all.append(line := JournalLine(**row, number=number))
            if not line.spare:
                self._due.setdefault(line.name, OrderedDict())[line] = None
        for line in sorted(self._all, key=lambda each: each.occurrence):
            self._unclaimed.setdefault((line.name, line.arguments), deque()).append(line)

    def __iter__(self) -> Iterator[JournalLine]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def awaits(self, name: str) -> bool:
        """Whether the rerun has yet to come by a line of this name."""
        return bool(self._due.get(name))

    def claim(self, name: str, arguments: str) -> JournalLine | None:
        """The call's stored line, or a new one. None if lines of its name are left, all with other arguments."""
        occurrence = self._occurrences.get((name, arguments), 0) + 1
        if same := self._unclaimed.get((name, arguments)):
            if same[0].occurrence <= occurrence:
                return self._take(same)
        elif self.awaits(name):
            return None
        self._occurrences[name, arguments] = occurrence
        self._all.append(line := JournalLine(name, arguments, occurrence))
        return line

    def adopt(self, name: str, *, only_loose: bool) -> JournalLine | None:
        """The oldest line of this name that is left, whatever its arguments."""
        line = next((each for each in self._due.get(name, ()) if each.loose or not only_loose), None)
        return line and self._take(self._unclaimed[name, line.arguments])

    def _take(self, same: deque[JournalLine]) -> JournalLine:
        line = same.popleft()
        if not line.spare:
            del self._due[line.name][line]
        self._occurrences[line.name, line.arguments] = line.occurrence
        return line
