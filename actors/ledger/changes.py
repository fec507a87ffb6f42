"""The difference between two JSON values, as operations.

An operation is `["set", path, value]`, `["delete", path]` or `["splice", path, index, count, inserted]`, which replaces
`count` items of a list, or code points of a string. A path is a list of keys and indexes. Views also have
`["append", path, text]`, for streamed text.

JSON Patch has nothing for strings or runs of items, so appending to a long text would store all of it again.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Final

from ...storage import Json
from ...storage.values import FrozenDict, FrozenList, pack

_SHORT_STRING: Final = 64
_PIECE: Final = 65_536


def difference(old: Json, new: Json, path: tuple[str | int, ...] = ()) -> Iterator[list[Json]]:
    if _same(old, new):
        return
    if isinstance(old, dict) and isinstance(new, dict) and _keeps_order(old, new):
        yield from (["delete", [*path, key]] for key in old if key not in new)
        for key, value in new.items():
            yield from difference(old[key], value, (*path, key)) if key in old else [["set", [*path, key], value]]
    elif isinstance(old, list) and isinstance(new, list):
        yield from _list_difference(old, new, path)
    elif isinstance(old, str) and isinstance(new, str) and len(new) > _SHORT_STRING:
        start = _shared_start(old, new)
        end = _shared_start(old[start:][::-1], new[start:][::-1])
        yield ["splice", list(path), start, len(old) - start - end, new[start : len(new) - end]]
    else:
        yield ["set", list(path), new]


def _shared_start(old: str, new: str) -> int:
    """Halves what is left to compare, so that all the slices together are no longer than the text."""
    shared, most = 0, min(len(old), len(new))
    while shared < most:
        middle = (shared + most + 1) // 2
        shared, most = (middle, most) if new.startswith(old[shared:middle], shared) else (shared, middle - 1)
    return shared


def _same(old: Json, new: Json) -> bool:
    # Python holds True, 1 and 1.0 equal, and ignores the order of keys. Their encodings do not.
    return old is new or (old == new and pack(old) == pack(new))


def _keeps_order(old: dict[str, Json], new: dict[str, Json]) -> bool:
    kept = [key for key in old if key in new]
    return kept == list(new)[: len(kept)]


def _list_difference(old: list[Json], new: list[Json], path: tuple[str | int, ...]) -> Iterator[list[Json]]:
    # Matches items by content, so that an edit at each end of a long list, or a sliding window, stays small.
    old_bodies, new_bodies = [pack(item) for item in old], [pack(item) for item in new]
    places: dict[bytes, list[int]] = {}
    for index in reversed(range(len(old))):
        places.setdefault(old_bodies[index], []).append(index)
    taken = written = 0
    for index in range(len(new) + 1):
        match = len(old) if index == len(new) else _next_place(places.get(new_bodies[index], []), taken)
        if match is None or not _worth_matching(old_bodies, new_bodies, match, index, taken):
            continue
        if match - taken == index - written:
            for offset in range(index - written):
                yield from difference(old[taken + offset], new[written + offset], (*path, written + offset))
        else:
            yield ["splice", list(path), written, match - taken, new[written:index]]
        taken, written = match + 1, index + 1


def _next_place(places: list[int], start: int) -> int | None:
    while places and places[-1] < start:
        places.pop()
    return places[-1] if places else None


def _worth_matching(old: list[bytes], new: list[bytes], match: int, index: int, taken: int) -> bool:
    """A lone item that was moved forward must not make all that it jumped look deleted."""
    return match == taken or index == len(new) or old[match + 1 : match + 2] == new[index + 1 : index + 2]


def apply_ops(view: Json, ops: Iterable[Sequence[Json]]) -> Json:
    """A view, or a document's data, after these operations. The one that is passed stays as it was."""
    return apply_to_copies(view, ops, {})


def apply_to_copies(view: Json, ops: Iterable[Sequence[Json]], copies: dict[int, Json]) -> Json:
    """Each container on the way is copied once and noted in `copies`, and from then on changed in place."""
    root: Any = FrozenList([view])
    editing: dict[int, Json] = {}  # The containers that hold `_Pieces`.

    def own(holder: Any, step: str | int) -> Any:
        if id(item := holder[step]) not in copies:
            item = FrozenDict(item) if isinstance(item, dict) else FrozenList(item)
            copies[id(item)] = item
            _plain(holder).__setitem__(holder, step, item)
        return item

    for operation, path, *rest in ops:
        holder, last = root, 0
        for step in path:
            holder, last = own(holder, last), step
        if operation == "delete":
            _plain(holder).__delitem__(holder, last)
        elif operation == "set":
            _plain(holder).__setitem__(holder, last, rest[0])
        elif isinstance(text := holder[last], list):
            list.__setitem__(own(holder, last), slice(rest[0], rest[0] + rest[1]), rest[2])
        else:
            start, count, inserted = rest if operation == "splice" else (len(text), 0, rest[0])
            if isinstance(text, _Pieces):
                text.splice(start, count, inserted)
                continue
            text = text[:start] + inserted + text[start + count :]
            if len(text) > _PIECE:
                text, editing[id(holder)] = _Pieces(text), holder
            _plain(holder).__setitem__(holder, last, text)
    for holder in editing.values():
        for step, item in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(item, _Pieces):
                _plain(holder).__setitem__(holder, step, "".join(item.pieces))
    return root[0]


class _Pieces:
    """A long text under edit. Replaying a document's history would otherwise copy all of it for each change."""

    def __init__(self, text: str) -> None:
        self.pieces = [text]

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def splice(self, start: int, count: int, inserted: str) -> None:
        ends = [0, *accumulate(map(len, self.pieces))]
        first, last = (bisect_left(ends, each, 1, len(self.pieces)) - 1 for each in (start, start + count))
        text = self.pieces[first][: start - ends[first]] + inserted + self.pieces[last][start + count - ends[last] :]
        self.pieces[first : last + 1] = [text[at : at + _PIECE] for at in range(0, len(text) or 1, _PIECE)]


def _plain(frozen: Json) -> Any:
    return dict if isinstance(frozen, dict) else list
