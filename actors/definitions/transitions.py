"""What a phase returns: what its task does next, as a value."""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime, timedelta
from typing import Any, Final, Literal, TypeAlias, get_args

from ...storage import Json, keys
from ...storage.values import freeze, freeze_exact
from ..errors import InvalidInput
from .checks import HasId, checked_name, id_of

KEEP: Final[Any] = object()
"""The checkpoint stays as it is."""

WaitPolicy: TypeAlias = Literal["all_settled", "fail_fast", "any", "first"]
Phase: TypeAlias = Callable[..., Any] | str
Change: TypeAlias = Callable[[Any], object]
"""A function of a `Transaction`, whose writes are stored in the same commit as the step."""

_LATEST: Final = 1e12


@dataclass(frozen=True, slots=True)
class Goto:
    """Commit a checkpoint, and go on with a phase."""

    phase: Phase
    state: Any = KEEP
    _: KW_ONLY
    commit: Change | None = None


@dataclass(frozen=True, slots=True)
class Wait:
    """Park until these children have ended, then run the phase `then` (by default, this one again).

    Under "fail_fast", the first that does not complete aborts the rest. Under "any", the first that completes does.
    Under "first", the wait ends as soon as one has ended, and the rest go on.
    """

    tasks: Iterable[HasId | str]
    policy: WaitPolicy = "all_settled"
    _: KW_ONLY
    then: Phase | None = None
    state: Any = KEEP
    commit: Change | None = None

    def __post_init__(self) -> None:
        if isinstance(self.tasks, str) or not isinstance(self.tasks, Iterable):
            raise InvalidInput("Wait takes a list of tasks. For one, write Wait([child]).")
        if self.policy not in get_args(WaitPolicy):
            raise InvalidInput(f"{self.policy!r} is no wait policy. Use one of {', '.join(get_args(WaitPolicy))}.")


@dataclass(frozen=True, slots=True)
class Sleep:
    """Park, holding no memory, until the first of: a time, a named signal, or the end of a submission.

    A tool or hook then runs again from the top, and a task runs the phase `then`. `ctx.wake` says what happened.
    `details` are shown to whoever inspects the sleeper. `then` and `state` are for tasks only.
    """

    seconds: float | timedelta | None = None
    _: KW_ONLY
    deadline: float | datetime | None = None
    """A time with a zone, or seconds since the epoch."""
    signal: str | None = None
    submission: HasId | str | None = None
    details: Json = None
    then: Phase | None = None
    state: Any = KEEP
    commit: Change | None = None

    def __post_init__(self) -> None:
        if self.seconds is None and self.deadline is None and self.signal is None and self.submission is None:
            raise InvalidInput("This Sleep could never end. Give it seconds, a deadline, a signal or a submission.")
        if not isinstance(self.seconds, int | float | timedelta | None):
            raise InvalidInput(f"A sleep's seconds are a number or a timedelta, not {self.seconds!r:.80}.")
        if not isinstance(self.deadline, int | float | datetime | None):
            raise InvalidInput(f"A deadline is a datetime, or seconds since the epoch, not {self.deadline!r:.80}.")
        if isinstance(self.deadline, int | float) and _LATEST < self.deadline < math.inf:
            raise InvalidInput(f"The deadline {self.deadline} is millennia away. Give seconds, not milliseconds.")
        if isinstance(self.deadline, datetime) and self.deadline.tzinfo is None:
            raise InvalidInput("A deadline needs a time zone, as in datetime.now(UTC).")
        if isinstance(self.deadline, int | float) and 0 < self.deadline < 1e6:
            raise InvalidInput(f"A deadline is a point in time. For a duration, write Sleep(seconds={self.deadline}).")
        if self.signal is not None:
            checked_name(self.signal, "A signal's name")
        if self.submission is not None and not keys.is_id(id_of(self.submission), "s"):
            raise InvalidInput(f"{self.submission!r} is not a submission or the id of one.")

    def _stored(self, now: float) -> Json:
        ends = []
        if self.seconds is not None:
            ends.append(now + (self.seconds.total_seconds() if isinstance(self.seconds, timedelta) else self.seconds))
        if self.deadline is not None:
            ends.append(self.deadline.timestamp() if isinstance(self.deadline, datetime) else self.deadline)
        if any(math.isnan(end) for end in ends):
            raise InvalidInput("A sleep's end must be a number, and it is NaN.")
        fields = {
            "until": min(*ends, _LATEST) if ends else None,
            "signal": self.signal,
            "submission": self.submission and id_of(self.submission),
            "details": freeze_exact(self.details, "The Sleep's details"),
        }
        return freeze({name: value for name, value in fields.items() if value is not None}, "The Sleep")


@dataclass(frozen=True, slots=True)
class Done:
    """Complete with a result. The task ends once the foreground work that it owns has."""

    result: Any = None
    _: KW_ONLY
    commit: Change | None = None


@dataclass(frozen=True, slots=True)
class Fail:
    """Fail with a message. The work that the task owns is aborted."""

    error: str
    _: KW_ONLY
    retryable: bool = False
    """It then ends as `faulted`, and can be retried. In an `except` block, a retry repeats the step that raised."""
    commit: Change | None = None
    _cause: BaseException | None = field(default_factory=sys.exception, init=False, repr=False, compare=False)


Transition: TypeAlias = Goto | Wait | Sleep | Done | Fail
