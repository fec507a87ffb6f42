"""Doing things once: what code has done is remembered in its task's memos, so that a rerun does not repeat it."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable
from types import CodeType

from ...storage import Json, keys
from ...storage.records import TaskRecord
from ..errors import RequestConflict
from ..ledger.draft import Draft

Change = Callable[[Draft], Json]


class Once:
    """For one run of one tool, hook or phase. `stage` sets it apart from the task's other code, not from a rerun."""

    def __init__(self, task: TaskRecord, stage: str) -> None:
        self._task = task
        self.stage = stage
        self._made: Counter[str] = Counter()

    def key(self, given: str | None, target: str) -> str:
        """With none given, calls are told apart by their target and their order."""
        if given is not None:
            return f"={given}"
        self._made[target] += 1
        return f"{self.stage} {target} {self._made[target]}"

    def keyed(self, purpose: str, key: str, change: Change, target: str | None = None) -> tuple[Change, str]:
        """The change as one that is made once for its key, and the row that it reads."""
        row = keys.memo(self._task.id, purpose, key)

        def first_wins(tx: Draft) -> Json:
            if (stored := tx.get(row)) is None:
                stored = {"value": change(tx)} | ({} if target is None else {"target": target})
                tx.put(row, stored)
            elif stored.get("target", target) != target:
                raise RequestConflict(
                    f"The key {key[1:]!r} was used for {stored['target']}, and now for {target}. Give each its own."
                )
            return stored["value"]

        return first_wins, row

    def sole_conversation(self, create: Change, wanted: str) -> tuple[Change, str]:
        """The conversation with no key. `wanted` stands for the options asked for, and with none is empty."""
        row, place = keys.memo(self._task.id, "conversation", ""), self.key(None, "conversation")

        def first_wins(tx: Draft) -> Json:
            if (stored := tx.get(row)) is None:
                stored = {"value": create(tx), "target": wanted, "place": place}
                tx.put(row, stored)
            # The very call that made it may come again with other options, after a deploy.
            elif wanted not in ("", stored.get("target", wanted)) and place != stored["place"]:
                raise RequestConflict(
                    "ctx.conversation() with no key is one conversation, and it was made with another agent or other "
                    "options. To have two, give each a key=."
                )
            return stored["value"]

        return first_wins, row

    def by_content(self, target: str, content: Json, change: Change) -> Change:
        """For the calls of handles, which have no key. A rerun that sends other content in one's place is refused."""
        row = keys.memo(self._task.id, "call", self.key(None, f"{target} {digest(content)}"))
        place = keys.memo(self._task.id, "call", self.key(None, f"{target} in pass {self._task.step}"))

        def first_wins(tx: Draft) -> Json:
            stored, taken = tx.get_many([row, place])
            if stored is not None:
                return stored["value"]
            if taken is not None:
                raise RequestConflict(
                    f"This code was cut off after its call to {target}, and now makes that call with other content. "
                    "It was not made twice. Give the call a request_id= or key=, and keep what varies in a ctx.memo."
                )
            value = change(tx)
            if tx.writes:
                tx.put(row, {"value": value})
                if content is not None:
                    tx.put(place, {"value": None})
            return value

        return first_wins


def digest(content: Json) -> str:
    return hashlib.blake2b(json.dumps(content, sort_keys=True).encode(), digest_size=12).hexdigest()


def code_digest(function: object) -> str:
    """Tells one function from another in every process, though both be lambdas."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    if not isinstance(code, CodeType):
        return type(function).__qualname__
    constants = [each for each in code.co_consts if isinstance(each, str | int | float)]
    return digest([code.co_qualname, code.co_names, code.co_freevars, constants])
