"""From what a tool returned to what is stored."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Final

from ...storage import Json, RepertoryError
from ...storage.values import clean_text, freeze
from ..conversations.attachments import attachments_data
from ..definitions.extension import ToolResult
from ..definitions.model import Call, File, Image
from ..definitions.plain import is_unfinished, plain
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
            text = printed if returned.text is None else returned.text
            text = text if isinstance(text, str) else _to_json(text)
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
    if is_unfinished(returned):
        raise TypeError(f"A {type(returned).__name__} is read only once. Read or await it, and return what it gives.")
    return ToolResult(_to_json(returned))


def _has_attachments(parts: Sequence[object]) -> bool:
    others = [each for each in parts if not isinstance(each, str)]
    return bool(others) and all(isinstance(each, Image | File) for each in others)


def _to_json(value: object) -> str:
    return json.dumps(plain(value), ensure_ascii=False)


def _details(details: object) -> Json:
    """Numbers that a store cannot hold become text. Details that are too large must not cost the result."""

    def integer(digits: str) -> int | str:
        return number if -(2**63) <= (number := int(digits)) < 2**64 else digits

    try:
        return freeze(json.loads(_to_json(details), parse_int=integer, parse_constant=str), "The result's details")
    except RepertoryError as error:
        return freeze({"left_out": str(error)})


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
        data["details"] = _details(result.details)
    if result.images or result.files:
        data |= freeze(attachments_data([*result.images, *result.files]), "The result's images and files")
    if result.terminate:
        data["terminate"] = True
    if result.handoff is not None:
        data["handoff"] = freeze(str(result.handoff).strip() or "Go on.", "The handoff")
    return data
