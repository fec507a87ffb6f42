"""Who waits for whom: through ownership, through sleeps on submissions, and through the waits of running code."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...storage import Json, keys
from ...storage.records import MESSAGE, TaskRecord
from ..errors import SelfWait
from ..ledger.draft import Draft


@dataclass(slots=True, eq=False)
class InlineWait:
    awaited: str
    """A submission, a task, or a conversation that is to become idle."""
    endless: bool
    """It has no timeout."""
    begun: bool = False
    """Set on the commit line, so that of two waits that close a circle only the later is refused."""


class WaitGraph:
    """Reads most of the graph from the store. The waits of running code are only in memory, as that code is."""

    def __init__(self) -> None:
        self._inline: dict[str, list[InlineWait]] = {}

    @contextlib.contextmanager
    def recorded(self, task_id: str, wait: InlineWait) -> Iterator[None]:
        waits = self._inline.setdefault(task_id, [])
        waits.append(wait)
        try:
            yield
        finally:
            waits.remove(wait)
            if not waits:
                del self._inline[task_id]

    def refuse_circle(self, tx: Draft, task_id: str, awaited: str) -> None:
        """Raises if what the task is about to wait for, with no other way to wake, cannot end before the task does."""
        home = tx.conversation(awaited if awaited[0] == "c" else keys.conversation_of(awaited))
        if home.owner == task_id or (awaited[0] == "t" and tx.task(awaited).owner == task_id):
            return  # It waits for what it owns in any case, and looking would cost a deep tree its square.
        if task_id not in self.reached(tx, awaited, endless_only=True):
            return
        if awaited[0] == "t" and (message := tx.task(awaited)).kind == MESSAGE:
            raise circle_through(message)
        raise SelfWait(
            f"Task {task_id} would wait for {awaited} of the conversation {home.name or home.id}, which is itself "
            "waiting for this one. That work goes on. Let one of them go on without waiting, or give it a timeout."
        )

    def reached(self, tx: Draft, start: str, *, endless_only: bool = False) -> list[str]:
        """All that `start` waits for, directly or through others."""
        return tx.walk([start], lambda tx, node: self._awaited_by(tx, node, endless_only))

    def _awaited_by(self, tx: Draft, node: str, endless_only: bool) -> list[str]:
        key = {"c": keys.conversation, "s": keys.submission, "t": keys.task}[node[0]](node)
        if (record := tx.get_unless_damaged(key)) is None:
            return []
        if node[0] == "s":
            home = None if record.settled else tx.get_unless_damaged(keys.conversation(keys.conversation_of(node)))
            return [home.run] if home and home.run else []
        awaited = [each for each in _owned(tx, node) if not _is_background(tx, each)] if record.live else []
        if node[0] == "t" and record.status in ("running", "pending"):
            waits = self._inline.get(node, ())
            awaited += [each.awaited for each in waits if each.begun and (each.endless or not endless_only)]
        elif node[0] == "t" and record.kind == MESSAGE and record.phase == "queued":
            awaited.append(tx.get(keys.ACTORS + keys.actor_id(record.input["actor"], record.input["key"])).task)
        elif node[0] == "t":
            awaited += [each for each in record.awaited_work if not endless_only or is_endless(record.sleep, each)]
        return awaited


def circle_through(message: TaskRecord) -> SelfWait:
    return SelfWait(
        f"This would wait for {message.input['actor']} {message.input['key']!r}, which handles one message at "
        "a time and is itself waiting for this. In one place of the circle, use tell() in place of ask()."
    )


def is_endless(sleep: Mapping[str, Json], awaited: str) -> bool:
    """Whether the task can end only after what it awaits."""
    if "resume" in sleep:
        return awaited not in sleep.get("timed", ())
    return "until" not in sleep and "signal" not in sleep


def _owned(tx: Draft, owner: str) -> Iterator[str]:
    return map(keys.last_part, tx.scan(keys.live(owner)))


def _is_background(tx: Draft, node: str) -> bool:
    return node[0] == "t" and (task := tx.get_unless_damaged(keys.task(node))) is not None and task.background
