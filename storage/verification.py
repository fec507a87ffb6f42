"""Checking a whole store."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from .errors import StorageCorrupt
from .invariants import MALFORMED, Invariants, Need
from .large_fields import put_together
from .protocol import Reader, Row, SelfChecks, Sizes, snapshot_of
from .records import TaskRecord, decode
from .transfer import ASSUMED_BYTES, IMPORTING, Progress, all_rows, rows_that_fit

_ID_IN_KEY: Final = re.compile(r"(?!name/|tag/|signal/).*?/[cest]([0-9]+_[0-9a-f]+)")
_DAMAGED: Final = object()


@dataclass(frozen=True, slots=True)
class Problem:
    """One fault that verifying found in a store. Print it for a line that says where it is and what is wrong."""

    key: str | None
    """The row at fault, unless the fault is the back end's own."""
    message: str

    @property
    def conversation(self) -> str | None:
        """The id of the conversation that the row belongs to."""
        found = _ID_IN_KEY.match(self.key or "")
        return f"c{found[1]}" if found else None

    def __str__(self) -> str:
        return f"{self.key}: {self.message}" if self.key else self.message


async def verify(storage: Reader, *, progress: Progress | None = None) -> list[Problem]:
    """Everything that is wrong with an open store, which may be in use. It changes nothing."""
    walk = _Walk()
    try:
        if isinstance(storage, SelfChecks):
            walk.damage += [Problem(None, fault) for fault in await storage.check()]
        async with snapshot_of(storage) as snapshot:
            if await walk.values(snapshot, [IMPORTING]):
                return [Problem(IMPORTING, "An import or backup into this store did not finish. Run it again.")]
            async for page in all_rows(snapshot, progress, walk.note_damage):
                await walk.take(snapshot, page)
        walk.faults += [Problem(*fault) for fault in walk.invariants.of_store()]
    except StorageCorrupt as error:
        walk.damage.append(Problem(None, f"The check could not go on. {error}"))
    # What else is off in a conversation with an unreadable row is most likely that row's doing.
    affected = {problem.conversation for problem in walk.damage} - {None}
    return walk.damage + [problem for problem in walk.faults if problem.conversation not in affected]


class _Walk:
    def __init__(self) -> None:
        self.invariants = Invariants()
        self.damage: list[Problem] = []
        self.faults: list[Problem] = []

    def note_damage(self, error: StorageCorrupt) -> None:
        self.damage.append(Problem(error.key, "It is damaged, and does not match its checksum."))

    async def take(self, reader: Reader, page: Sequence[Row]) -> None:
        needs: dict[str, list[tuple[str, Need]]] = {}
        for key, body in page:
            try:
                if type(value := decode(key, body)) is TaskRecord and value.apart and value.outcome is None:
                    await put_together(reader, value)
                for finding in self.invariants.of_row(key, value):
                    if isinstance(finding, Need):
                        needs.setdefault(finding.key, []).append((key, finding))
                    else:
                        self.faults.append(Problem(key, finding))
            except (StorageCorrupt, *MALFORMED) as error:
                self.damage.append(Problem(key, f"It is not a row of its kind ({error.__cause__ or error})."))
        sizes = dict.fromkeys(needs, ASSUMED_BYTES)
        if isinstance(reader, Sizes):
            found = await reader.sizes_of(list(needs))
            # A row that only has to exist, such as a blob, is not read.
            sizes = {
                key: found.get(key, 0) for key in needs if key not in found or any(n.agrees for _, n in needs[key])
            }
        unread = list(sizes)
        while unread:
            count = rows_that_fit(map(sizes.__getitem__, unread))
            wanted, unread = unread[:count], unread[count:]
            self._check([each for key in wanted for each in needs[key]], await self.values(reader, wanted))

    def _check(self, needs: Sequence[tuple[str, Need]], found: Mapping[str, Any]) -> None:
        for key, need in needs:
            if need.key not in found:
                self.faults.append(Problem(key, f"Its {need.role}, {need.key}, is missing."))
            elif not _agrees(need, found[need.key]):
                self.faults.append(Problem(key, f"Its {need.role}, {need.key}, does not agree with it."))

    async def values(self, reader: Reader, wanted: Sequence[str]) -> dict[str, Any]:
        """The rows that exist. A damaged one is reported when the walk reaches it, not here."""
        try:
            bodies = await reader.get(wanted)
            return {key: decode(key, body) for key, body in zip(wanted, bodies, strict=True) if body is not None}
        except StorageCorrupt as error:
            if error.key is None or error.key not in wanted:
                raise
        if len(wanted) == 1:
            return {wanted[0]: _DAMAGED}
        half = len(wanted) // 2
        return await self.values(reader, wanted[:half]) | await self.values(reader, wanted[half:])


def _agrees(need: Need, value: object) -> bool:
    try:
        return need.agrees is None or value is _DAMAGED or bool(need.agrees(value))
    except MALFORMED:
        return False
