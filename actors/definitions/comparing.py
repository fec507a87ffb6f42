"""What a value would lose on its way through a store. Findings name places and types, and never quote values."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from datetime import datetime, time
from functools import cache
from typing import Any, Final

from pydantic import BaseModel

from ...storage import Json
from ...storage.values import FrozenDict, FrozenList

_SCALARS: Final = frozenset({str, int, float, bool, type(None)})
_THAWED: Final[Mapping[type, type]] = {FrozenDict: dict, FrozenList: list}
_ABSENT: Final = object()

_ALTERED: Final = (
    "would come back changed. Store only what its validators leave as it is, and keep no state in private "
    "attributes or excluded fields."
)
_ZONED: Final = (
    "is a time in a named zone, and would come back with a fixed offset, which is wrong once the clocks change. "
    "Store it in UTC or with no zone, and keep the zone in a field of type ZoneInfo."
)


@dataclass(frozen=True, slots=True)
class Change:
    problem: str
    path: tuple[object, ...] = ()


def change_between(given: Any, back: Any) -> Change | None:
    """The first place where `back` is not equal to `given`, or not of its type."""
    kind: Any = type(given)
    if kind in _SCALARS and given == back:  # A declared type may widen it, as float does 0.
        return None
    if kind is not type(back) and _class_of(given) is not _class_of(back):
        return Change(_retyped(given, back))
    if isinstance(given, BaseModel) or is_dataclass(kind):
        return _first_change(_attributes(given, back))
    if isinstance(given, Mapping | list | tuple | deque | set | frozenset):
        return _change_of_items(given, back)
    if isinstance(given, datetime | time) and _loses_zone(given, back):
        return Change(_ZONED)
    if kind.__eq__ is object.__eq__ and given is not back and hasattr(given, "__dict__"):
        return change_between(vars(given), vars(back))
    equal = given == back
    return None if (equal.all() if hasattr(equal, "all") else equal) else Change(_ALTERED)  # Arrays compare by item.


def _first_change(parts: Iterable[tuple[object, Any, Any]]) -> Change | None:
    for step, given, back in parts:
        if type(given) in _SCALARS and given == back:
            continue
        if change := change_between(given, back):
            return Change(change.problem, (step, *change.path))
    return None


def _change_of_items(given: Any, back: Any) -> Change | None:
    if len(given) != len(back) or getattr(given, "maxlen", None) != getattr(back, "maxlen", None):
        return Change(_ALTERED)
    if not isinstance(given, Mapping | set | frozenset):
        return _first_change(zip(range(len(given)), given, back, strict=True))
    twins = {each: each for each in back}
    for each, in_place in zip(given, back, strict=True):
        if change := change_between(each, twins.get(each, in_place)):
            return Change(f"has a {'key' if isinstance(given, Mapping) else 'member'} that {change.problem}")
    if isinstance(given, Mapping):
        return _first_change((key, item, back.get(key, _ABSENT)) for key, item in given.items())
    return None


def _attributes(given: Any, back: Any) -> Iterator[tuple[str, Any, Any]]:
    kind: type = type(given)
    declared = _field_names(kind)
    for name in declared:
        yield name, getattr(given, name, _ABSENT), getattr(back, name, _ABSENT)
    if isinstance(given, BaseModel):
        for name, item in (given.__pydantic_extra__ or {}).items():
            yield name, item, (back.__pydantic_extra__ or {}).get(name, _ABSENT)
        for name, item in (given.__pydantic_private__ or {}).items():
            yield name, item, getattr(back, name, _ABSENT)
    elif len(getattr(given, "__dict__", ())) > len(declared):
        yield from ((name, None, _ABSENT) for name in vars(given) if name[:2] != "__" and not hasattr(back, name))


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(kind.model_fields if issubclass(kind, BaseModel) else (each.name for each in fields(kind)))


def _class_of(value: object) -> type:
    """`Box` for a `Box[int]`, and `dict` for a stored one."""
    if isinstance(value, BaseModel):
        return value.__pydantic_generic_metadata__["origin"] or type(value)
    return _THAWED.get(type(value), type(value))


def _retyped(given: object, back: object) -> str:
    if back is _ABSENT:
        return "is no field of its class, and would be lost. Declare it as one."
    was, now = _class_of(given), _class_of(back)
    remedy = f"Declare its type as {was.__name__}, or convert it first."
    if isinstance(back, BaseModel) or is_dataclass(back):
        remedy = "Declare a union of the classes, and tell them apart by a field such as kind: Literal[...]."
    return f"is of type {was.__name__}, and would come back as {now.__name__}. {remedy}"


def _loses_zone(given: datetime | time, back: Any) -> bool:
    """Only a zone with no rules has an offset apart from any date."""
    zone = given.tzinfo
    return zone is not None and zone.utcoffset(None) is None and str(zone) != str(back.tzinfo)


def keeps_instances(given: Any, described: Any) -> bool:
    """Whether the value that `given` describes has all of its parts, unchanged unless they were plain data."""
    if type(given) in _SCALARS:
        return described is not _ABSENT
    if _class_of(given) is list:
        fits = isinstance(described, Collection) and len(described) == len(given)
        if fits and isinstance(described, set | frozenset):
            return all(type(each) in _SCALARS or each in list(described) for each in given)
        return fits and all(map(keeps_instances, given, described))
    if _class_of(given) is not dict:
        return change_between(given, described) is None
    if isinstance(described, Mapping):
        return change_between(list(given), list(described)) is None and all(
            map(keeps_instances, given.values(), described.values())
        )
    return all(keeps_instances(item, getattr(described, str(key), _ABSENT)) for key, item in given.items())


def unread(stored: Json, kept: Json, path: tuple[object, ...] = ()) -> Iterator[tuple[tuple[object, ...], bool]]:
    """The places in `stored` that `kept` lacks, each with whether it is a field, and not some items of a list."""
    if stored == kept:
        return
    if isinstance(stored, dict) and isinstance(kept, dict):
        for key, item in stored.items():
            yield from unread(item, kept[key], (*path, key)) if key in kept else [((*path, key), True)]
    elif isinstance(stored, list) and isinstance(kept, list):
        if len(kept) < len(stored):
            yield path, False
        else:
            for index, item in enumerate(stored):
                yield from unread(item, kept[index], (*path, index))
