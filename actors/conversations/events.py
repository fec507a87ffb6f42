"""What subscribers hear of, besides each new `Entry` and `DocumentChanged`. All of it is committed."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class ConversationCreated:
    conversation_id: str
    forked_at: str | None
    """The last inherited entry."""


@dataclass(frozen=True, slots=True)
class ConversationDeleted:
    conversation_id: str


@dataclass(frozen=True, slots=True)
class RunStarted:
    conversation_id: str
    run_id: str


@dataclass(frozen=True, slots=True)
class RunEnded:
    conversation_id: str
    run_id: str
    reason: str | None
    """Why its inputs are unanswered, or None."""


@dataclass(frozen=True, slots=True)
class ToolStarted:
    """A call's intent is stored."""

    conversation_id: str
    task_id: str
    call_id: str
    name: str


@dataclass(frozen=True, slots=True)
class Streamed:
    """A piece of a model's answer or thinking, or of a tool's output."""

    conversation_id: str
    task_id: str
    channel: Literal["text", "thinking", "output"]
    text: str
    replaces: bool = False
    """All that the task streamed before, on any channel, is gone."""
