"""Typed final answers. A conversation stores the JSON Schema; the class's own validators apply where it is known."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from ...storage import Json
from ...storage.values import freeze
from ..errors import DefinitionError
from .schemas import explain, schema_checker

_classes: dict[str, type[Any]] = {}
"""The classes that this process has seen as an agent's `output`, by their schema."""


adapter_for: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
_schema_for: Callable[[Any], Mapping[str, Json]] = cache(lambda output: freeze(adapter_for(output).json_schema()))


def schema_of(output: type[Any] | Mapping[str, Json]) -> Mapping[str, Json]:
    if isinstance(output, Mapping):
        schema_checker(output, "Agent.output")
        return output
    try:
        schema = _schema_for(output)
    except (PydanticUserError, TypeError) as error:
        raise DefinitionError(
            f"Agent.output must be the class of a pydantic model or a dataclass, or a JSON Schema, not {output!r:.80}. "
            + str(error).partition("\n")[0]
        ) from None
    _classes[json.dumps(schema)] = output
    return schema


def instructions_for(schema: Mapping[str, Json]) -> str:
    return f"Your final answer must be one JSON value, with no other text, that fits this schema:\n{json.dumps(schema)}"


def json_in(answer: str) -> str:
    """Models fence their JSON even when asked not to."""
    text = answer.strip()
    if not (text.startswith("```") and text.endswith("```")):
        return answer
    text = text.strip("`")
    return text[4:] if text[:4].lower() == "json" else text


def problems_with(answer: str, schema: Mapping[str, Json]) -> str | None:
    known = _classes.get(json.dumps(schema))
    try:
        if known is None:
            return schema_checker(schema, "Agent.output")(json.loads(json_in(answer)))
        adapter_for(known).validate_json(json_in(answer))
    except ValidationError as error:
        return explain(error)
    except (ValueError, RecursionError) as error:
        return f"It is not JSON: {error}"
    return None
