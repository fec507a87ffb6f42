"""An agent's settings as fields of a request's body."""

import re
from collections.abc import Iterator, Mapping, Set
from typing import Final

from ...actors import Json, Request
from .failures import Rejection
from .schemas import closed_schema

NO_NATIVE_OUTPUT: Final = "no_native_output"
NO_TEMPERATURE: Final = "no_temperature"
TOOL_MODES: Final = ("auto", "none", "required")

_ADDED_UP: Final = ("tools", "include")


def merged(*layers: Mapping[str, Json]) -> dict[str, Json]:
    """Later fields win, but a vendor's own tools join ours, and groups of options are merged."""
    body: dict[str, Json] = {}
    for name, value in (field for layer in layers for field in layer.items()):
        before = body.get(name)
        if name in _ADDED_UP and isinstance(before, list) and isinstance(value, list | tuple):
            body[name] = [*before, *(each for each in value if each not in before)]
        elif isinstance(before, Mapping) and isinstance(value, Mapping) and "type" not in value:
            body[name] = merged(before, value)
        else:
            body[name] = list(value) if isinstance(value, list | tuple) else value
    return body


def openai_settings(request: Request, workarounds: Set[str], has_tools: bool) -> dict[str, Json]:
    """Those that both of OpenAI's protocols spell alike. A setting about tools is refused where there are none."""
    settings = {
        "temperature": None if NO_TEMPERATURE in workarounds else request.temperature,
        "tool_choice": request.tool_choice if has_tools else None,
        "parallel_tool_calls": request.parallel_calls if has_tools else None,
    }
    return {name: value for name, value in settings.items() if value is not None}


def openai_format(request: Request, workarounds: Set[str]) -> dict[str, Json] | None:
    schema = request.output_schema
    if not schema or schema.get("type") != "object" or NO_NATIVE_OUTPUT in workarounds:
        return None
    closed = closed_schema(schema, all_required=True)
    return {"name": "answer", "schema": closed or schema, "strict": closed is not None}


def settings_remedies(request: Request, rejection: Rejection) -> Iterator[str]:
    """The prompt and the kernel's check stand in for native output, and reasoning models fix their own sampling."""
    said = rejection.evidence
    if request.output_schema and re.search(r"format|schema|grammar|structured|mime type", said, re.IGNORECASE):
        yield NO_NATIVE_OUTPUT
    if request.temperature is not None and re.search(r"temperature.*(not supported|not support|deprecated)", said):
        yield NO_TEMPERATURE
