"""The stored pieces of what a task has streamed."""

from typing import Literal, TypeAlias

from ...storage import keys
from ...storage.records import TaskRecord
from ..ledger.draft import Draft
from .events import Streamed

Channel: TypeAlias = Literal["text", "thinking", "output"]


def streamed(tx: Draft, task: TaskRecord) -> dict[Channel, str]:
    """What a task has streamed, by channel."""
    pieces = tx.get_many([keys.piece(task.id, number) for number in range(task.pieces)])
    channels = dict.fromkeys(channel for channel, _ in pieces)
    return {channel: "".join(text for each, text in pieces if each == channel) for channel in channels}


def clear_streamed(tx: Draft, task: TaskRecord) -> None:
    if task.pieces:
        for number in range(task.pieces):
            tx.delete(keys.piece(task.id, number))
        task.pieces = 0
        tx.events.append(Streamed(task.conversation, task.id, "output", "", replaces=True))
