"""Typed final answers. A conversation stores the JSON Schema; the class's own validators apply where it is known."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Final

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from ...storage import Json
from ...storage.values import freeze
from ..errors import DefinitionError
from .output_classes import class_for, mark_of
from .schemas import explain, schema_checker

_MARK: Final = "x-repertory-class"
"""The key in a stored schema that says which class it came from."""

_END_OF_THINKING: Final = re.compile(r"</(?:think|thinking|thought|reasoning)>")

adapter_for: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


@cache
def _schema_for(output: Any) -> Mapping[str, Json]:
    adapter = adapter_for(output)
    schema = freeze(adapter.json_schema())
    marked: Mapping[str, Json] = freeze({**schema, _MARK: mark_of(output, schema, adapter.core_schema)})
    return marked


def unmarked(schema: Mapping[str, Json]) -> Mapping[str, Json]:
    return {key: value for key, value in schema.items() if key != _MARK}


def schema_of(output: Any) -> Mapping[str, Json]:
    """What is stored for a class, or for a JSON Schema."""
    if isinstance(output, Mapping):
        schema_checker(output, "Agent.output")
        return output
    try:
        return _schema_for(output)
    except (PydanticUserError, TypeError) as error:
        raise DefinitionError(
            f"Agent.output must be the class of a pydantic model or a dataclass, or a JSON Schema, not {output!r:.80}. "
            + str(error).partition("\n")[0]
        ) from None


def instructions_for(schema: Mapping[str, Json]) -> str:
    shown = json.dumps(unmarked(schema), ensure_ascii=False)
    return f"Your final answer must be one JSON value, with no other text, that fits this schema:\n{shown}"


def json_in(answer: str) -> str:
    """Models fence their JSON even when asked not to, and some servers leave the thinking in front of it."""
    text = answer.strip()
    # The opening tag may have been part of the prompt's template. JSON itself may quote the closing one.
    if not text.startswith(("{", "[", '"', "```")):
        text = _END_OF_THINKING.split(text, maxsplit=1)[-1].strip()
    if not (text.startswith("```") and text.endswith("```")):
        return text
    text = text.strip("`")
    return text[4:] if text[:4].lower() == "json" else text


def problems_with(answer: str, schema: Mapping[str, Json]) -> str | None:
    known = class_for(schema.get(_MARK), unmarked(schema))
    try:
        if known is None:
            return schema_checker(schema, "Agent.output")(json.loads(json_in(answer)))
        adapter_for(known).validate_json(json_in(answer))
    except ValidationError as error:
        return explain(error)
    except (ValueError, RecursionError) as error:
        return f"It is not JSON: {error}"
    return None
