"""Doing things once: what code has done is remembered in its task's memos, so that a rerun does not repeat it."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import CodeType, FunctionType
from typing import NamedTuple

from ...storage import Json, keys
from ..engine import Attempt
from ..errors import RequestConflict
from ..ledger.draft import Draft

_Change = Callable[[Draft], Json]
_sorted_json = json.JSONEncoder(sort_keys=True).encode


class RunningStep(NamedTuple):
    identity: Json
    calls_made: dict[str, int]

    @property
    def idempotency_key(self) -> str:
        return digest(self.identity)


current_step: ContextVar[RunningStep | None] = ContextVar("repertory_step", default=None)


def own_key(attempt: Attempt, key: str) -> str:
    """An extension's hooks have their keys to themselves, apart from the tool's and from other extensions'."""
    return f"[{attempt.extension}] {key}" if attempt.extension else str(key)


def key_for(attempt: Attempt, given: str | None, target: str) -> str:
    """With none given, calls are told apart by their target and their order."""
    if given is not None:
        return f"={own_key(attempt, given)}"
    step = current_step.get()
    stage, made = (attempt.stage, attempt.calls_made) if step is None else (step.idempotency_key, step.calls_made)
    made[target] = made.get(target, 0) + 1
    return f"{stage} {target} {made[target]}"


def once_by_key(
    attempt: Attempt, purpose: str, key: str, change: _Change, target: str | None = None
) -> tuple[_Change, str]:
    """The change as one that is made once for its key, and the row that it reads."""
    row = keys.memo(attempt.task.id, purpose, key)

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


def one_conversation(attempt: Attempt, key: str, create: _Change, wanted: str) -> tuple[_Change, str]:
    """`wanted` stands for the options asked for, and with none is empty."""
    row = keys.memo(attempt.task.id, "conversation", own_key(attempt, key))
    place = key_for(attempt, None, f"conversation {key}")

    def first_wins(tx: Draft) -> Json:
        if (stored := tx.get(row)) is None:
            stored = {"value": create(tx), "target": wanted, "place": place}
            tx.put(row, stored)
        # The very call that made it may come again with other options, after a deploy.
        elif wanted not in ("", stored.get("target", wanted)) and place != stored["place"]:
            raise RequestConflict(
                f"ctx.conversation() with {f'the key {key!r}' if key else 'no key'} is one conversation, and it was "
                "made with another agent or other options. To have two, give each a key= of its own."
            )
        return stored["value"]

    return first_wins, row


def once_by_content(attempt: Attempt, target: str, content: Json, change: _Change) -> _Change:
    """For the calls of handles, which have no key. A rerun that sends other content in one's place is refused."""
    row = keys.memo(attempt.task.id, "call", key_for(attempt, None, f"{target} {digest(content)}"))
    place = keys.memo(attempt.task.id, "call", key_for(attempt, None, f"{target} in pass {attempt.task.checkpoints}"))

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
    return hashlib.blake2b(_sorted_json(content).encode(), digest_size=12).hexdigest()


def digest_of_function(function: object) -> str:
    """The same in every process, for the same code with the same values."""
    if isinstance(function, partial):
        return digest([digest_of_function(function.func), _values(*function.args, *function.keywords.values())])
    if not isinstance(function, FunctionType):
        return digest(_values(type(function).__qualname__, getattr(function, "__name__", "")))
    code = function.__code__
    return digest([code.co_qualname, code.co_names, _values(*code.co_consts, *captured_by(function))])


def captured_by(function: object) -> list[object]:
    """The values in its closure, and its defaults."""
    captured = list(getattr(function, "__defaults__", None) or ())
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # It is not assigned yet.
            captured.append(cell.cell_contents)
    return captured


def _values(*values: object) -> list[str]:
    return [re.sub(r" at 0x[0-9a-f]+", "", repr(each)) for each in values if not isinstance(each, CodeType)]
