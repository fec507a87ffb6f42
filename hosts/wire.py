"""What the server and the client agree on. It needs none of the server's dependencies."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, Final

from pydantic import BaseModel, ConfigDict

from ..actors import (
    ConversationEvent,
    Entry,
    InvalidInput,
    Json,
    LimitExceeded,
    Message,
    RepertoryError,
    Retracted,
    RunEnded,
    RunStarted,
    Snapshot,
    TextDelta,
    ThinkingDelta,
    ToolEnded,
    ToolPrinted,
    ToolStarted,
)
from ..actors.hosting import as_data

PORT: Final = 8420
LARGEST_PAGE: Final = 1000

HEARTBEAT: Final = 15.0
"""The most seconds that a healthy stream is silent for."""

EVENTS: Final[Mapping[str, type[Any]]] = {
    "snapshot": Snapshot,
    "run_started": RunStarted,
    "text_delta": TextDelta,
    "thinking_delta": ThinkingDelta,
    "retracted": Retracted,
    "tool_started": ToolStarted,
    "tool_printed": ToolPrinted,
    "tool_ended": ToolEnded,
    "entry": Entry,
    "run_ended": RunEnded,
}
_AGE_UNITS: Final = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_EVENT_NAMES: Final = {kind: name for name, kind in EVENTS.items()}


class Transcript(BaseModel):
    """The fields of each `Message`, with the bytes of files in base64."""

    model_config = ConfigDict(extra="forbid", ser_json_bytes="base64", val_json_bytes="base64")

    messages: Sequence[Message]


class Unauthorized(RepertoryError):
    """The token is missing or wrong."""


class Forbidden(RepertoryError):
    """The token, the Host or the Origin does not allow this request."""


class BodyTooLarge(LimitExceeded):
    """The request's body is past the server's limit."""


class TooManyWatchers(LimitExceeded):
    """The server has as many open streams as it allows."""


def event_parts(event: ConversationEvent) -> tuple[str, Mapping[str, Json]]:
    """An event's name and its fields."""
    return _EVENT_NAMES[type(event)], as_data(event)


def age_in(text: str) -> timedelta | None:
    with suppress(ValueError, OverflowError):
        if age := re.fullmatch(r"([0-9.]+) ?([smhdw])", text.strip()):
            return timedelta(**{_AGE_UNITS[age[2]]: float(age[1])})
    return None


def moment_in(text: str) -> timedelta | float:
    """A time as a query or a command gives it. One with no zone is in this machine's."""
    text = text.strip()
    with suppress(ValueError, OverflowError):
        if (age := age_in(text)) is not None:
            return age
        if re.fullmatch(r"[0-9.]+", text):
            return float(text)
        # In a query that was typed by hand, the plus of a zone arrives as a space.
        return datetime.fromisoformat(re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:\d\d)$", r"\1+\2", text)).timestamp()
    raise InvalidInput(
        f"{text!r:.80} is no time. Write an age such as 30m, 2h or 7d, a date such as 2026-03-01 or "
        "2026-03-01T09:30Z, or seconds since the epoch."
    )
