"""Stored values: immutable JSON data, and its msgpack encoding."""

import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, Final, NoReturn, TypeAlias

import msgpack

from .errors import LimitExceeded, NotStorable

Json: TypeAlias = Any
"""None, a bool, a number, a string, or a list or string-keyed dict of these."""

MAX_NESTING: Final = 100
MAX_VALUE_BYTES: Final = 32 * 1024 * 1024


def _refuse_change(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError("Stored values are read-only. Change a copy: copy.deepcopy(value) gives plain dicts and lists.")


class FrozenDict(dict[str, Any]):
    """A dict that refuses changes, so that one committed value can be handed to every reader."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class FrozenList(list[Any]):
    """A list that refuses changes."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


EMPTY: Final = FrozenDict()


def clean_text(text: str) -> str:
    """Joins surrogate pairs and turns lone halves into U+FFFD, since UTF-8 can hold neither."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def freeze(value: object, what: str = "The value") -> Json:
    """An immutable copy of `value`, checked to be JSON data within the limits. `what` names it in errors."""
    if type(value) is str and len(value) < MAX_VALUE_BYTES // 8:
        return clean_text(value)
    frozen = _freeze(value, what, 0)
    if frozen and (size := len(pack(frozen))) > MAX_VALUE_BYTES:
        raise LimitExceeded(
            f"{what} takes {size:,} bytes, and the limit is {MAX_VALUE_BYTES:,}. "
            "Keep large data in a file or an object store, and store its address."
        )
    return frozen


def _freeze(value: object, what: str, depth: int) -> Json:
    if isinstance(value, str):
        return clean_text(str.__str__(value))
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise NotStorable(f"{what} holds an integer that does not fit in 64 bits. Store it as a string.")
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise NotStorable(f"{what} holds {value}, which JSON cannot express. Store None or a string instead.")
        return float(value)
    if depth >= MAX_NESTING:
        raise LimitExceeded(f"{what} is nested more than {MAX_NESTING} levels deep, or holds itself. Flatten it.")
    if isinstance(value, (list, tuple)):
        return FrozenList([_freeze(item, what, depth + 1) for item in value])
    if isinstance(value, (dict, Mapping)):
        return FrozenDict({_freeze_key(key, what): _freeze(item, what, depth + 1) for key, item in value.items()})
    raise NotStorable(
        f"{what} holds a value of type {type(value).__name__}, which is not JSON data. "
        "Use dicts, lists, strings, numbers, booleans and None."
    )


def _freeze_key(key: object, what: str) -> str:
    if not isinstance(key, str):
        raise NotStorable(f"{what} has the key {key!r}, and JSON keys are strings. Convert it with str().")
    return clean_text(str.__str__(key))


def thaw(value: Json) -> Json:
    """A mutable copy of JSON data."""
    if isinstance(value, dict):
        return {key: thaw(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [thaw(item) for item in value]
    return value


class _Packers(threading.local):
    """Making a packer costs more than most rows do, and one cannot be shared between threads."""

    def __init__(self) -> None:
        self.pack: Callable[[Json], bytes] = msgpack.Packer(buf_size=4096).pack


packers: Final = _Packers()


def pack(value: Json) -> bytes:
    return packers.pack(value)


def unpack(body: bytes) -> Json:
    return msgpack.unpackb(body, object_hook=FrozenDict, list_hook=FrozenList)
