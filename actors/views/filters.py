"""What the listings of the history are narrowed by. A filter that means nothing is refused, and never ignored."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta
from typing import Any, Final, Literal, TypeAlias

from ...storage import Json
from ..definitions.checks import checked_metadata, checked_name, id_of
from ..errors import InvalidInput
from ..system.clock import LAST_DATE

Subject: TypeAlias = Literal["runs", "tasks", "actors", "dead_letters", "schedules"]
Status: TypeAlias = Literal["running", "waiting", "blocked", "done", "failed", "aborted"]
Moment: TypeAlias = datetime | timedelta | float
"""A time, seconds since the epoch, or as a `timedelta`, that long ago."""

LIVE: Final = ("running", "waiting", "blocked")
ENDED: Final = ("done", "failed", "aborted")

_OF_ANY_TASK: Final = ("faulted", "restart_limit", "orphaned", "aborted")
_CHOICES: Final[Mapping[tuple[str, str], tuple[str, ...]]] = {
    ("runs", "status"): (*LIVE, *ENDED, "live"),
    ("tasks", "status"): (*LIVE, *ENDED, "live"),
    ("actors", "status"): ("idle", "busy", "blocked"),
    ("schedules", "status"): ("active", "paused", "failed"),
    ("runs", "reason"): (
        *("model_error", "hook_error", "no_model", "no_price", "budget_exceeded", "turn_limit", "repeated_failure"),
        *("invalid_output", "nothing_to_answer", "reset", *_OF_ANY_TASK),
    ),
    ("tasks", "reason"): ("failed", *_OF_ANY_TASK),
    ("dead_letters", "reason"): ("faulted", "restart_limit"),
}
_WORK: Final = ("status", "reason", "since", "until", "metadata", "conversation")
FILTERS: Final[Mapping[Subject, tuple[str, ...]]] = {
    "runs": _WORK,
    "tasks": (*_WORK, "kind"),
    "actors": ("actor", "status"),
    "dead_letters": ("actor", "key", "handler", "reason", "since", "until", "metadata"),
    "schedules": ("status",),
}
_TASK_ID: Final = r"t[0-9]{1,5}_[0-9a-f]+_[0-9a-f]+"
_CURSORS: Final[Mapping[Subject, re.Pattern[str]]] = {
    "runs": (_PLACE := re.compile(rf"([0-9a-f]+|z\.\w+)\.{_TASK_ID}", re.ASCII)),
    "tasks": _PLACE,
    "actors": re.compile(r"a\.[!-~]+"),
    "dead_letters": re.compile(_TASK_ID),
    "schedules": re.compile(r"[!-~]+"),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Filter:
    subject: Subject
    status: str | None = None
    reason: str | None = None
    since: float | None = None
    until: float | None = None
    metadata: Mapping[str, Json] = field(default_factory=dict)
    conversation: str | None = None
    kind: str | None = None
    actor: str | None = None
    key: str | None = None
    handler: str | None = None
    after: str | None = None

    @classmethod
    def of(cls, subject: Subject, now: float, given: Mapping[str, Any]) -> "Filter":
        """Checks a caller's arguments. `now` is for times that are given as an age."""
        checked: dict[str, Any] = {}
        for name, value in given.items():
            if name == "after":
                continue
            if name not in FILTERS[subject]:
                raise InvalidInput(
                    f"{name!r:.80} is no filter of {subject.replace('_', ' ')}. Use {', '.join(FILTERS[subject])}."
                )
            if value is not None:
                checked[name] = _checked(subject, name, value, now)
        after = getattr(given.get("after"), "cursor", given.get("after"))
        if after is not None and not (
            isinstance(after, str) and len(after) < 500 and _CURSORS[subject].fullmatch(after)
        ):
            raise InvalidInput(f"after= takes an item of this listing, or its `cursor`, and not {after!r:.80}.")
        return cls(subject=subject, after=after, **checked)

    def given(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "subject"}
        return {name: value for name, value in values.items() if value is not None and value != {}}

    def admits(self, when: float | None, metadata: Mapping[str, Json], **values: str | None) -> bool:
        if self.since is not None and (when is None or when < self.since):
            return False
        if self.until is not None and when is not None and when >= self.until:
            return False
        return has_metadata(metadata, self.metadata) and all(
            getattr(self, name) in (None, value) for name, value in values.items()
        )


def has_metadata(metadata: Mapping[str, Json], wanted: Mapping[str, Json]) -> bool:
    return all(item in metadata.items() for item in wanted.items())


def seconds_at(name: str, moment: object, now: float) -> float | None:
    if moment is None:
        return None
    if isinstance(moment, timedelta):
        return max(0.0, now - moment.total_seconds())
    seconds = moment.timestamp() if isinstance(moment, datetime) else moment
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not (-math.inf < seconds <= LAST_DATE):
        raise InvalidInput(
            f"{name}= is a datetime, a timedelta for that long ago, or seconds since the epoch, not {moment!r:.80}."
        )
    return float(max(0, seconds))


def _checked(subject: Subject, name: str, value: Any, now: float) -> Any:
    if name in ("since", "until"):
        return seconds_at(name, value, now)
    if name == "metadata":
        return checked_metadata(value)
    if (choices := _CHOICES.get((subject, name))) is None:
        return checked_name(id_of(value) if name == "conversation" else value, f"The filter {name}")
    if value not in choices:
        is_reason = name == "status" and value in _CHOICES.get((subject, "reason"), ())
        hint = f' For those, the filter is reason="{value}".' if is_reason else ""
        raise InvalidInput(
            f"{value!r:.80} is no {name} of {subject.replace('_', ' ')}. Use one of {', '.join(choices)}.{hint}"
        )
    return value
