"""What a watcher receives: a whole view, then the operations of each commit.

The operations are those of `ledger.changes`, and `["append", path, text]` for streamed text.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from ...storage import Json
from ...storage.values import FrozenDict, FrozenList

Operation: TypeAlias = Sequence[Json]
Path: TypeAlias = Sequence[str | int]


@dataclass(frozen=True)
class Frame:
    seq: int
    """The view holds every commit up to this one."""
    view: Json
    """The whole view as it now stands. It is read-only, and shares what did not change with the view before."""
    ops: Sequence[Operation] | None = None
    """What turned the view before into this one. None in the first frame, and in one that replaces missed frames."""
    _events: Sequence[object] = field(default=(), repr=False, compare=False)

    @cached_property
    def _json(self) -> bytes:
        """`seq` with either `view` or `ops`, on one line. It is encoded once for all watchers."""
        body = {"view": self.view} if self.ops is None else {"ops": self.ops}
        return json.dumps({"seq": self.seq, **body}, separators=(",", ":")).encode()


def apply_ops(view: Json, ops: Iterable[Operation]) -> Json:
    """The view after these operations. The one that is passed stays as it was."""
    for operation, path, *arguments in ops:
        view = _changed(view, operation, path, arguments)
    return view


def _changed(value: Json, operation: str, path: Path, arguments: Sequence[Json]) -> Json:
    if not path:
        if operation == "set":
            return arguments[0]
        if operation == "append":
            return value + arguments[0]
        index, count, inserted = arguments
        spliced = value[:index] + inserted + value[index + count :]
        return spliced if isinstance(spliced, str) else FrozenList(spliced)
    copy, step = value.copy(), path[0]
    if len(path) == 1 and operation == "delete":
        del copy[step]
    elif len(path) == 1 and operation == "set":
        copy[step] = arguments[0]
    else:
        copy[step] = _changed(copy[step], operation, path[1:], arguments)
    return FrozenDict(copy) if isinstance(copy, dict) else FrozenList(copy)
