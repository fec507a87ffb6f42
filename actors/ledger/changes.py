"""The difference between two JSON values, as operations.

An operation is `["set", path, value]`, `["delete", path]` or `["splice", path, index, count, inserted]`, which replaces
`count` items of a list, or code points of a string. A path is a list of keys and indexes. Views also have
`["append", path, text]`, for streamed text.

JSON Patch has nothing for strings or runs of items, so appending to a long text would store all of it again.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from ...storage import Json
from ...storage.values import FrozenDict, FrozenList, pack

_SHORT_STRING: Final = 64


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
    return bisect_left(range(min(len(old), len(new))), True, key=lambda end: not new.startswith(old[: end + 1]))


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
        elif operation != "splice":
            _plain(holder).__setitem__(holder, last, rest[0] if operation == "set" else holder[last] + rest[0])
        elif isinstance(text := holder[last], str):
            _plain(holder).__setitem__(holder, last, text[: rest[0]] + rest[2] + text[rest[0] + rest[1] :])
        else:
            list.__setitem__(own(holder, last), slice(rest[0], rest[0] + rest[1]), rest[2])
    return root[0]


def _plain(frozen: Json) -> Any:
    return dict if isinstance(frozen, dict) else list
