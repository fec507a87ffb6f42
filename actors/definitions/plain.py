"""Whatever a tool returns, as plain data. Libraries' values are known by their methods, so none is imported."""

import base64
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ...storage import Json
from ...storage.values import MAX_NESTING


def is_unfinished(value: object) -> bool:
    """Whether reading it would run more of the tool's code, which may be endless or belong to another thread."""
    return isinstance(value, Iterator) or inspect.isawaitable(value) or inspect.isasyncgen(value)


def plain(whole: object) -> Json:
    """Data that `json.dumps` takes. A part with no such form becomes text, and costs nothing but itself."""
    opened: dict[int, object] = {}
    circles = 0

    def walk(value: object, depth: int) -> Json:
        nonlocal circles
        if type(value) in (str, float, bool, type(None)):
            return value
        if type(value) is int:  # Python limits the digits of `str(int)`.
            return value if value.bit_length() < 2000 else str(Decimal(value))
        if id(value) in opened or depth >= MAX_NESTING - 1:
            circles += 1
            return "[left out: it is shown above, or nested too deeply]"
        opened[id(value)], before = value, circles
        try:
            if (parts := _named_parts(value)) is not None:
                return _object((walk(name, depth + 1), walk(part, depth + 1)) for name, part in parts)
            if isinstance(simpler := _simpler(value), list):
                return [walk(part, depth + 1) for part in simpler]
            return walk(simpler, depth + 1)
        except Exception:
            return _text(value)
        finally:
            if circles == before:  # What lies on a circle is shown once, since the ways to it may be countless.
                del opened[id(value)]

    return walk(whole, 0)


def _text(value: object) -> str:
    with suppress(Exception):
        return str(value)
    return f"[left out: a {type(value).__name__} that cannot be shown]"


def _named_parts(value: Any) -> Iterable[tuple[object, object]] | None:
    kind = type(value)
    if isinstance(value, Mapping):
        return value.items()
    if is_dataclass(kind):
        return ((each.name, getattr(value, each.name)) for each in fields(value))
    if hasattr(kind, "_asdict"):  # Named tuples, and the rows of psycopg and SQLAlchemy.
        return zip(value._fields, value, strict=True)
    if issubclass(kind, Collection) and hasattr(kind, "keys") and not hasattr(kind, "itertuples"):
        return zip(value.keys(), value, strict=True)  # The rows of sqlite3, and pandas' series.
    return None


def _simpler(value: Any) -> object:
    kind: Any = type(value)
    if isinstance(value, Enum):
        return value.value
    if base := next((each for each in (str, int, float) if isinstance(value, each)), None):
        return base(value)
    if isinstance(value, date | time | timedelta):
        return to_jsonable_python(value) if value == value else None  # pandas' NaT differs from itself.
    if isinstance(value, bytes | bytearray | memoryview):
        with suppress(UnicodeDecodeError):
            return bytes(value).decode()
        return "base64:" + base64.b64encode(value).decode()
    if isinstance(value, BaseModel):
        with suppress(ValueError):
            return to_jsonable_python(value, fallback=plain)
        return value.model_dump(by_alias=True)
    if hasattr(kind, "itertuples"):
        return _rows(value)
    if hasattr(kind, "tolist"):  # numpy would give its times as bare numbers, and a long double as itself.
        exact = getattr(getattr(value, "dtype", None), "char", "") in ("M", "m", "g", "G")
        return (value.astype(str) if exact else value).tolist()
    if is_unfinished(value):
        return f"[left out: a {kind.__name__}, which is read only once]"
    if isinstance(value, Collection):
        return str(value) if isinstance(value, range) else list(value)
    if kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__:  # As the rows of an ORM.
        return {name: item for name, item in vars(value).items() if not name.startswith("_")}
    return to_jsonable_python(value)


def _rows(frame: Any) -> list[Json]:
    """Row by row, so that a cut costs the last rows and no column. An index that only counts them is left out."""
    labelled = frame.index.name is not None or list(frame.index) != list(range(len(frame)))
    names = [*[frame.index.name or "index"] * labelled, *map(plain, frame.columns)]
    return [_object(zip(names, row, strict=True)) for row in frame.itertuples(index=labelled, name=None)]


def _object(items: Iterable[tuple[Json, Json]]) -> dict[Json, Json]:
    """A join may give two columns one name, and neither may be lost."""
    found: dict[Json, Json] = {}
    for name, item in items:
        key = str(name) if isinstance(name, list | dict) else name
        found[f"{key} ({len(found) + 1})" if key in found else key] = item
    return found
