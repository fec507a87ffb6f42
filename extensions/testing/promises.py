"""The witness's checks of actors and of journals. Like it, they read rows by the documented format."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Final, TypeAlias

Changes: TypeAlias = Mapping[str, tuple[Any, Any]]
"""Each row of a commit, before and after. None where there is none."""

_MESSAGE: Final = "repertory.message"


class MessageChecks:
    """An actor handles one message at a time, in the order of its mailbox, and its state changes only with a reply."""

    def __init__(self, rows: Mapping[str, Any]) -> None:
        self._rows = rows
        self._commits = 0
        self._actors: dict[str, str] = {}
        """The actor of each message that is queued or being handled."""
        self._mailboxes: defaultdict[str, dict[str, int]] = defaultdict(dict)
        """Those messages, each with the commit in which it came, or with 0 while it is being handled."""

    def problems(self, changes: Changes) -> Iterator[str]:
        self._commits += 1
        tasks = {key.removeprefix("task/"): new for key, (_, new) in changes.items() if key.startswith("task/") and new}
        replied = {
            key.removeprefix("actor/")
            for key, (old, _) in changes.items()
            if key.startswith("actor/") and old and tasks.get(old.get("task"), {}).get("outcome") == "completed"
        }
        for key, (old, new) in changes.items():
            family, owner, purpose, *_ = *key.split("/"), "", ""
            if new is None or not owner.startswith("a.") or owner in replied:
                continue
            if family == "revision":
                yield f"The state of the actor {owner[2:]} changed in a commit that stores no reply of its handler."
            elif (family, purpose) == ("memo", "request") and old not in (None, new):
                if old["value"] < self._deletion_under_way(owner, changes):
                    continue  # It forgets the request ids before it, and one may be used anew in the same batch.
                yield f"One request id admitted both {old['value']} and {new['value']} to the actor {owner[2:]}."
        yield from self._order_problems([each for each in tasks.values() if each["kind"] == _MESSAGE])

    def _deletion_under_way(self, actor_id: str, changes: Changes) -> str:
        """The id of the message that was deleting the actor before this batch, or empty."""

        def before(key: str) -> Any:
            return (changes[key][0] if key in changes else self._rows.get(key)) or {}

        message = before(f"task/{before(f'actor/{actor_id}').get('task')}")
        return str(message["id"]) if message.get("input") and not message["input"].get("handler") else ""

    def _order_problems(self, messages: list[Any]) -> Iterator[str]:
        for row in messages:
            if "outcome" in row or ("abort" in row and "phase" in row):
                if (actor := self._actors.pop(row["id"], None)) is not None:
                    del self._mailboxes[actor][row["id"]]
            elif row.get("phase") != "delayed" and row["id"] not in self._actors:
                letter = row.get("input") or self._rows[f"field/{row['id']}/input"]["value"]
                actor = self._actors[row["id"]] = f"{letter['actor']} {letter['key']!r}"
                self._mailboxes[actor][row["id"]] = self._commits
        for row in messages:
            if "phase" not in row and (actor := self._actors.get(row["id"])) is not None:
                mailbox = self._mailboxes[actor]
                if earlier := [each for each, came in mailbox.items() if came < mailbox[row["id"]]]:
                    yield f"{actor} handles {row['id']}, and has not finished with {earlier[0]}, which came first."
                mailbox[row["id"]] = 0


class JournalChecks:
    """A step whose result is stored does not run again. If it did, its result would be stored a second time."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, str, str, int], str] = {}
        """The key of each call's row."""

    def problems(self, changes: Changes) -> Iterator[str]:
        for key, (old, new) in changes.items():
            family, task_id, purpose, *_ = *key.split("/"), "", ""
            if (family, purpose) != ("memo", "step") or not (line := new or old):
                continue
            call = task_id, line["name"], line["arguments"], line["occurrence"]
            if new is None:
                self._lines.pop(call, None)
                if not _has_moved_on(*changes.get(f"task/{task_id}", (None, None))):
                    yield f"Task {task_id} lost the line of {line['name']} while it still needed its journal."
            elif self._lines.setdefault(call, key) != key or (old and _is_result_again(old, new)):
                yield f"Task {task_id} ran {line['name']} again, though it was in the journal."


def _has_moved_on(old: Any, new: Any) -> bool:
    return not (old and new) or any(old.get(name) != new.get(name) for name in ("checkpoints", "abort", "ended"))


def _is_result_again(old: Any, new: Any) -> bool:
    if not old["name"].startswith("the step") or "value" not in old["data"]:
        return False
    is_only_marked = "spare" in new or any(old.get(mark) != new.get(mark) for mark in ("cancelled", "loose"))
    return old["data"] != new["data"] or not is_only_marked
