"""From what a tool returned to what is stored."""

import json
from collections.abc import Mapping
from dataclasses import replace

from pydantic_core import to_jsonable_python

from ...storage import Json
from ...storage.values import FrozenDict, freeze
from ..ledger.draft import Draft
from .conversations import append_entry, images_data
from .extension import ToolResult
from .model import Image
from .progress import keep_head


def failure(code: str, message: str, output: str = "") -> ToolResult:
    """The model is shown the output so far, then what went wrong."""
    message = keep_head(message)
    return ToolResult(f"{output.removesuffix(chr(10))}\n{message}" if output else message, error=code)


def as_result(returned: object, printed: str) -> ToolResult:
    """A result whose text is clean and within the limits."""
    match returned:
        case str():
            return ToolResult(keep_head(returned))
        case None:
            return ToolResult(printed)
        case ToolResult():
            return replace(returned, text=printed if returned.text is None else keep_head(returned.text))
        case Image():
            return ToolResult(printed, images=[returned])
    return ToolResult(keep_head(json.dumps(returned, default=_jsonable, ensure_ascii=False)))


def _jsonable(value: object) -> Json:
    # pydantic would drain an iterator, which may be endless, or read a file.
    if hasattr(value, "__next__"):
        raise TypeError(f"Unable to serialize a {type(value).__name__}")
    return to_jsonable_python(value)


def result_data(result: ToolResult) -> Mapping[str, Json]:
    """Raises if the result cannot be stored."""
    data: dict[str, Json] = {"text": result.text or ""}
    if result.error is not None:
        data["error"] = freeze(str(result.error))
    if result.details is not None:
        data["details"] = freeze(json.loads(json.dumps(result.details, default=_jsonable)), "The result's details")
    if result.images:
        data["images"] = freeze(images_data(result.images), "The result's images")
    if result.terminate:
        data["terminate"] = True
    if result.handoff is not None:
        data["handoff"] = freeze(str(result.handoff).strip() or "Go on.", "The handoff")
    return data


def append_result(tx: Draft, conversation_id: str, call_id: str, name: str, result: Mapping[str, Json]) -> None:
    data = {"call": call_id, "name": name}
    for extra in ("details", "images"):
        if extra in result:
            data[extra] = result[extra]
    append_entry(tx, conversation_id, "tool_result", result["text"], result.get("error"), FrozenDict(data))
