"""A conversation's typed events, for those who would rather be told what happened than compare views."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from ...storage import Entry, Json
from ..conversations.events import RunEnded, RunStarted, ToolStarted


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The whole view. It comes first, and again in place of the events that a slow or cut-off reader missed."""

    view: Json


@dataclass(frozen=True, slots=True)
class TextDelta:
    """More of the model's answer. An answer's deltas add up to the text of its entry, even if it was not streamed."""

    text: str


@dataclass(frozen=True, slots=True)
class ThinkingDelta:
    """The next piece of the model's reasoning, while its response streams."""

    text: str


@dataclass(frozen=True, slots=True)
class Retracted:
    """The deltas since the last answer do not stand: the request failed, or a hook rewrote its response."""

    reason: Literal["dropped", "rewritten"]


@dataclass(frozen=True, slots=True)
class ToolPrinted:
    """The next piece of what a running tool has written with `ctx.print`."""

    task_id: str
    call_id: str
    text: str


@dataclass(frozen=True, slots=True)
class ToolEnded:
    """A call of the model's has its result. One that was refused ends without having started."""

    call_id: str
    name: str
    text: str
    error: str | None


ConversationEvent: TypeAlias = (
    Snapshot
    | RunStarted
    | TextDelta
    | ThinkingDelta
    | Retracted
    | ToolStarted
    | ToolPrinted
    | ToolEnded
    | Entry
    | RunEnded
)
