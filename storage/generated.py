"""Functions of a dataclass, written out field by field as `dataclasses` writes its own.

Each is two to four times quicker than a loop over the fields, and a run calls them some sixty times.
"""

from collections.abc import Callable
from dataclasses import MISSING, fields
from functools import update_wrapper
from inspect import signature
from types import FunctionType
from typing import Any, TypeVar, cast

from .values import packers

Record = TypeVar("Record")


def encoder(record_type: type[Any]) -> Callable[[Any], bytes]:
    """Packs the stored fields that are not at their defaults."""
    stored = [each for each in fields(record_type) if each.metadata.get("stored", True)]
    defaults = {
        each.name: each.default if each.default_factory is MISSING else each.default_factory() for each in stored
    }
    lines = ["body = {}"]
    for name, default in defaults.items():
        # Identity is quicker than equality, and at worst stores a field that it could have left out.
        test = "True" if default is MISSING else f"record.{name} is not {'None' if default is None else name}"
        lines.append(f"if {test}: body[{name!r}] = record.{name}")
    return _function("record", [*lines, "return packers.pack(body)"], {**defaults, "packers": packers})


def copier(record_type: type[Record]) -> Callable[[Record], Record]:
    lines = [f"copy.{each.name} = record.{each.name}" for each in fields(record_type)]  # type: ignore[arg-type]
    return _function(
        "record", ["copy = new(kind)", *lines, "return copy"], {"new": object.__new__, "kind": record_type}
    )


def quick_init(frozen_type: type[Record]) -> type[Record]:
    """Has a frozen, slotted dataclass fill its slots directly, and not through `object.__setattr__`."""
    original = frozen_type.__init__
    every = fields(frozen_type)  # type: ignore[arg-type]
    names: dict[str, Any] = {}
    lines = []
    for each in every:
        names[f"set_{each.name}"] = getattr(frozen_type, each.name).__set__
        if each.default_factory is not MISSING:
            names |= {
                f"make_{each.name}": each.default_factory,
                "unset": signature(original).parameters[each.name].default,
            }
            lines.append(f"if {each.name} is unset: {each.name} = make_{each.name}()")
        lines.append(f"set_{each.name}(self, {each.name})")
    if hasattr(frozen_type, "__post_init__"):
        lines.append("self.__post_init__()")
    named = [each.name for each in every if each.kw_only]
    parameters = ["self", *(each.name for each in every if not each.kw_only), *(["*", *named] if named else ())]
    init = _function(", ".join(parameters), lines, names)
    init.__defaults__, init.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
    frozen_type.__init__ = update_wrapper(init, original)  # type: ignore[method-assign]
    return frozen_type


def _function(parameters: str, lines: list[str], names: dict[str, Any]) -> FunctionType:
    exec("\n    ".join([f"def generated({parameters}):", *lines]), names)
    return cast(FunctionType, names["generated"])
