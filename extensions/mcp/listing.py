"""Which of a server's tools a model is offered. The SDK would refuse the whole list for one odd tool."""

import logging
from collections.abc import Mapping
from typing import Final

from mcp_types.methods import validate_server_result

from ...actors import Json

log: Final = logging.getLogger("repertory.mcp")


def usable_page(page: Mapping[str, Json], version: str, server: str) -> dict[str, Json]:
    tools = []
    for listed in page.get("tools") or ():
        try:
            if _is_for_models(listed):
                tool = _essentials(listed)
                validate_server_result("tools/list", version, {**page, "tools": [tool]})
                tools.append(tool)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            log.warning("The tool %.80r of the %s is left out: %s", listed, server, error)
    return {**page, "tools": tools}


def _is_for_models(tool: Mapping[str, Json]) -> bool:
    match tool.get("_meta"):
        case {"ui": {"visibility": list(audience)}}:
            return "model" in audience
        case {"openai/visibility": "private"}:
            return False
    return True


def _essentials(tool: Mapping[str, Json]) -> dict[str, Json]:
    """Servers in Go write null for what is absent, and those in PHP write [] for an empty object."""
    schema = {word: value for word, value in (tool.get("inputSchema") or {}).items() if value is not None}
    properties: Json = {name: {} if each is True else each for name, each in (schema.get("properties") or {}).items()}
    return {
        "name": tool["name"],
        "description": tool.get("description") or tool.get("title") or tool["name"],
        "inputSchema": {"type": "object", **schema, "properties": properties},
    }
