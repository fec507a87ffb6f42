"""What the listings of the history return: items to read a page at a time, and to act on together."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, Literal, TypeAlias, TypeVar

from ...storage import keys
from ...storage.records import MESSAGE
from ..definitions.checks import checked_request_id
from ..views.filters import Filter, Subject
from ..views.rosters import DeadLetter

Item = TypeVar("Item")

Verb: TypeAlias = Literal["retry", "abort", "resend", "drop"]

MOST_AT_ONCE: Final = 1000


@dataclass(frozen=True, slots=True, kw_only=True)
class Acted:
    """What came of an action. In a dry run, it is what would."""

    changed: Sequence[str]
    """The ids of those that it set going, aborted or dropped."""
    skipped: Mapping[str, str]
    """The ids of those that it left alone, each with the reason."""
    dry_run: bool


@dataclass(frozen=True, slots=True)
class Order:
    """An action on some runs, tasks or dead letters."""

    subject: Subject
    verb: Verb
    dry_run: bool = False
    request_id: str | None = None


Act: TypeAlias = Callable[[Order, Sequence[str]], Awaitable[Acted]]


def narrowed(wanted: Filter, verb: Verb) -> Filter:
    """With no status, a retry is for failures, since an abort was somebody's wish. An abort is for what is live."""
    if wanted.status is not None or verb not in ("retry", "abort") or wanted.reason is not None:
        return wanted
    return replace(wanted, status="failed" if verb == "retry" else "live")


def turn_of(order: Order, item: Any) -> tuple[bool, int]:
    """When a task or a listing's item is acted on.

    The oldest go first, so that an actor gets its messages as they were sent, and no owner outlives its child's abort.
    A retry takes the other tasks from the newest, since one that faulted with its child must find the child going.
    """
    number = keys.from_ordinal(keys.number_of(item.id))
    is_reversed = (order.subject, order.verb) == ("tasks", "retry") and item.kind != MESSAGE
    return (False, -number) if is_reversed else (True, number)


async def ids_in_turn(order: Order, items: AsyncIterator[Any]) -> list[str]:
    return [each for _, each in sorted([(turn_of(order, item), item.id) async for item in items])]


async def act_on_all(act: Act, order: Order, ids: Sequence[str]) -> Acted:
    ids, changed, skipped = list(dict.fromkeys(ids)), list[str](), dict[str, str]()
    for start in range(0, len(ids), MOST_AT_ONCE):
        part = await act(order, ids[start : start + MOST_AT_ONCE])
        changed += part.changed
        skipped |= part.skipped
    return Acted(changed=changed, skipped=skipped, dry_run=order.dry_run)


class Selection(AsyncIterator[Item]):
    """All that matches a filter. Making one does no I/O, and each `async for` reads it afresh."""

    def __init__(self, wanted: Filter, read: Callable[[Filter], AsyncIterator[Any]], act: Act) -> None:
        self._wanted, self._read, self._act = wanted, read, act
        self._items: AsyncIterator[Item] | None = None

    def __aiter__(self) -> AsyncIterator[Item]:
        return self._read(self._wanted)

    async def __anext__(self) -> Item:
        self._items = self._items or aiter(self)
        return await anext(self._items)

    async def _apply(self, verb: Verb, dry_run: bool, request_id: str | None) -> Acted:
        order = Order(self._wanted.subject, verb, bool(dry_run), checked_request_id(request_id))
        return await act_on_all(self._act, order, await ids_in_turn(order, self._read(narrowed(self._wanted, verb))))


class WorkSelection(Selection[Item]):
    """Runs or tasks."""

    async def retry(self, *, dry_run: bool = False, request_id: str | None = None) -> Acted:
        """Sets each going again that is `retryable`. With no `status` in the filter, it takes only the failed ones.

        What is going already is skipped. With the same `request_id`, so is what has meanwhile failed again.
        """
        return await self._apply("retry", dry_run, request_id)

    async def abort(self, *, dry_run: bool = False) -> Acted:
        """Aborts each that is live. It returns once that is stored, and does not wait for them to end."""
        return await self._apply("abort", dry_run, None)


class DeadLetterSelection(Selection[DeadLetter]):
    """Dead letters."""

    async def resend(self, *, dry_run: bool = False, request_id: str | None = None) -> Acted:
        """Puts each at the end of its actor's mailbox, oldest first. One `request_id` resends each at most once."""
        return await self._apply("resend", dry_run, request_id)

    async def drop(self, *, dry_run: bool = False) -> Acted:
        """Takes each off the list."""
        return await self._apply("drop", dry_run, None)
