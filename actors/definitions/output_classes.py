"""Tells the classes of typed answers apart by a mark that can be stored, and finds a class again by its mark.

A mark outlasts restarts and edits of code. It holds the class's name, and for a class that a function made, a digest of
each value that its validators captured.
"""

import hashlib
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any, Final

from pydantic import BaseModel

from ...storage import Json

_DEPTH: Final = 8
_ADDRESS: Final = re.compile(r" at 0x[0-9a-f]+")


@dataclass(frozen=True, slots=True)
class _Known:
    output: Any
    schema: Json
    captured: Mapping[str, str]
    number: int
    """Among the classes that nothing else in a mark tells apart."""
    parts: list[object]
    """The code and the objects that it validates with."""


_known: Final[dict[str, list[_Known]]] = {}
"""The classes that this process has seen as an agent's `output`, by name."""


def mark_of(output: Any, schema: Json, core_schema: object) -> Json:
    name = _name_of(output)
    found = [] if _loaded(name) is output else list(_captures(core_schema, set()))
    parts: list[object] = [value for _, value in found]
    digests: dict[str, Any] = {}
    for label, value in found:
        if not isinstance(value, CodeType):
            digests.setdefault(label, hashlib.sha256()).update(_text(value, _DEPTH).encode(errors="replace"))
    captured = {label: digest.hexdigest()[:16] for label, digest in sorted(digests.items())}
    if _loaded(name) is not output:
        name = f"made:{name}"
    alike = [each for each in _known.get(name, ()) if (each.schema, each.captured) == (schema, captured)]
    # A function that makes the same class at each call gives one mark, however often it is called.
    known = next((each for each in alike if name.startswith("made:") and _same_parts(each.parts, parts)), None)
    if known is None:
        known = _Known(output, schema, captured, len(alike), parts)
        _known.setdefault(name, []).append(known)
    return {"name": name, "captured": captured, "number": known.number}


def class_for(mark: Json, schema: Json) -> Any:
    """None unless this process has the class. Nothing is imported, and another class never stands in for it."""
    if mark is None:  # It was stored before there were marks, or given as a schema.
        return _only([each for named in list(_known.values()) for each in named if each.schema == schema])
    if not (isinstance(mark, Mapping) and isinstance(mark.get("name"), str) and isinstance(mark.get("captured"), dict)):
        return None
    name, captured = mark["name"], mark["captured"]
    named = [each for each in _known.get(name, ()) if each.schema == schema]
    for each in named:
        if (each.captured, each.number) == (captured, mark.get("number")):
            return each.output
    # An edited validator may capture more than it did, or less.
    agreeing = [each for each in named if all(captured.get(key, own) == own for key, own in each.captured.items())]
    return _only(agreeing) or _loaded(name)


def _only(candidates: list[_Known]) -> Any:
    return candidates[0].output if len(candidates) == 1 else None


def _name_of(output: Any) -> str:
    if not isinstance(output, type):
        return _ADDRESS.sub("", repr(output)).replace("__main__.", f"{_main_name()}.")
    return f"{_main_name() if output.__module__ == '__main__' else output.__module__}:{output.__qualname__}"


def _main_name() -> str:
    """One file is `__main__` when it is run, and has this name when it is served."""
    main = sys.modules.get("__main__")
    return getattr(getattr(main, "__spec__", None), "name", None) or PurePath(getattr(main, "__file__", "main")).stem


def _loaded(name: str) -> Any:
    module, _, path = name.partition(":")
    for found in (sys.modules.get("__main__") if module == _main_name() else None, sys.modules.get(module)):
        for step in path.split("."):
            found = getattr(found, "__dict__", {}).get(step)  # A module's `__getattr__` could import.
        if isinstance(found, type) and (issubclass(found, BaseModel) or is_dataclass(found)):
            return found
    return None


def _captures(part: Any, seen: set[int]) -> Iterator[tuple[str, object]]:
    """The code of the validators in a part of pydantic's core schema, and the values that they hold, by name."""
    if isinstance(part, dict | list | tuple):
        for key, item in part.items() if isinstance(part, dict) else enumerate(part):
            if key == "cls" and isinstance(item, type):
                yield from _class_captures(item, seen)
            elif key == "function" and callable(item):
                yield from _held("validator", item, seen)
            elif key not in ("metadata", "serialization"):
                yield from _captures(item, seen)


def _class_captures(kind: type, seen: set[int]) -> Iterator[tuple[str, object]]:
    for base in kind.__mro__:
        if id(base) not in seen and base.__module__.partition(".")[0] != "pydantic" and not _loaded(_name_of(base)):
            seen.add(id(base))
            for name, value in vars(base).items() if base.__module__ not in ("builtins", "enum") else ():
                if name == "__post_init__" or not name.startswith(("__", "_abc_", "model_config")):
                    yield from _held(name, value, seen)


def _held(label: str, value: Any, seen: set[int]) -> Iterator[tuple[str, object]]:
    if isinstance(value, MethodType) and not isinstance(value.__self__, type):
        yield label, value.__self__
    if isinstance(value, MethodType | classmethod | staticmethod | property):
        value = value.fget if isinstance(value, property) else value.__func__
    if isinstance(value, partial):
        for name, each in (("func", value.func), *enumerate(value.args), *value.keywords.items()):
            yield from _held(f"{label}.{name}", each, seen)
    elif not isinstance(value, FunctionType):
        if not (isinstance(value, type) and id(value) in seen):
            yield label, value
    else:
        yield label, value.__code__
        if id(value) not in seen:
            seen.add(id(value))
            for name, each in _variables(value):
                if isinstance(each, FunctionType):
                    yield name, each.__qualname__
                yield from _held(name, each, seen)


def _variables(function: FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # Not yet assigned.
            continue
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()


def _text(value: Any, depth: int) -> str:
    """The same in each process: free of addresses, and of the order of sets."""
    if not depth:
        return ""
    if isinstance(value, dict | set | frozenset):
        return str(sorted(_text(each, depth - 1) for each in (value.items() if isinstance(value, dict) else value)))
    if isinstance(value, list | tuple):
        return str([_text(each, depth - 1) for each in value])
    kind: Any = type(value)
    if kind.__repr__ is object.__repr__:
        settings = {name: each for name, each in getattr(value, "__dict__", {}).items() if _is_constant(each)}
        return f"{kind.__qualname__}{settings}"
    return _ADDRESS.sub("", repr(value))


def _is_constant(value: object) -> bool:
    return isinstance(value, str | bytes | int | float | Enum | None)


def _same_parts(these: list[object], those: list[object]) -> bool:
    """Their digests are equal. Objects that could change apart are not the same for that."""
    return len(these) == len(those) and all(
        one is other or (type(one).__hash__ is not None and one == other)
        for one, other in zip(these, those, strict=True)
    )
