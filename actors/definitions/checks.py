"""Checks of plain arguments, whose errors name the remedy."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Final, Protocol, TypeVar

from ...storage import Json, LimitExceeded, keys
from ...storage.values import EMPTY, clean_text, freeze_exact, pack, takes_more_than
from ..errors import DefinitionError, InvalidInput, NotFound
from ..system.effects import is_async

Item = TypeVar("Item")

MAX_NAME_LENGTH: Final = 1000
MAX_METADATA_BYTES: Final = 64 * 1024

_WHAT: Final = {"c": "conversation", "e": "entry", "s": "submission", "t": "task"}


class HasId(Protocol):
    @property
    def id(self) -> str:
        """The id that the store gave it. It never changes, so you can keep it and find the thing again."""


def id_of(thing: HasId | str) -> str:
    return thing if isinstance(thing, str) else getattr(thing, "id", repr(thing))


def require_number(what: str, value: object, minimum: float, *, whole: bool = False, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, int if whole else int | float) or not value >= minimum:
        raise InvalidInput(f"{what} must be a {'whole ' if whole else ''}number of at least {minimum}, not {value!r}.")


def require_share(what: str, value: float) -> None:
    require_number(what, value, 0)
    if value > 1:
        raise InvalidInput(f"{what} is a share from 0 to 1, as in 0.7 for 70%, not {value!r}.")


def seconds_in(what: str, span: float | timedelta | None, minimum: float = 0) -> float | None:
    seconds = span.total_seconds() if isinstance(span, timedelta) else span
    require_number(f"{what}, in seconds or as a timedelta,", seconds, minimum, optional=True)
    return seconds


def checked_id(thing: HasId | str, kind: keys.IdKind) -> str:
    found = id_of(thing)
    if not keys.is_id(found, kind):
        example = "c0_11" if kind == "c" else f"{kind}0_11_12"
        raise NotFound(f"{found!r:.80} is not the id of any {_WHAT[kind]}. Those look like {example}.")
    return found


def checked_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidInput(f"{what} must be a string that is not empty, and is {name!r:.80}.")
    if len(name) > MAX_NAME_LENGTH:
        raise LimitExceeded(f"{what} has {len(name):,} characters, and the limit is {MAX_NAME_LENGTH:,}.")
    return clean_text(str.__str__(name))


def checked_request_id(request_id: object) -> str | None:
    return None if request_id is None else checked_name(request_id, "A request id")


def checked_metadata(metadata: Mapping[str, Json] | None) -> Mapping[str, Json]:
    if metadata is None:
        return EMPTY
    if not isinstance(metadata, Mapping):
        raise InvalidInput(f'Metadata is a dict, as in {{"tenant": "acme"}}, not {type(metadata).__name__}.')
    if takes_more_than(copy := dict(metadata), MAX_METADATA_BYTES):
        raise LimitExceeded(f"The metadata takes more than its limit of {MAX_METADATA_BYTES:,} bytes. Use a document.")
    frozen: Mapping[str, Json] = freeze_exact(copy, "The metadata")
    if (size := len(pack(frozen))) > MAX_METADATA_BYTES:
        raise LimitExceeded(f"The metadata takes {size:,} bytes of at most {MAX_METADATA_BYTES:,}. Use a document.")
    return frozen


def require_type(what: str, value: object, wanted: type, example: str) -> None:
    if not isinstance(value, wanted):
        raise InvalidInput(f"{what} is written as in {example}, not {value!r:.80}.")


def require_plain_function(what: str, function: object) -> None:
    if not callable(function) or is_async(function):
        raise InvalidInput(f"{what} takes a plain function, which is never awaited, and not {function!r:.80}.")


def listed(what: str, items: Iterable[Item] | None) -> tuple[Item, ...]:
    if isinstance(items, str) or not isinstance(items, Iterable | None):
        raise DefinitionError(f"{what} takes a list. Write [{items!r:.80}].")
    return tuple(items or ())
