"""Fits JSON Schemas to what model servers take. Calls and answers are still checked against the original."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Final
from urllib.parse import unquote

from ...actors import Call, Json, Response, ToolSpec

_COMBINATORS: Final = ("allOf", "anyOf", "oneOf")
_REFUSED_AT_THE_TOP: Final = (*_COMBINATORS, "not", "enum")
_NAMED_SCHEMAS: Final = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_ONE_SCHEMA: Final = ("additionalProperties", "propertyNames", "contains", "not", "if", "then", "else")
_ASCII_NAME: Final = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_ANY_SCRIPT_NAME: Final = re.compile(r"[\w.-]{1,64}")
_JAVASCRIPT_ONLY: Final = re.compile(r"\\[pPu]\{|\\[0ck]|\(\?<|\[\^\]|\\[wdsWDS]-[^\]]")
_ENFORCED: Final = ("type", "enum", "const", "required", "$ref", "title", "description")


class _UnclosableError(Exception):
    pass


def closed_schema(schema: Mapping[str, Json], *, all_required: bool) -> Json:
    """The shape of a schema, in the subset that servers can make a model follow. None if it would lose valid answers.

    With `all_required`, a property that has a default must be written out, and any other optional one is too much.
    """

    def closed(node: Json) -> Json:
        if not isinstance(node, Mapping) or node.keys() & {"allOf", "prefixItems", "patternProperties"}:
            raise _UnclosableError
        if "$ref" in node and "$defs" not in node:
            return {"$ref": node["$ref"]}
        result = {word: node[word] for word in _ENFORCED if word in node}
        for word in ("$defs", "definitions", "properties"):
            if word in node:
                result[word] = {name: closed(each) for name, each in node[word].items()}
        if alternatives := node.get("anyOf") or node.get("oneOf"):
            result["anyOf"] = [*map(closed, alternatives)]
        elif "type" not in node:
            raise _UnclosableError
        if "array" in node.get("type", ()):
            result["items"] = closed(node.get("items"))
        if "object" in node.get("type", ()):
            properties, required = node.get("properties"), node.get("required", ())
            if not properties or node.get("additionalProperties") or any(name not in properties for name in required):
                raise _UnclosableError
            result["additionalProperties"] = False
            if all_required:
                if any(name not in required and "default" not in each for name, each in properties.items()):
                    raise _UnclosableError
                result["required"] = list(properties)
        return result

    try:
        return closed(schema)
    except _UnclosableError:
        return None


def fitted_tool(tool: ToolSpec, ascii_names: bool) -> ToolSpec:
    """One odd schema has a server refuse every request. What servers refuse is loosened, and told in words."""
    return _as_plain_object(replace(tool, parameters=_loosened(json.dumps(tool.parameters), ascii_names)))


def with_own_names(response: Response, tools: Sequence[ToolSpec]) -> Response:
    """Gives the calls back the property names that `fitted_tool` had to change."""

    def restored(call: Call) -> Call:
        schemas = (tool.parameters for tool in tools if tool.name == call.name)
        names = {_stand_in(name): name for each in schemas for name in _keys(each) if not _ASCII_NAME.fullmatch(name)}
        if not names:
            return call
        text = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)
        for stand_in, name in names.items():  # As text, since the arguments may be cut off.
            text = text.replace(f'"{stand_in}"', json.dumps(name))
        return replace(call, arguments=text)

    return replace(response, calls=[*map(restored, response.calls)]) if response.calls else response


def _keys(value: Json) -> Iterator[str]:
    """The names of all properties, at any depth."""
    if isinstance(value, Mapping) and isinstance(properties := value.get("properties"), Mapping):
        yield from properties
    for each in value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ():
        yield from _keys(each)


def _stand_in(name: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_.-]', '_', name)[:55]}_{zlib.crc32(name.encode()):08x}"


@lru_cache(maxsize=2048)
def _loosened(text: str, ascii_names: bool) -> Mapping[str, Json]:
    root = json.loads(text)
    allowed = _ASCII_NAME if ascii_names else _ANY_SCRIPT_NAME
    moved: dict[str, Json] = {}

    def loosen(schema: Json) -> Json:
        if not isinstance(schema, Mapping):
            return {} if schema else {"not": {}}
        node, told = dict(schema), _refused_rules(schema)
        for word in told:
            del node[word]
        if (places := told.get("prefixItems", told.get("items"))) is not None:
            others = schema.get("items" if "prefixItems" in schema else "additionalItems")
            kinds = [*places, *([others] if others else ())]
            kinds = [each for at, each in enumerate(kinds) if each not in kinds[:at]]
            node["items"] = {"anyOf": kinds} if len(kinds) > 1 else next(iter(kinds), {})
        if "array" in node.get("type", ()):
            node.setdefault("items", {})
        for word, value in node.items():
            if word in _NAMED_SCHEMAS:
                node[word] = {name: loosen(each) for name, each in (value or {}).items()}
            elif word in _COMBINATORS:
                node[word] = [*map(loosen, value)]
            elif word == "items" or (word in _ONE_SCHEMA and isinstance(value, Mapping)):
                node[word] = loosen(value)
        for name in [name for name in node.get("properties", ()) if not allowed.fullmatch(name)]:
            node["properties"][_stand_in(name)] = _noted(node["properties"].pop(name), f"Stands for {name}.")
        if "required" in node:
            node["required"] = [name if allowed.fullmatch(name) else _stand_in(name) for name in node["required"]]
        if re.fullmatch(r"#/(?!(\$defs|definitions)/[^/]*$).*", path := node.get("$ref", "")):
            # What it points at may have moved.
            node["$ref"] = f"#/$defs/{_stand_in(path)}"
            if _stand_in(path) not in moved:
                moved[_stand_in(path)] = {}
                moved[_stand_in(path)] = loosen(_target(root, schema) or {})
        return _noted(node, f"It must also meet: {json.dumps(told, ensure_ascii=False)}") if told else node

    loosened: dict[str, Json] = loosen(root)
    return loosened | {"$defs": loosened.get("$defs", {}) | moved} if moved else loosened


def _refused_rules(schema: Mapping[str, Json]) -> dict[str, Json]:
    """Tuples, the forms of older drafts, and patterns with syntax that only JavaScript has."""

    def refused(word: str, value: Json) -> bool:
        match word:
            case "items":
                return isinstance(value, list)
            case "exclusiveMinimum" | "exclusiveMaximum" | "required":
                return isinstance(value, bool)
            case "pattern" | "patternProperties":
                return any(map(_JAVASCRIPT_ONLY.search, [value] if word == "pattern" else value))
        return word in ("prefixItems", "additionalItems")

    return {word: value for word, value in schema.items() if refused(word, value)}


def _noted(schema: Mapping[str, Json], note: str) -> Json:
    return {**schema, "description": f"{schema.get('description', '')} {note}".lstrip()}


def _as_plain_object(tool: ToolSpec) -> ToolSpec:
    """The properties of alternatives at the top join the top's, and the rule between them moves to the description."""
    schema = tool.parameters
    rules = {word: schema[word] for word in _REFUSED_AT_THE_TOP if word in schema}
    if not rules and schema.get("type") == "object" and "properties" in schema:
        return tool
    options: dict[str, list[Json]] = {}
    for branch in _branches(schema):
        for name, option in branch.get("properties", {}).items():
            if option not in options.setdefault(name, []):
                options[name].append(option)
    properties = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in options.items()}
    plain = {word: value for word, value in schema.items() if word not in rules}
    plain |= {"type": "object", "properties": properties | dict(schema.get("properties", {}))}
    note = f"\n\nThe arguments must also meet this JSON Schema: {json.dumps(rules, ensure_ascii=False)}"
    return ToolSpec(tool.name, tool.description + note if rules else tool.description, plain)


def _branches(schema: Mapping[str, Json]) -> Iterator[Mapping[str, Json]]:
    """The schemas that apply to the arguments as a whole."""
    found = [schema]
    for branch in found:
        yield branch
        for each in (_target(schema, branch), *(each for word in _COMBINATORS for each in branch.get(word, ()))):
            if isinstance(each, Mapping) and each not in found:
                found.append(each)


def _target(schema: Json, branch: Mapping[str, Json]) -> Json:
    with suppress(LookupError, ValueError, TypeError):
        for step in unquote(branch["$ref"]).split("/")[1:]:
            schema = schema[int(step) if isinstance(schema, list) else step.replace("~1", "/").replace("~0", "~")]
        return schema
    return None
