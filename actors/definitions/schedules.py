"""Definitions of schedules."""

import math
from dataclasses import KW_ONLY, dataclass
from datetime import datetime, timedelta
from typing import Any, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from ..errors import DefinitionError
from .checks import checked_name, seconds_in
from .tasks import Task


@dataclass(frozen=True, slots=True)
class Schedule:
    """Starts a task again and again, as in `Schedule("morning", "0 9 * * 1-5", digest, zone="Europe/Berlin")`."""

    name: str
    when: str | float | timedelta
    """A cron expression, or an interval in seconds or as a timedelta."""
    task: Task
    input: Any = None
    _: KW_ONLY
    zone: str = "UTC"
    """The time zone of a cron expression."""
    missed: Literal["once", "skip"] = "once"
    """What comes of the rounds that fell due while the harness was down: one round for them all, or none."""
    overlap: Literal["skip", "allow"] = "skip"
    """Whether a round starts while the one before it is still running."""

    def __post_init__(self) -> None:
        what = "Schedule " + checked_name(self.name, "A schedule's name")
        if not isinstance(self.task, Task):
            raise DefinitionError(f"{what}: {self.task!r:.80} is not a task. Decorate it with @task.")
        if self.missed not in ("once", "skip") or self.overlap not in ("skip", "allow"):
            raise DefinitionError(f'{what}: missed is "once" or "skip", and overlap is "skip" or "allow".')
        self.task._input.dump(self.input)
        if not isinstance(self.when, str):
            object.__setattr__(self, "when", seconds_in(f"{what}: the interval", self.when or 0, 0.001))
        try:
            ZoneInfo(self.zone)
        except (ZoneInfoNotFoundError, ValueError, TypeError, OSError):
            raise DefinitionError(f'{what}: {self.zone!r} is no time zone. Write one like "Europe/Berlin".') from None
        try:
            self._next(0, 0)
        except (CronSimError, StopIteration) as error:
            raise DefinitionError(
                f"{what}: {self.when!r} is no cron expression that ever rings ({error or 'no such day'}). "
                'Write the minute, hour, day, month and weekday, as in "0 9 * * 1-5".'
            ) from None

    def _next(self, now: float, last: float) -> float:
        """The first time after `now`. An interval keeps in step with the `last` time that it was due."""
        if isinstance(self.when, int | float):
            return last + self.when * (math.floor((now - last) / self.when + 1e-9) + 1)
        times = CronSim(str(self.when), datetime.fromtimestamp(max(now, last), ZoneInfo(self.zone)))
        return next(each.timestamp() for each in times if each.timestamp() > now)
