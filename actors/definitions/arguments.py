"""Arguments that do not fit a tool's schema as they are written, but can mean only one thing."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from types import UnionType
from typing import Final

from ...storage import Json, RepertoryError
from ...storage.values import EMPTY, FrozenDict, FrozenList, freeze

_MOST_VALUES: Final = 10_000
"""Past this many they are left as they are, so that no reply holds up the loop."""

_COMBINATORS: Final = ("anyOf", "oneOf", "allOf")
_TYPES: Final[Mapping[str, type | UnionType]] = {
    "null": type(None),
    "string": str,
    "boolean": bool,
    "integer": int,
    "number": int | float,
    "array": list,
    "object": Mapping,
}


def as_meant(arguments: Json, schema: Mapping[str, Json]) -> Json:
    """Reads JSON text where no text is allowed, and drops a null where none is allowed and the property is optional.

    What is open to more than one reading is left for validation to refuse.
    """
    properties = schema.get("properties", EMPTY)
    if all(_is_declared_scalar(item, properties.get(name)) for name, item in arguments.items()):
        return arguments
    room = _MOST_VALUES

    def read(value: Json, schemas: Iterable[Json]) -> Json:
        nonlocal room
        options = _options(schemas, schema)
        if isinstance(value, str) and not _fitting(value, options):
            with suppress(ValueError, RecursionError, RepertoryError):
                if _fitting(decoded := freeze(json.loads(value)), options):
                    value = decoded
        if not isinstance(value, list | Mapping) or len(value) > room or not (options := _fitting(value, options)):
            return value
        room -= len(value)
        if isinstance(value, list):
            return FrozenList(read(item, [_item(each, at) for each in options]) for at, item in enumerate(value))
        return FrozenDict(
            (name, read(item, [_property(each, name) for each in options]))
            for name, item in value.items()
            if item is not None or not all(_null_is_absence(each, name, schema) for each in options)
        )

    return read(arguments, [schema])


def _is_declared_scalar(value: Json, schema: Json) -> bool:
    """Most calls have only such arguments, and need no closer look."""
    return isinstance(value, int | float) or (
        isinstance(value, str) and isinstance(schema, dict) and schema.get("type") == "string"
    )


def _options(schemas: Iterable[Json], root: Mapping[str, Json]) -> Sequence[Mapping[str, Json]]:
    """Schemas with no reference or combinator, which together allow at least all that these allow."""
    found, options, followed = [each for each in schemas if each is not False], [], set()
    for each in found:
        own = dict(each) if isinstance(each, Mapping) else {}
        if isinstance(reference := own.pop("$ref", None), str):
            found += [] if reference in followed else [_target(reference, root)]
            followed.add(reference)
        elif word := next((word for word in _COMBINATORS if word in own), None):
            found += [{**own, **branch} if isinstance(branch, Mapping) else own for branch in own.pop(word)]
        else:
            options.append(own)
    return options


def _target(reference: str, root: Json) -> Json:
    start, *path = reference.split("/")
    for name in path:
        root = root.get(name) if isinstance(root, Mapping) else None
    return root if start == "#" else None


def _fitting(value: Json, options: Sequence[Mapping[str, Json]]) -> list[Mapping[str, Json]]:
    """Those that allow the value's type."""

    def allows(option: Mapping[str, Json]) -> bool:
        if (types := option.get("type")) is None:
            return value in option.get("enum", [option.get("const", value)])
        return any(
            isinstance(value, _TYPES.get(each, object)) and (each == "boolean" or not isinstance(value, bool))
            for each in ([types] if isinstance(types, str) else types)
        )

    return list(filter(allows, options))


def _item(array: Mapping[str, Json], at: int) -> Json:
    items = array.get("items")
    places, others = (items, None) if isinstance(items, list) else (array.get("prefixItems", ()), items)
    return places[at] if at < len(places) else others


def _property(record: Mapping[str, Json], name: str) -> Json:
    others = None if "patternProperties" in record else record.get("additionalProperties")
    return record.get("properties", {}).get(name, others)


def _null_is_absence(record: Mapping[str, Json], name: str, root: Mapping[str, Json]) -> bool:
    optional = name in record.get("properties", ()) and name not in record.get("required", ())
    return optional and not _fitting(None, _options([_property(record, name)], root))
