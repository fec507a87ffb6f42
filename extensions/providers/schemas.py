"""Fits JSON Schemas to what model servers take. Calls and answers are still checked against the original."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Final

from ...actors import Json, ToolSpec

_COMBINATORS: Final = ("allOf", "anyOf", "oneOf")
_REFUSED_AT_THE_TOP: Final = (*_COMBINATORS, "not", "enum")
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


def fitted_tool(tool: ToolSpec) -> ToolSpec:
    """One tool that is not a plain object at its top has a server refuse every request, and MCP servers have such.

    The alternatives' properties join the top's, and the rule between them moves to the description.
    """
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


def _target(schema: Mapping[str, Json], branch: Mapping[str, Json]) -> Json:
    with suppress(LookupError, ValueError, TypeError):
        _, section, name = branch["$ref"].split("/")
        return schema[section][name]
    return None
