"""Failures in a journal: how an error is stored for a rerun, and what a retry forgets so as to do it again."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from functools import cache
from typing import Any, Final

from msgspec.structs import replace
from pydantic import ValidationError
from pydantic_core import PydanticCustomError

from ...storage import Json, RepertoryError, keys
from ...storage.values import clean_text, freeze_exact, thaw
from ..errors import describe
from ..ledger.draft import Draft
from .journal import Journal
from .lines import JournalLine

_TEXT: Final = "_stored_text"


STEP: Final = "the step "
"""Starts the name of each step's line. A step's value is the app's own, even if it looks like an id."""


def wait_for_name(work_id: str) -> str:
    return f"a wait for {work_id}"


def stored_error(error: BaseException) -> Mapping[str, Json]:
    """Its classes, its arguments, its text, and those of its attributes that are JSON data."""
    given: Sequence[Any] = error.args
    if isinstance(error, BaseExceptionGroup):
        given = [error.message, [stored_error(each)["error"] for each in error.exceptions]]
    elif isinstance(error, ValidationError):
        given = [error.title, [[each["type"], each["msg"], list(each["loc"])] for each in error.errors()]]
    try:
        args = freeze_exact(list(given), "An error")
    except RepertoryError:
        args = [clean_text(describe(error).partition(": ")[2])]
    classes, attributes = type(error).__mro__, {}
    slots = [name for kind in classes[:-3] for name, each in vars(kind).items() if inspect.ismemberdescriptor(each)]
    for name in [*vars(error), *slots]:
        with suppress(RepertoryError, AttributeError):
            if (value := getattr(error, name)) is not None or name not in slots:
                attributes[name] = freeze_exact(value, "An error")
    names = [_full_name(each) for each in classes]
    with suppress(Exception):  # From its own `__str__`.
        if describe(error) != describe(_rebuilt(names, thaw(args), thaw(attributes))):
            attributes[_TEXT] = clean_text(str(error))
    return {"error": [names, args, attributes]}


def raise_failure(journal: Journal, line: JournalLine, original: BaseException | None) -> None:
    """Raises the line's error, if it has one."""
    if "error" in line.data:
        error = _rebuilt(*thaw(line.data["error"])) if original is None else original
        journal.failures.append((error, line))
        raise error


def _rebuilt(class_names: Sequence[str], args: Sequence[Any], attributes: Mapping[str, Json]) -> BaseException:
    """A stored failure, as the nearest of its classes that this process has loaded. Nothing is imported."""
    kind, error = BaseException, BaseException()
    for name in reversed(class_names):
        kind = next((each for each in reversed(kind.__subclasses__()) if _full_name(each) == name), kind)
        with suppress(TypeError, ValueError):  # Not every class can be made without its own constructor.
            error = _bare(kind, args)
    if _TEXT in attributes:
        with suppress(TypeError, ValueError):
            found: type = type(error)
            error = _bare(_with_stored_text(found), args)
    for name, value in attributes.items():
        with suppress(AttributeError, TypeError):
            setattr(error, name, value)
    error.add_note("This was raised in an earlier run of the function. Only its JSON data was kept.")
    return error


@cache
def _with_stored_text(kind: type) -> type[BaseException]:
    """For a class whose text is made of what could not be stored. A later step may have that text as an argument."""
    place = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (kind,), {**place, "__str__": lambda self: getattr(self, _TEXT)})


def _bare(kind: type[BaseException], args: Sequence[Any]) -> BaseException:
    if issubclass(kind, BaseExceptionGroup):
        message, parts = args
        return BaseExceptionGroup.__new__(kind, message, [_rebuilt(*each) for each in parts])
    if issubclass(kind, ValidationError):
        title, parts = args
        errors: Any = [{"type": PydanticCustomError(*each[:2]), "loc": tuple(each[2]), "input": None} for each in parts]
        return kind.from_exception_data(title, errors, hide_input=True)
    error = kind.__new__(kind)
    error.args = tuple(args)
    return error


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


async def forget_failures(journal: Journal, error: BaseException | None, *, final: bool) -> None:
    """The function has failed. Its retry is to go on from where the first call behind the `error` did.

    From there on, whatever failed or was cancelled is done again, and whatever succeeded is kept. A failure that the
    function had handled before then stands. `final`: the task faults, and only a person can retry it.
    """
    causes, claimed = _causes_of(error), [line for line in journal.lines if line.claimed_at]
    reached = max((line.number for line in claimed if line.number is not None), default=-1)
    if any(not line.claimed_at and not line.spare and (line.number or 0) > reached for line in journal.lines):
        return  # An earlier run got further, and what it did there may rest on these failures.
    asked = {wait_for_name(task_id) for failure, task_id in journal.failed_asks if id(failure) in causes}
    blamed = [line for failure, line in journal.failures if id(failure) in causes]
    blamed += [line for line in claimed if line.name in asked]
    point = min((line.ended_at for line in blamed if line.ended_at), default=journal.calls)
    late = [line for line in claimed if line.number is not None and (line.ended_at or point) >= point]
    asked |= {line.name for line in late if asked and line.data.get("asked")}
    changed = {}
    for line in late:
        forgotten = replace(line, data={}, turn=()) if line.has_failed else replace(line)
        forgotten.turn, forgotten.cancelled = forgotten.turn if forgotten.has_outcome else (), False
        forgotten.spare |= line.claimed_at > point or line.name in asked
        forgotten.loose |= final and "error" in line.data
        changed[line] = forgotten
    for line in claimed if asked else ():  # A message's failure is final, so the message is sent anew.
        if wait_for_name(str(line.data.get("value"))) in asked:
            changed[line] = replace(changed.get(line, line), data={}, turn=())
    if final:
        awaited = {line.name for line in claimed if (line.ended_at or point) < point}
        await _mark_cut_short(journal, [line for line in claimed if line.number is not None], awaited, changed)
    lines = [new for old, new in changed.items() if new.to_row() != old.to_row()]

    def forget(tx: Draft) -> None:
        for each in lines:
            journal.put(tx, each)

    if lines:
        await journal.attempt.commit(forget)


async def _mark_cut_short(
    journal: Journal, lines: Sequence[JournalLine], awaited: Set[str], changed: dict[JournalLine, JournalLine]
) -> None:
    """The fault is about to abort its children and subagents, and a retry is to start them anew.

    Work that it has given up a wait for stays aborted. A wait is known by the work's id, so with a new id the rerun
    could take another branch.
    """
    starts = {line: work for line in lines if not line.name.startswith(STEP) and (work := _work_in(line))}

    def doomed(tx: Draft) -> list[JournalLine]:
        unheard = (line for line, work in starts.items() if wait_for_name(work) not in awaited)
        return [line for line in unheard if _is_live_below(tx, journal.attempt.task.id, starts[line])]

    cut_short = await journal.attempt.engine.ledger.read(doomed)
    for line in cut_short:
        changed[line] = replace(changed.get(line, line), data={**line.data, "cut_short": True})
    first = min((line.claimed_at for line in cut_short), default=journal.calls)
    for line in lines:
        if line.claimed_at > first:  # It may have been given the id of that work, which is to change.
            changed[line] = replace(changed.get(line, line), loose=True)


async def forget_if_cut_short(journal: Journal, line: JournalLine) -> None:
    """Only now is it sure that the abort reached the work before its end."""

    def was_aborted(tx: Draft) -> bool:
        work = line.data["value"]
        return (tx.task(work).outcome if work[0] == "t" else tx.submission(work).reason) == "aborted"

    if "cut_short" in line.data and await journal.attempt.engine.ledger.read(was_aborted):
        line.data = {}


def _work_in(line: JournalLine) -> str | None:
    value = line.data.get("value")
    return value if isinstance(value, str) and (keys.is_id(value, "t") or keys.is_id(value, "s")) else None


def _is_live_below(tx: Draft, task_id: str, work: str) -> bool:
    if work[0] == "t":
        task = tx.get(keys.task(work))
        return task is not None and task.owner == task_id and task.outcome is None
    submission, home = tx.get_many([keys.submission(work), keys.conversation(keys.conversation_of(work))])
    return submission is not None and not submission.settled and home.owner == task_id


def _causes_of(error: BaseException | None) -> dict[int, BaseException]:
    """It and all the errors behind it, by identity."""
    causes, unread = {}, [error]
    while unread:
        if (each := unread.pop()) is not None and id(each) not in causes:
            causes[id(each)] = each
            unread += [each.__cause__, each.__context__]
            unread += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return causes
