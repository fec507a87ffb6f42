"""From what a tool returned to what is stored."""

import json
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import fields, is_dataclass, replace
from typing import Final

from pydantic_core import to_jsonable_python

from ...storage import Json, RepertoryError
from ...storage.values import clean_text, freeze
from ..conversations.attachments import attachments_data
from ..definitions.extension import ToolResult
from ..definitions.model import Call, File, Image
from .streaming import keep_head, keep_tail

ERROR_CODES: Final = (
    "tool_unavailable",
    "invalid_arguments",
    "blocked",
    "interrupted",
    "aborted",
    "tool_error",
    "timeout",
    "restart_limit",
)


def failure(code: str, message: str, output: str = "") -> ToolResult:
    """The model is shown the output so far, then what went wrong."""
    return ToolResult(output, error=code, message=message)


def storable(call: Call, returned: object, printed: str, *, whole: bool) -> ToolResult:
    """What a tool returned as a result, or else a failure that says why it cannot be stored.

    Its text is cut to what a model can take, unless code wants the `whole` of it.
    """
    if type(returned) is str and not whole:
        return ToolResult(keep_head(returned))
    try:
        result = _as_result(returned, printed)
        if whole:
            freeze(result.text, "Its text")
        if result.text is not printed:
            result = replace(result, text=(clean_text if whole else keep_head)(result.text or ""))
        result_data(result)
    except (RepertoryError, TypeError, ValueError, RecursionError) as error:
        return failure(
            "tool_error", f"The tool {call.name} ran, but its result cannot be stored: {error}", keep_tail(printed)
        )
    return result


def _as_result(returned: object, printed: str) -> ToolResult:
    match returned:
        case str():
            return ToolResult(returned)
        case None:
            return ToolResult(printed)
        case ToolResult():
            if not isinstance(returned.text, str | None):
                raise TypeError(f"A ToolResult's text is a string, not {type(returned.text).__name__}.")
            text = printed if returned.text is None else returned.text
            if returned.error and returned.error not in ERROR_CODES:  # It was taken for the place of a message.
                return replace(returned, text=text, error="tool_error", message=returned.message or returned.error)
            return replace(returned, text=text, error=returned.error or None)
        case Image() | File():
            return _as_result([returned], printed)
        case list() | tuple() if _has_attachments(returned):
            return ToolResult(
                "\n".join(each for each in returned if isinstance(each, str)) or printed,
                images=[each for each in returned if isinstance(each, Image)],
                files=[each for each in returned if isinstance(each, File)],
            )
    return ToolResult(_to_json(returned))


def _has_attachments(parts: Sequence[object]) -> bool:
    others = [each for each in parts if not isinstance(each, str)]
    return bool(others) and all(isinstance(each, Image | File) for each in others)


def _to_json(value: object) -> str:
    return json.dumps(_plain(value), ensure_ascii=False)


def _plain(value: object) -> Json:
    """Containers are walked here, since pydantic would drain an iterator in one, which may be endless or a file."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Set):
        return [_plain(item) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        return {each.name: _plain(getattr(value, each.name)) for each in fields(value)}
    if isinstance(value, Iterator):
        raise TypeError(f"A {type(value).__name__} is read only once. Return a list or a string.")
    return to_jsonable_python(value)


def result_data(result: ToolResult) -> Mapping[str, Json]:
    """Raises if the result cannot be stored."""
    text = result.text or ""
    if result.message:
        message = keep_head(str(result.message))
        text = f"{text.removesuffix(chr(10))}\n{message}" if text else message
    data: dict[str, Json] = {"text": text}
    if result.error is not None:
        data["error"] = freeze(str(result.error))
    if result.details is not None:
        data["details"] = freeze(json.loads(_to_json(result.details)), "The result's details")
    if result.images or result.files:
        data |= freeze(attachments_data([*result.images, *result.files]), "The result's images and files")
    if result.terminate:
        data["terminate"] = True
    if result.handoff is not None:
        data["handoff"] = freeze(str(result.handoff).strip() or "Go on.", "The handoff")
    return data
