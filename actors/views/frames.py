"""What a watcher receives: a whole view, then the operations of each commit."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from ...storage import Json

Operation: TypeAlias = Sequence[Json]
Path: TypeAlias = Sequence[str | int]


@dataclass(frozen=True)
class Frame:
    """One item of a watch: the whole view after a commit, and the changes that led to it."""

    seq: int
    """The view holds every commit up to this one."""
    view: Json
    """The whole view as it now stands. It is read-only, and shares what did not change with the view before."""
    ops: Sequence[Operation] | None = None
    """What turned the view before into this one. None in the first frame, and in one that replaces missed frames."""
    _events: Sequence[object] = field(default=(), repr=False, compare=False)

    @cached_property
    def _json(self) -> bytes:
        """`seq` and `ops`, on one line. They are encoded once for all watchers."""
        return json.dumps({"seq": self.seq, "ops": self.ops}, separators=(",", ":")).encode()
