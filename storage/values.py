"""Stored values: immutable JSON data, and its msgpack encoding."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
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
JSON_TYPES: Final = frozenset({str, int, float, bool, type(None), list, dict, FrozenList, FrozenDict})


def clean_text(text: str) -> str:
    """Joins surrogate pairs and turns lone halves into U+FFFD, since UTF-8 can hold neither."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def freeze(value: object, what: str = "The value") -> Json:
    """An immutable copy of `value` as JSON data, in which a tuple is a list and text is clean. `what` is for errors."""
    if value is None:
        return None
    if type(value) is str and len(value) < MAX_VALUE_BYTES // 8:
        return clean_text(value)
    return _frozen(value, what, exact=False)


def freeze_exact(value: object, what: str) -> Json:
    """As `freeze`, for the app's own values: refuses one that would come back as something else."""
    return _frozen(value, what, exact=True)


class _UnfitError(Exception):
    """Gathers its place on the way up, so that a good value pays nothing for it."""

    def __init__(self, found: str, remedy: str) -> None:
        self.found, self.remedy = found, remedy
        self.path: list[object] = []


def place(path: Sequence[object]) -> str:
    """Where in a value something is, to go into a message."""
    return f" at {'.'.join(clean_text(f'{step!s:.60}') for step in path)}" if path else ""


def _frozen(value: object, what: str, exact: bool) -> Json:
    try:
        frozen = _freeze(value, what, exact, 0)
    except _UnfitError as unfit:
        raise NotStorable(f"{what} holds {unfit.found}{place(unfit.path)}. {unfit.remedy}") from None
    if frozen and type(frozen) is not int and (size := len(pack(frozen))) > MAX_VALUE_BYTES:
        raise LimitExceeded(
            f"{what} takes {size:,} bytes, and the limit is {MAX_VALUE_BYTES:,}. "
            "Keep large data in a file or an object store, and store its address."
        )
    return frozen


def _freeze(value: object, what: str, exact: bool, depth: int) -> Json:
    if exact and type(value) not in JSON_TYPES:
        raise _not_json(value)
    if isinstance(value, str):
        return _freeze_text(value, exact)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise _UnfitError("an integer that does not fit in 64 bits", "Store it as a string.")
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _UnfitError(str(value), "JSON cannot express that. Store None or a string instead.")
        return float(value)
    if depth >= MAX_NESTING:
        raise LimitExceeded(f"{what} is nested more than {MAX_NESTING} levels deep, or holds itself. Flatten it.")
    if isinstance(value, (list, tuple)):
        items = []
        try:
            for item in value:
                items.append(_freeze(item, what, exact, depth + 1))
        except _UnfitError as unfit:
            unfit.path.insert(0, len(items))
            raise
        return FrozenList(items)
    if isinstance(value, (dict, Mapping)):
        fields = {}
        for key, item in value.items():
            if type(key) is not str and (exact or not isinstance(key, str)):
                raise _UnfitError(
                    f"a key of type {type(key).__name__}", "JSON keys are strings. Convert it with str()."
                )
            try:
                fields[_freeze_text(key, exact)] = _freeze(item, what, exact, depth + 1)
            except _UnfitError as unfit:
                unfit.path.insert(0, key)
                raise
        return FrozenDict(fields)
    raise _not_json(value)


def _freeze_text(text: str, exact: bool) -> str:
    if type(text) is str and text.isascii():
        return text
    clean = clean_text(str.__str__(text))
    if exact and clean != text:
        raise _UnfitError("half a surrogate pair", "Pass the text through repertory.storage.clean_text.")
    return clean


def _not_json(value: object) -> _UnfitError:
    return _UnfitError(
        f"a value of type {type(value).__name__}",
        "That is not JSON data, and cannot be stored. Use plain dicts, lists, strings, numbers, booleans and None.",
    )


def thaw(value: Json) -> Json:
    """A mutable copy of JSON data."""
    if isinstance(value, dict):
        return {key: thaw(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [thaw(item) for item in value]
    return value


def takes_more_than(value: Json, size: int) -> bool:
    """Whether it surely needs more bytes, however it is encoded. The time this takes follows `size`, not the value."""
    parts = [value]
    for part in parts:
        if isinstance(part, str | list | dict):
            if (size := size - len(part)) < 0:
                return True
            if not isinstance(part, str):
                parts += [*part, *part.values()] if isinstance(part, dict) else part
    return False


class _Packers(threading.local):
    """Making a packer costs more than most rows do, and one cannot be shared between threads."""

    def __init__(self) -> None:
        self.pack: Callable[[Json], bytes] = msgpack.Packer(buf_size=4096).pack


packers: Final = _Packers()


def plain_scalar(value: object) -> str | int | float:
    """For msgspec, which takes no subclass of these, such as NumPy's text or floats."""
    for convert in (str.__str__, int.__int__, float.__float__):
        with suppress(TypeError):
            return convert(value)  # type: ignore[arg-type]
    raise TypeError(f"A value of the type {type(value).__name__} cannot be stored.")


def pack(value: Json) -> bytes:
    return packers.pack(value)


def unpack(body: bytes) -> Json:
    return msgpack.unpackb(body, object_hook=FrozenDict, list_hook=FrozenList)
