"""Failures in a journal: how an error is stored for a rerun, and what a retry forgets so as to do it again."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from ...storage import Json, RepertoryError
from ...storage.values import clean_text, freeze_exact, thaw
from ..errors import Unanswered, describe
from ..ledger.draft import Draft
from .journal import Journal
from .lines import JournalLine


def wait_for_name(work_id: str) -> str:
    return f"a wait for {work_id}"


def stored_error(error: Exception) -> Mapping[str, Json]:
    """Its classes, its arguments, and those of its attributes that are JSON data."""
    try:
        args = freeze_exact(list(error.args), "An error")
    except RepertoryError:
        args = [clean_text(describe(error).partition(": ")[2])]
    classes, attributes = type(error).__mro__, {}
    slots = [name for kind in classes[:-3] for name, each in vars(kind).items() if inspect.ismemberdescriptor(each)]
    for name in [*vars(error), *slots]:
        with suppress(RepertoryError, AttributeError):
            if (value := getattr(error, name)) is not None or name not in slots:
                attributes[name] = freeze_exact(value, "An error")
    return {"error": [[_full_name(each) for each in classes], args, attributes]}


def raise_failure(journal: Journal, line: JournalLine, original: BaseException | None) -> None:
    """Raises the line's error, if it has one."""
    if "error" in line.data:
        journal.failures.append((error := original or _rebuilt(*line.data["error"]), line))
        raise error


def _rebuilt(class_names: Sequence[str], args: Sequence[Json], attributes: Mapping[str, Json]) -> Exception:
    """A stored failure, as the nearest of its classes that this process has loaded. Nothing is imported."""
    kind: type[Exception] = Exception
    error = Exception()
    for name in reversed(class_names):
        kind = next((each for each in reversed(kind.__subclasses__()) if _full_name(each) == name), kind)
        with suppress(TypeError):  # Some cannot be made without what they hold, as an exception group cannot.
            error = kind.__new__(kind)
    error.args = tuple(thaw(args))
    for name, value in attributes.items():
        with suppress(AttributeError, TypeError):
            setattr(error, name, thaw(value))
    error.add_note("This was raised in an earlier run of the function. Only its JSON data was kept.")
    return error


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


class Retreat:
    """The way back from the error that ended a function to where its retry goes on.

    That is where the first call behind the error failed. From there on, whatever failed or was cancelled is done
    again, and whatever succeeded is kept. A failure that the function had handled before then stands.
    """

    def __init__(self, journal: Journal, error: BaseException) -> None:
        self._journal = journal
        causes = _causes_of(error)
        asked = {wait_for_name(task_id) for failure, task_id in journal.failed_asks if id(failure) in causes}
        asked |= {wait_for_name(each.submission_id) for each in causes.values() if isinstance(each, Unanswered)}
        claimed = [line for line in journal.lines if line.claimed_at]
        blamed = [line for failure, line in journal.failures if id(failure) in causes]
        blamed += [line for line in claimed if line.name in asked]
        point = min((line.ended_at for line in blamed if line.ended_at), default=journal.calls)
        reached = max((line.number for line in claimed if line.number is not None), default=-1)
        if any(not line.claimed_at and not line.spare and (line.number or 0) > reached for line in journal.lines):
            claimed = []  # An earlier run got further, and what it did there may rest on these failures.
        late = [line for line in claimed if line.number is not None and (line.ended_at or point) >= point]
        self._again = {line for line in late if line.has_failed or line.cancelled}
        self._spare = {line for line in late if line.claimed_at > point}
        # The answer to an ask is final, so it is asked anew.
        asked |= {line.name for line in late if asked and line.data.get("asked")}
        self._asks = {line for line in claimed if asked and wait_for_name(str(line.data.get("value"))) in asked}
        self._spare.update(line for line in late if line.name in asked)

    @property
    def tries(self) -> int:
        """How often the function has failed at this place before. What it did about that was no progress."""
        return max((line.faults for line in self._again | self._asks), default=0)

    async def commit(self, *, final: bool) -> None:
        """`final`: the task faults, and only a person can retry it."""
        lines = sorted(self._again | self._spare | self._asks, key=lambda line: line.number or 0)

        def forget(tx: Draft) -> None:
            for line in lines:
                changed = replace(line, spare=line.spare or line in self._spare)
                if line in self._again or line in self._asks:
                    kept = "value" in line.data and line not in self._asks
                    changed.data, changed.turn = (line.data, line.turn) if kept else ({}, ())
                    if line.cancelled and not line.has_outcome:
                        changed.data = line.data  # A sleep that was cut short keeps its deadline.
                    changed.cancelled, changed.faults = False, 0 if final else line.faults + 1
                    changed.loose = line.loose or (final and "error" in line.data)
                self._journal.put(tx, changed)

        if lines:
            await self._journal.attempt.commit(forget)


def _causes_of(error: BaseException) -> dict[int, BaseException]:
    """It and all the errors behind it, by identity."""
    causes, unread = {}, [error]
    while unread:
        if id(each := unread.pop()) not in causes:
            causes[id(each)] = each
            unread += [one for one in (each.__cause__, each.__context__) if one is not None]
            unread += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return causes
