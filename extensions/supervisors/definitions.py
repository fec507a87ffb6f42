"""What users declare: the children of a supervisor, and how often failed work is started again."""

import math
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any, Final, Literal, TypeAlias, get_args

from ...actors import Agent, DefinitionError, RetryPolicy, Task

Restart: TypeAlias = Literal["permanent", "transient", "temporary"]

_LONGEST_INPUT_IN_A_NAME: Final = 100


@dataclass(frozen=True, slots=True, kw_only=True)
class RestartPolicy:
    """How often, and how soon, failed work begins again from its input. Times are seconds, or timedeltas."""

    restarts: int = 5
    """The most that there may be in any stretch of `within`. The failure after those is passed on to the owner."""
    within: float | timedelta = 3600.0
    delay: float | timedelta = 1.0
    """The wait before a restart. It doubles, up to `max_delay`, with each recent restart of the same work."""
    max_delay: float | timedelta = 60.0

    def __post_init__(self) -> None:
        if type(self.restarts) is not int or not 0 <= self.restarts <= 1000:
            raise DefinitionError(
                f"RestartPolicy.restarts is a whole number from 0 to 1,000, not {self.restarts!r:.80}. "
                "To allow more over time, shorten `within`."
            )
        for name in ("within", "delay", "max_delay"):
            given = getattr(self, name)
            if not (type(given) in (int, float, timedelta) and 0 <= seconds(given) < math.inf):
                raise DefinitionError(f"RestartPolicy.{name} is a number of seconds or a timedelta, not {given!r:.80}.")

    def backoff(self, restarts: int) -> float:
        """The seconds to wait before restart number `restarts`."""
        longest = max(seconds(self.delay), seconds(self.max_delay))
        return RetryPolicy(delay=seconds(self.delay), max_delay=longest, jitter=0).backoff(restarts)


@dataclass(frozen=True, slots=True)
class Child:
    """What a supervisor runs: a task or another supervisor with its input, or an `Agent` with its job."""

    work: Task | Agent
    input: Any = None
    """By default, the supervisor's own input."""
    _: KW_ONLY
    restart: Restart = "transient"
    """When it begins again: "permanent" whenever it ends, "transient" when it fails, and "temporary" never."""
    name: str = ""
    """By default the task's name, followed by the input if that is a short string or a whole number."""

    def __post_init__(self) -> None:
        if not isinstance(self.work, Task | Agent):
            raise DefinitionError(
                f"A supervisor's child is a task, a Supervisor or an Agent, not {self.work!r:.80}. "
                "Decorate a function with @task, and for a Role pass its .agent."
            )
        if self.restart not in get_args(Restart):
            raise DefinitionError(f"A child's restart is {', '.join(get_args(Restart))}, not {self.restart!r:.80}.")
        if not (isinstance(self.name, str) and self.name.isprintable()):
            raise DefinitionError(f"A child's name is one line of text, not {self.name!r:.80}.")
        if isinstance(self.work, Agent) and self.input is not None:
            require_job(self.input)
        object.__setattr__(self, "name", self.name or self._default_name())

    def _default_name(self) -> str:
        if isinstance(self.work, Agent):
            return "subagent"
        shown = str(self.input) if type(self.input) in (str, int) else ""
        fits = shown and shown.isprintable() and len(shown) <= _LONGEST_INPUT_IN_A_NAME
        return f"{self.work.name} {shown}" if fits else self.work.name


def require_job(job: object) -> str:
    if not (isinstance(job, str) and job.strip()):
        raise DefinitionError(
            f'A supervised subagent needs a job in words, not {job!r:.80}. Write Child(agent, "..."), or start its '
            "supervisor with the job as its input."
        )
    return job


def seconds(duration: float | timedelta) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration
