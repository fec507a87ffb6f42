"""The lines of a journal, and how a call finds its own: by name, arguments and occurrence, and not by position."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Final

from ...storage import Json

_OPTIONAL: Final = ("turn", "cancelled", "spare", "loose")
_stored_part: Final = attrgetter("name", "arguments", "occurrence", "data", *_OPTIONAL, "number")


@dataclass(slots=True, eq=False)
class JournalLine:
    name: str
    arguments: str
    occurrence: int
    data: Mapping[str, Json] = field(default_factory=dict)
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

    def copy(self) -> "JournalLine":
        """For a change to write, since that may run twice or be rejected."""
        return JournalLine(*_stored_part(self))

    def follow(self, stored: "JournalLine") -> None:
        self.data, self.turn, self.cancelled, self.spare, self.loose, self.number = _stored_part(stored)[3:]

    def to_row(self) -> dict[str, Json]:
        row = {"name": self.name, "arguments": self.arguments, "occurrence": self.occurrence, "data": self.data}
        return row | {name: value for name in _OPTIONAL if (value := getattr(self, name))}


class Lines:
    """Those that were stored, and those of this run's new calls."""

    def __init__(self, rows: Sequence[Json]) -> None:
        self._all = [JournalLine(**row, number=number) for number, row in enumerate(rows)]
        self._unclaimed: dict[str, dict[str, deque[JournalLine]]] = {}
        for line in sorted(self._all, key=lambda each: each.occurrence):
            self._unclaimed.setdefault(line.name, {}).setdefault(line.arguments, deque()).append(line)
        self._in_order: defaultdict[str, deque[JournalLine]] = defaultdict(deque)
        for line in self._all:
            if not line.spare:
                self._in_order[line.name].append(line)
        self._due = Counter({name: len(lines) for name, lines in self._in_order.items()})
        self._occurrences: Counter[tuple[str, str]] = Counter()

    def __iter__(self) -> Iterator[JournalLine]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def awaits(self, name: str) -> bool:
        """Whether the rerun has yet to come by a line of this name."""
        return self._due[name] > 0

    def claim(self, name: str, arguments: str) -> JournalLine | None:
        """The call's stored line, or a new one. None if lines of its name are left, all with other arguments."""
        occurrence = self._occurrences[name, arguments] + 1
        if same := self._unclaimed.get(name, {}).get(arguments):
            if same[0].occurrence <= occurrence:
                return self._take(same)
        elif self.awaits(name):
            return None
        self._occurrences[name, arguments] = occurrence
        self._all.append(line := JournalLine(name, arguments, occurrence))
        return line

    def adopt(self, name: str, *, only_loose: bool) -> JournalLine | None:
        """The oldest line of this name that is left, whatever its arguments."""
        left = self._in_order[name]
        while left and left[0].claimed_at:
            left.popleft()
        line = next((each for each in left if not each.claimed_at and (each.loose or not only_loose)), None)
        return line and self._take(self._unclaimed[name][line.arguments])

    def _take(self, same: deque[JournalLine]) -> JournalLine:
        line = same.popleft()
        if not same:
            del self._unclaimed[line.name][line.arguments]
        self._due[line.name] -= not line.spare
        self._occurrences[line.name, line.arguments] = line.occurrence
        return line
