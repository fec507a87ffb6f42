"""What subscribers hear of, besides each new `Entry` and `DocumentChanged`. All of it is committed."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class ConversationCreated:
    """Tells a subscriber that a conversation now exists. Forks and subagents count too."""

    conversation_id: str
    forked_at: str | None
    """The last inherited entry."""


@dataclass(frozen=True, slots=True)
class ConversationDeleted:
    """Tells a subscriber that a conversation is gone, so that it can drop what it keeps about it."""

    conversation_id: str


@dataclass(frozen=True, slots=True)
class RunStarted:
    """A conversation has become busy: a run has started to answer its input."""

    conversation_id: str
    run_id: str


@dataclass(frozen=True, slots=True)
class RunEnded:
    """A run is over, with an answer or without. The next queued input may start another at once."""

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
